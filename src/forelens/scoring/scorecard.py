"""Everything that scoring finds in a run, and how it is kept in the run's folder.

`summary.json` and the CSV files are for people. `scorecard/` holds every table again as Parquet,
which gives back exactly what was written, whatever a kind or a lens is called.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from forelens.errors import RunError
from forelens.records import Verdict
from forelens.scoring.readouts import Depth
from forelens.store.folder import RunFolder
from forelens.store.tables import (
    replacing,
    write_json,
    write_spreadsheet,
)

_SPREADSHEETS = ("scores", "comparisons", "lags", "agreement")
_TABLES = (*_SPREADSHEETS, "by_question")
_VERDICT_LISTS = ("conclusions", "verdicts")


class Totals(NamedTuple):
    """Those of a run's counts that sentences use."""

    questions: int
    reported: int
    traces: int
    graded: int
    correct: int
    positions: int
    cut_off: int
    unread: int


SIZES = (
    "questions",
    "questions reported",
    "traces",
    "traces graded",
    "traces correct",
    "positions",
)
"""The stored counts that say how large a run is. All the others count something left out."""
_TOTAL_KEYS = (*SIZES, "traces cut off", "traces with no eligible position")


@dataclass(frozen=True)
class Findings:
    """The outcome of one experiment."""

    effects: pd.DataFrame
    """experiment, condition, direction, dose, outcome, value, low, high, trials, questions."""
    verdicts: list[Verdict]
    counts: dict[str, int]
    """A plain phrase, such as "entities of several tokens", to how many were left out."""
    notes: list[str]
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    """Any further tables, by the names of their files."""


@dataclass(frozen=True)
class Scorecard:
    """A run's tables, chosen layers, verdicts and counts."""

    scores: pd.DataFrame
    """lens, layer, split, kind, metric, horizon, value, floor, lift, low, high, positions,
    questions, targets, chosen. `chosen` marks the rows at the layer chosen for that lens and
    metric, and every baseline's. The other tables hold the `report` half at those layers."""
    comparisons: pd.DataFrame
    """lens, against, metric, horizon, difference, low, high, questions, targets: paired lifts."""
    lags: pd.DataFrame
    """lens, layer, first_lag, last_lag, value, floor, lift, low, high, positions, questions,
    targets; and for `timing`, timing_layer, timing_lift, timing_low and timing_high."""
    agreement: pd.DataFrame
    """lens, other, measure, value, low, high, questions."""
    by_question: pd.DataFrame
    """lens, metric, horizon, question_id, kind, value, floor, lift, donor_variance, targets."""
    split: dict[str, str]
    chosen_layers: dict[str, dict[str, int]]
    """Lens to its "published", "foresight" and "timing" layers."""
    verdicts: list[Verdict]
    """Those on each lens."""
    counts: dict[str, int]
    """A plain phrase, such as "traces cut off", to its number."""
    unread_traces: list[tuple[str, int]]
    """The traces whose thought has no eligible position."""
    notes: list[str]
    experiments: dict[str, Findings] = field(default_factory=dict)
    margins: dict[str, float] = field(default_factory=dict)
    """The margin that the verdicts used, for each family of metrics."""
    question_digests: dict[str, str] = field(default_factory=dict)
    """Question id to a digest of its text, by which runs are paired."""
    conclusions: list[Verdict] = field(default_factory=list)
    """The study's four answers."""
    depth: Depth | None = None
    """Which words were scored. None in a scorecard of format version 1, whose measure was older."""
    reading_digests: dict[str, str] = field(default_factory=dict)
    """Readout to a digest of the traces, the model and the lens, which decide what it reads."""

    @property
    def totals(self) -> Totals:
        return Totals(*(self.counts[key] for key in _TOTAL_KEYS))


def write_scorecard(folder: RunFolder, scorecard: Scorecard) -> None:
    effects = {name: findings.effects for name, findings in scorecard.experiments.items()}
    effects |= {k: v for each in scorecard.experiments.values() for k, v in each.tables.items()}
    tables = {name: getattr(scorecard, name) for name in _TABLES} | effects
    # The summary is written last. Without it, tables that are half old and half new aren't read.
    (folder.path / "summary.json").unlink(missing_ok=True)
    for name, table in tables.items():
        with replacing(_parquet(folder, name)) as partial:
            table.to_parquet(partial, compression="zstd")
    for name in (*_SPREADSHEETS, *effects):
        write_spreadsheet(folder.path / f"{name}.csv", tables[name])
    experiments = {
        name: _summary(findings) | {"tables": list(findings.tables)}
        for name, findings in scorecard.experiments.items()
    }
    rest = {"experiments": experiments, "depth": scorecard.depth and scorecard.depth._asdict()}
    write_json(folder.path / "summary.json", _summary(scorecard) | rest)


def read_scorecard(folder: RunFolder) -> Scorecard:
    folder.read_manifest()
    try:
        summary = json.loads((folder.path / "summary.json").read_text(encoding="utf-8-sig"))
        summary["unread_traces"] = [tuple(key) for key in summary["unread_traces"]]
        summary["experiments"] = {
            name: _findings(folder, name, each) for name, each in summary["experiments"].items()
        }
        if summary.get("depth"):
            summary["depth"] = Depth(**summary["depth"])
        tables = {name: pd.read_parquet(_parquet(folder, name)) for name in _TABLES}
        return Scorecard(**tables, **_fields(summary))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, pa.ArrowException) as error:
        raise RunError(
            f"The scores in {folder.path} are missing or damaged. "
            f"Run `forelens report {folder.path}` to make them again."
        ) from error


def _findings(folder: RunFolder, name: str, summary: dict[str, Any]) -> Findings:
    tables = {each: pd.read_parquet(_parquet(folder, each)) for each in summary.get("tables", ())}
    return Findings(
        pd.read_parquet(_parquet(folder, name)), **_fields(summary | {"tables": tables})
    )


def _parquet(folder: RunFolder, name: str) -> Path:
    return folder.path / "scorecard" / f"{name}.parquet"


def _summary(record: Scorecard | Findings) -> dict[str, Any]:
    """Everything but the tables, as JSON values."""
    fields = {k: v for k, v in vars(record).items() if not isinstance(v, pd.DataFrame)}
    verdicts = {
        key: [{k: None if pd.isna(v) else v for k, v in vars(e).items()} for e in fields.pop(key)]
        for key in _VERDICT_LISTS
        if key in fields
    }
    return verdicts | fields


def _fields(summary: dict[str, Any]) -> dict[str, Any]:
    lists = (key for key in _VERDICT_LISTS if key in summary)
    return summary | {key: [Verdict(**each) for each in summary[key]] for key in lists}
