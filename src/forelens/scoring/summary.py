"""From each question's outcomes to the scorecard's tables, and the layers chosen for each lens."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from forelens.records import ALL_KINDS, LOGIT, OUTPUT, REPORT, SELECT
from forelens.scoring.intervals import mean_interval, question_mean, ratio
from forelens.scoring.metrics import (
    FORESIGHT,
    METRICS,
    RAW_AT_24,
    TIMING,
    Measure,
    Outcomes,
    holds_words,
)
from forelens.scoring.positions import ReadPositions, Span
from forelens.scoring.readouts import NULL_BASELINES, Readout, Readouts
from forelens.scoring.scored_run import ScoredRun
from forelens.settings import FORESIGHT_LAGS, TOP_K
from forelens.store.manifest import Manifest

# The measure, and its column, by which each family's layer is chosen.
_MERITS = {RAW_AT_24: "value", FORESIGHT: "lift", TIMING: "lift"}

ChosenLayers = dict[str, dict[str, int]]
"""By lens, and then by family of metrics."""

Chosen = Mapping[str, Readouts]
"""A family of metrics, to the readouts at its chosen layers."""

_TEXTS = ("lens", "against", "split", "kind", "metric", "question_id")
_TYPES = {"layer": "Int64", **dict.fromkeys(_TEXTS, "str")}

TOP_TOKEN, FIRST_WORDS, HITS = "top token", f"top {TOP_K}", "hits"


def choose_layers(manifest: Manifest, scores: pd.DataFrame) -> ChosenLayers:
    """Each lens's best layer for each family of metrics, judged on the `select` half.

    The last block doesn't compete, as it is the `output` baseline.
    """
    chosen = {}
    for lens in manifest.lenses:
        rows = competing(scores, manifest, lens.name)
        chosen[lens.name] = {
            measure.family: _best(measure.rows(rows).set_index("layer")[merit])
            for measure, merit in _MERITS.items()
        }
        if lens.held_out_layer is not None:
            chosen[lens.name] = dict.fromkeys(chosen[lens.name], lens.held_out_layer)
    return chosen


def competing(scores: pd.DataFrame, manifest: Manifest, lens: str) -> pd.DataFrame:
    """The rows among which a lens's layers are chosen."""
    rows = scores[(scores["split"] == SELECT) & (scores["kind"] == ALL_KINDS)]
    rows = rows[rows["lens"] == lens]
    inner = rows[rows["layer"] < manifest.model.blocks - 1]
    return inner if len(inner) else rows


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


def comparison_table(
    measured: Mapping[Measure, Outcomes], chosen: Chosen, manifest: Manifest
) -> pd.DataFrame:
    """Each lens's lift minus that of the logit lens, of `output`, and of any `text`."""
    parts, rivals = [], (LOGIT, OUTPUT, *manifest.text_baselines.values())
    for measure, outcomes in measured.items():
        lenses = [name.lens for name in chosen[measure.family].names]
        for against in (rival for rival in rivals if rival in lenses):
            figures = _figures(outcomes.minus(lenses.index(against)))
            parts.append(
                {"lens": lenses, "against": against, **measure._asdict()}
                | {"difference": figures["lift"]}
                | {name: figures[name] for name in ("low", "high", "questions", "targets")}
            )
    table = _stack(parts)
    is_lens = table["lens"].isin(manifest.lens_names)
    return table[is_lens & (table["lens"] != table["against"])].reset_index(drop=True)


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
    top 10     the share of the first 10 words in common, at the `foresight` layers
    hits       of the targets that either one holds, the share that both do, at those layers
    """
    lenses = [(n, e.lens) for n, e in enumerate(foresight.names) if e.lens not in NULL_BASELINES]
    shares = defaultdict(list)
    for block in positions.blocks(span):
        at, size = block.indices, len(block.questions)
        question = positions.question[at] - block.questions.start
        targets = positions.targets(at, FORESIGHT_LAGS)
        held = holds_words(foresight, at[targets.row], targets.word)
        top_token, words = published.top_token[at], foresight.top_words(at)[:, :, :TOP_K]
        listed = words != foresight.lists.padding
        for (a, lens), (b, other) in combinations(lenses, 2):
            in_both = (words[:, a, :, None] == words[:, b, None, :]).any(axis=2) & listed[:, a]
            longer = listed[:, [a, b]].sum(axis=2).max(axis=1)
            either = held[:, a] | held[:, b]
            overlaps = {
                TOP_TOKEN: (question, top_token[:, a] == top_token[:, b]),
                FIRST_WORDS: (question[longer > 0], ratio(in_both.sum(1), longer)[longer > 0]),
                HITS: (question[targets.row[either]], held[either, a] & held[either, b]),
            }
            for measure, (owner, overlap) in overlaps.items():
                totals = np.bincount(owner, overlap, size), np.bincount(owner, minlength=size)
                shares[lens, other, measure].append(ratio(*totals))
    rows = [
        (*names, *np.clip(mean_interval(each), 0, 1), np.count_nonzero(~np.isnan(each)))
        for names, each in zip(shares, map(np.concatenate, shares.values()), strict=True)
    ]
    return pd.DataFrame(
        rows, columns=["lens", "other", "measure", "value", "low", "high", "questions"]
    )
