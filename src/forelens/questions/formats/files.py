"""Read a question file of any supported format into rows."""

import re
from collections.abc import Mapping
from pathlib import Path

from forelens.errors import InputError
from forelens.inputs.cells import Row
from forelens.inputs.notes import Notes
from forelens.inputs.text import read_text
from forelens.limits import QUESTION_FILE_BYTES, check_file
from forelens.questions.columns import header_score
from forelens.questions.formats.delimited import best_separator, numbered_lines, split_cells
from forelens.questions.formats.documents import json_rows
from forelens.questions.formats.grids import grid_rows
from forelens.questions.formats.parquet import parquet_rows
from forelens.questions.formats.workbooks import read_sheet

_WHAT = "question file"
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = {".csv": ",", ".tsv": "\t"}
_SUFFIXES = (*_TABLES, *_JSON, ".parquet", *_WORKBOOKS, ".txt")
_JSON_START = re.compile(r'\s*\[?\s*\{\s*"')


def read_rows(path: Path, sheet: str | None, named: Mapping[str, str], notes: Notes) -> list[Row]:
    check_file(path, QUESTION_FILE_BYTES, _WHAT)
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise InputError(
            f"Can't tell the format of {path} from its name. Use one of: {', '.join(_SUFFIXES)}."
        )
    if suffix in _WORKBOOKS:
        return grid_rows(read_sheet(path, sheet, named, notes), named, path, notes)
    if sheet is not None:
        raise InputError(f"{path} is not a workbook, so it has no sheets. Leave out --sheet.")
    if suffix == ".parquet":
        return parquet_rows(path)
    text, encoding = read_text(path, QUESTION_FILE_BYTES, _WHAT)
    if not encoding.startswith("utf") and not text.isascii():
        notes.add(f"Decoded as {encoding}. If letters look wrong, save the file as UTF-8.")
    if suffix in _JSON or _JSON_START.match(text):
        return json_rows(text, named, path, notes)
    separator, score = best_separator(text, _TABLES.get(suffix, "\t"), named)
    # Spreadsheets also save tables as .txt, and their answers must not become part of a question.
    if suffix in _TABLES or score > 1 or re.search(r"\S\t+\S", text):
        grid = split_cells(text, separator if suffix in _TABLES or score else "\t", path)
        return grid_rows(grid, named, path, notes)
    notes.add("Each line was read as one question.")
    lines = numbered_lines(text)
    if header_score([lines[0][1]], {}):
        notes.count("Headings skipped", lines.pop(0)[0])
    return [Row(place, {"question": line}) for place, line in lines]
