"""The published Qwen3-8B figures, beside those of a run of the same design."""

import pandas as pd

from forelens.names import LOGIT, REPORT
from forelens.report.content.headline import headline_scores
from forelens.report.content.wording import MISSING, figure
from forelens.scoring.measures import RAW_AT_24, Measure
from forelens.scoring.scorecard import Scorecard

_LENSES = ("jacobian", LOGIT)


def published_table(scorecard: Scorecard) -> pd.DataFrame:
    scores = headline_scores(scorecard)
    raw, skip_next = RAW_AT_24.rows(scores), Measure("skip_next", 48).rows(scores)
    kinds = RAW_AT_24.rows(scorecard.scores)
    kinds = kinds[kinds["chosen"] & (kinds["split"] == REPORT)]
    rows = [
        ("Raw recall (ours at horizon 24)", "about 0.88: Jacobian 0.87, logit 0.86", *_ours(raw)),
        ("Its floor", "0.15", *_ours(raw, "floor")),
        ("Next token excluded, horizon 48", "0.41", *_ours(skip_next)),
        ("Its floor", "not measured", *_ours(skip_next, "floor")),
        ("Jacobian’s lead on that, from horizon 8", "0 to 0.025", _lead(scores), ""),
        ("Arithmetic, horizon 24", "0.83", *_ours(kinds[kinds["kind"] == "arithmetic"])),
        ("Multi-hop, horizon 24", "0.93", *_ours(kinds[kinds["kind"] == "multi-hop"])),
    ]
    return pd.DataFrame(rows, columns=["figure", "published, Qwen3-8B", *_LENSES])


def _ours(rows: pd.DataFrame, column: str = "value") -> list[str]:
    values = rows.set_index("lens")[column]
    return [figure(values.get(lens)) for lens in _LENSES]


def _lead(scores: pd.DataFrame) -> str:
    """In recall, as published, and not in lift."""
    rows = scores[(scores["metric"] == "skip_next") & (scores["horizon"] >= 8)]
    values = rows.pivot(index="horizon", columns="lens", values="value").reindex(columns=_LENSES)
    leads = (values[_LENSES[0]] - values[LOGIT]).dropna()
    return MISSING if leads.empty else f"{figure(leads.min())} to {figure(leads.max())}"
