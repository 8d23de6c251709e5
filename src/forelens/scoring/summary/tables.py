"""Outcomes, laid out as the scorecard's tables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from forelens.names import ALL_KINDS, BASELINES, LOGIT, OUTPUT, REPORT
from forelens.scoring.intervals import question_mean
from forelens.scoring.material.readouts import Readout, Readouts
from forelens.scoring.measures import Measure
from forelens.scoring.metrics.outcomes import Outcomes
from forelens.scoring.survey import Survey

Chosen = Mapping[str, Readouts]
"""A family of metrics, to the readouts at its chosen layers."""

_TEXTS = ("lens", "against", "split", "kind", "metric", "question_id")
_TYPES = {"layer": "Int64", **dict.fromkeys(_TEXTS, "str")}


def score_table(survey: Survey, half: str, measured: Mapping[Measure, Outcomes]) -> pd.DataFrame:
    kinds = survey.kinds_in(half)
    groups = {ALL_KINDS: np.ones(len(kinds), bool)}
    groups |= {kind: kinds == kind for kind in dict.fromkeys(survey.kind_labels.values())}
    return _stack(
        _names(survey.readouts.names)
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
    survey: Survey, measured: Mapping[Measure, Outcomes], chosen: Chosen
) -> pd.DataFrame:
    ids, kinds = np.array(survey.ids_in(REPORT), object), survey.kinds_in(REPORT)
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
