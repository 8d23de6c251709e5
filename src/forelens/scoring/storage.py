"""A scorecard in its run folder.

`summary.json` and the CSV files are for people. `scorecard/` holds every table again as Parquet,
which gives back exactly what was written, whatever a kind or a lens is called.
"""

import json
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from forelens.errors import RunError
from forelens.escaping import spreadsheet_text
from forelens.records import Verdict
from forelens.runs.files import replacing, write_json, write_text
from forelens.runs.folder import RunFolder
from forelens.scoring.scorecard import Findings, Scorecard

_SPREADSHEETS = ("scores", "comparisons", "lags", "agreement")
_TABLES = (*_SPREADSHEETS, "by_question")


def write_scorecard(folder: RunFolder, scorecard: Scorecard) -> None:
    effects = {name: findings.effects for name, findings in scorecard.experiments.items()}
    tables = {name: getattr(scorecard, name) for name in _TABLES} | effects
    # The summary is written last. Without it, tables that are half old and half new aren't read.
    (folder.path / "summary.json").unlink(missing_ok=True)
    for name, table in tables.items():
        with replacing(_parquet(folder, name)) as partial:
            table.to_parquet(partial, compression="zstd")
    for name in (*_SPREADSHEETS, *effects):
        write_spreadsheet(folder.path / f"{name}.csv", tables[name])
    experiments = {name: _summary(findings) for name, findings in scorecard.experiments.items()}
    write_json(folder.path / "summary.json", _summary(scorecard) | {"experiments": experiments})


def read_scorecard(folder: RunFolder) -> Scorecard:
    folder.read_manifest()
    try:
        summary = json.loads((folder.path / "summary.json").read_text(encoding="utf-8-sig"))
        summary["unread_traces"] = [tuple(key) for key in summary["unread_traces"]]
        summary["experiments"] = {
            name: Findings(pd.read_parquet(_parquet(folder, name)), **_fields(findings))
            for name, findings in summary["experiments"].items()
        }
        tables = {name: pd.read_parquet(_parquet(folder, name)) for name in _TABLES}
        return Scorecard(**tables, **_fields(summary))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, pa.ArrowException) as error:
        raise RunError(
            f"The scores in {folder.path} are missing or damaged. "
            f"Run `forelens report {folder.path}` to make them again."
        ) from error


def write_spreadsheet(path: Path, table: pd.DataFrame) -> None:
    """A CSV file in which no text can run as a formula."""
    texts = table.select_dtypes(exclude=["number", "bool"])
    inert = texts.map(lambda cell: spreadsheet_text(cell) if isinstance(cell, str) else cell)
    write_text(path, table.assign(**inert).to_csv(index=False))


def _parquet(folder: RunFolder, name: str) -> Path:
    return folder.path / "scorecard" / f"{name}.parquet"


def _summary(record: Scorecard | Findings) -> dict[str, Any]:
    """Everything but the tables, as JSON values."""
    fields = {k: v for k, v in vars(record).items() if not isinstance(v, pd.DataFrame)}
    verdicts = [
        {name: None if pd.isna(value) else value for name, value in vars(verdict).items()}
        for verdict in record.verdicts
    ]
    return {"verdicts": verdicts} | {k: v for k, v in fields.items() if k != "verdicts"}


def _fields(summary: dict[str, Any]) -> dict[str, Any]:
    return summary | {"verdicts": [Verdict(**verdict) for verdict in summary["verdicts"]]}
