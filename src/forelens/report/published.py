"""The published Qwen3-8B figures, beside those of a run of the same design."""

import pandas as pd

from forelens.report.headline import headline_scores
from forelens.report.wording import MISSING, figure
from forelens.scoring.measures import LOGIT, RAW_AT_24, REPORT, Measure
from forelens.scoring.scorecard import Scorecard

JACOBIAN = "jacobian"


def published_table(scorecard: Scorecard) -> pd.DataFrame:
    scores = headline_scores(scorecard)
    raw, skip_next = RAW_AT_24.rows(scores), Measure("skip_next", 48).rows(scores)
    kinds = RAW_AT_24.rows(scorecard.scores)
    kinds = kinds[kinds["chosen"] & (kinds["split"] == REPORT)]
    rows = [
        ("Raw recall (ours at horizon 24)", "about 0.88: Jacobian 0.87, logit 0.86", _both(raw)),
        ("The same, against another question’s text", "0.15", _both(raw, "floor")),
        ("Next token excluded, horizon 48", "0.41", _both(skip_next)),
        ("Its floor", "not measured", _both(skip_next, "floor")),
        (
            "Jacobian minus logit, next token excluded",
            "above 0 from horizon 8, at most 0.025",
            _advantage(scores),
        ),
        ("Arithmetic, horizon 24", "0.83", _both(kinds[kinds["kind"] == "arithmetic"])),
        ("Multi-hop, horizon 24", "0.93", _both(kinds[kinds["kind"] == "multi-hop"])),
    ]
    return pd.DataFrame(rows, columns=["Figure", "Published, Qwen3-8B", "This run"])


def _both(rows: pd.DataFrame, column: str = "value") -> str:
    values = rows.set_index("lens")[column]
    return f"Jacobian {figure(values.get(JACOBIAN))}, logit {figure(values.get(LOGIT))}"


def _advantage(scores: pd.DataFrame) -> str:
    """In recall, as published, and not in lift."""
    rows = scores[(scores["metric"] == "skip_next") & (scores["horizon"] >= 8)]
    values = rows.pivot(index="horizon", columns="lens", values="value")
    if not {JACOBIAN, LOGIT} <= set(values.columns):
        return MISSING
    gaps = values[JACOBIAN] - values[LOGIT]
    return f"{figure(gaps.min(), signed=True)} to {figure(gaps.max(), signed=True)} from horizon 8"
