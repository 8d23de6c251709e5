"""From each question's outcomes to the scorecard's tables, and the layers chosen for each lens."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from forelens.records import ALL_KINDS, LOGIT, OUTPUT, REPORT, SELECT
from forelens.scoring.intervals import mean_interval, question_mean, ratio
from forelens.scoring.metrics import FORESIGHT, METRICS, RAW_AT_24, Measure, Outcomes, holds_words
from forelens.scoring.positions import ReadPositions, Span
from forelens.scoring.readouts import BASELINES, NULL_BASELINES, Readout, Readouts
from forelens.scoring.scored_run import ScoredRun
from forelens.settings import FORESIGHT_LAGS, TOP_K
from forelens.store.manifest import Manifest

# The measure, and its column, by which each family's layer is chosen.
_MERITS = {RAW_AT_24: "value", FORESIGHT: "lift"}

ChosenLayers = dict[str, dict[str, int]]
"""By lens, and then by family of metrics."""

Chosen = Mapping[str, Readouts]
"""A family of metrics, to the readouts at its chosen layers."""

_TEXTS = ("lens", "against", "split", "kind", "metric", "question_id")
_TYPES = {"layer": "Int64", **dict.fromkeys(_TEXTS, "str")}

TOP_TOKEN, TOP_TOKENS, HITS = "top token", f"top {TOP_K}", "hits"


def shared_layers(manifest: Manifest) -> list[int]:
    """The layers that every lens has, without the last block, which is the `output` baseline."""
    inner = set(range(manifest.model.blocks - 1))
    return sorted(inner.intersection(*(lens.layers for lens in manifest.lenses)))


def choose_layers(manifest: Manifest, scores: pd.DataFrame) -> ChosenLayers:
    """Each lens's best layer for each family of metrics, judged on the `select` half."""
    select = scores[(scores["split"] == SELECT) & (scores["kind"] == ALL_KINDS)]
    chosen = {}
    for lens in manifest.lenses:
        inner = [layer for layer in lens.layers if layer < manifest.model.blocks - 1]
        layers = shared_layers(manifest) or inner or lens.layers
        rows = select[(select["lens"] == lens.name) & select["layer"].isin(layers)]
        chosen[lens.name] = {
            measure.family: _best(measure.rows(rows).set_index("layer")[merit])
            for measure, merit in _MERITS.items()
        }
    return chosen


def is_chosen(scores: pd.DataFrame, chosen: ChosenLayers) -> pd.Series:
    """Which rows are a baseline's, or at the layer chosen for their lens and metric."""
    marked = ~scores["lens"].isin(chosen)
    family = scores["metric"].map({name: metric.family for name, metric in METRICS.items()})
    for lens, layers in chosen.items():
        marked |= (scores["lens"] == lens) & (scores["layer"] == family.map(layers))
    return marked.astype(bool)


def chosen_readouts(names: Sequence[Readout], chosen: ChosenLayers, family: str) -> list[Readout]:
    """Each lens at its chosen layer, and the baselines."""
    return [r for r in names if r.lens not in chosen or r.layer == chosen[r.lens][family]]


def _best(merit_by_layer: pd.Series) -> int:
    if merit_by_layer.isna().all():
        return int(merit_by_layer.index.max())
    # Ties go to the earliest layer, and not to whichever rounding favours.
    return int(merit_by_layer.round(12).idxmax())


def score_table(run: ScoredRun, half: str, measured: Mapping[Measure, Outcomes]) -> pd.DataFrame:
    """A row for each readout and measure, on all the half's questions and on each kind."""
    kinds = run.kinds_in(half)
    groups = {ALL_KINDS: np.ones(len(kinds), bool)}
    groups |= {kind: kinds == kind for kind in dict.fromkeys(run.kind_labels.values())}
    return _stack(
        _names(run.readouts.names)
        | {"split": half, "kind": kind, **measure._asdict()}
        | _figures(outcomes.of_questions(members))
        for kind, members in groups.items()
        for measure, outcomes in measured.items()
    )


def lag_table(names: Sequence[Readout], windows: Mapping[range, Outcomes]) -> pd.DataFrame:
    return _stack(
        _names(names) | {"first_lag": lags[0], "last_lag": lags[-1]} | _figures(outcomes)
        for lags, outcomes in windows.items()
    )


def comparison_table(measured: Mapping[Measure, Outcomes], chosen: Chosen) -> pd.DataFrame:
    """Each lens's lift minus that of the logit lens, and minus that of `output`."""
    parts = []
    for measure, outcomes in measured.items():
        lenses = [name.lens for name in chosen[measure.family].names]
        for against in (rival for rival in (LOGIT, OUTPUT) if rival in lenses):
            figures = _figures(outcomes.minus(lenses.index(against)))
            parts.append(
                {"lens": lenses, "against": against, **measure._asdict()}
                | {"difference": figures["lift"]}
                | {name: figures[name] for name in ("low", "high", "questions", "targets")}
            )
    table = _stack(parts)
    wanted = (table["lens"] != table["against"]) & ~table["lens"].isin(BASELINES)
    return table[wanted].reset_index(drop=True)


def question_table(
    run: ScoredRun, measured: Mapping[Measure, Outcomes], chosen: Chosen
) -> pd.DataFrame:
    ids, kinds = np.array(run.ids_in(REPORT), object), run.kinds_in(REPORT)
    parts = []
    for measure, outcomes in measured.items():
        figures = {
            "value": outcomes.value,
            "floor": outcomes.floor,
            "lift": outcomes.lift,
            "donor_variance": outcomes.donor_variance,
        }
        parts += [
            {"lens": name.lens, **measure._asdict(), "question_id": ids, "kind": kinds}
            | {figure: table[:, column] for figure, table in figures.items()}
            | {"targets": outcomes.targets}
            for column, name in enumerate(chosen[measure.family].names)
        ]
    return _stack(parts)


def _names(names: Sequence[Readout]) -> dict[str, Any]:
    return {"lens": [name.lens for name in names], "layer": [name.layer for name in names]}


def _figures(outcomes: Outcomes) -> dict[str, Any]:
    lift, low, high = outcomes.lift_interval()
    return {
        "value": question_mean(outcomes.value),
        "floor": question_mean(outcomes.floor),
        "lift": lift,
        "low": low,
        "high": high,
        "positions": outcomes.positions.sum(),
        "questions": np.count_nonzero(outcomes.positions),
        "targets": outcomes.targets.sum(),
    }


def _stack(parts: Iterable[dict[str, Any]]) -> pd.DataFrame:
    """One table from parts with the same columns. A single value fills its part's column."""
    columns: dict[str, list[np.ndarray]] = {}
    for part in parts:
        cells = (np.array(c, object) if isinstance(c, str) else c for c in part.values())
        for name, column in zip(part, np.broadcast_arrays(*cells), strict=True):
            columns.setdefault(name, []).append(column)
    table = pd.DataFrame({name: np.concatenate(column) for name, column in columns.items()})
    return table.astype({name: kind for name, kind in _TYPES.items() if name in table})


def agreement_table(
    positions: ReadPositions, span: Span, published: Readouts, foresight: Readouts
) -> pd.DataFrame:
    """How far each two readouts overlap on these questions, each at its chosen layer.

    top token  the share of positions with the same top token, at the published metrics' layers
    top 10     the share of top tokens in common, at the `foresight` layers
    hits       of the targets that either one holds, the share that both do, at those layers
    """
    question = positions.question[span.indices]
    targets = positions.targets(span.indices, FORESIGHT_LAGS)
    held = holds_words(positions, foresight, span.indices[targets.row], targets.word).toarray()
    top_token, top_tokens = published.top_token[span.indices], foresight.top_tokens[span.indices]
    lenses = [(n, e.lens) for n, e in enumerate(foresight.names) if e.lens not in NULL_BASELINES]

    rows = []
    for (a, lens), (b, other) in combinations(lenses, 2):
        in_both = (top_tokens[:, a, :, None] == top_tokens[:, b, None, :]).any(axis=2)
        either = held[:, a] | held[:, b]
        overlaps = {
            TOP_TOKEN: (question, top_token[:, a] == top_token[:, b]),
            TOP_TOKENS: (question, in_both.mean(axis=1)),
            HITS: (question[targets.row[either]], held[either, a] & held[either, b]),
        }
        for measure, (owner, overlap) in overlaps.items():
            shares = ratio(np.bincount(owner, overlap), np.bincount(owner))
            figures = np.clip(mean_interval(shares), 0, 1)
            rows.append((lens, other, measure, *figures, np.count_nonzero(~np.isnan(shares))))
    return pd.DataFrame(
        rows, columns=["lens", "other", "measure", "value", "low", "high", "questions"]
    )
