"""Read the sheet of a workbook that holds the questions."""

import datetime
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forelens.errors import InputError
from forelens.inputs.cells import as_text
from forelens.inputs.notes import Notes
from forelens.limits import QUESTION_FILE_BYTES, QUESTION_FILE_CELLS, check_unpacked
from forelens.questions.formats.grids import Grid, find_header

_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})(\d{1,9})"[^<>]*(?<!/)>')
_UNCOMPUTED_CELL = re.compile(
    rb'<c r="(\w+)"(?![^<>]*t="str")[^<>]*><f[^<>]*>(?:[^<]*</f>)?(?:<v ?/>|<v></v>)?</c>'
)
_DATE = datetime.date | datetime.time | datetime.timedelta


def read_sheet(path: Path, sheet: str | None, named: Mapping[str, str], notes: Notes) -> Grid:
    # Imported here because common GPU images lack it.
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        if zipfile.is_zipfile(path):
            _inspect_archive(path, notes)
        with CalamineWorkbook.from_path(path) as workbook:
            sheets = {
                name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(False)
                for name in workbook.sheet_names
            }
    except (
        CalamineError,
        OSError,
        EOFError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(
            f"Can't read {path} as a workbook ({error}). Save it again, with no password."
        ) from error
    grids = {name: _as_grid(rows) for name, rows in sheets.items()}
    sheet = _chosen_sheet(grids, sheet, named, path)
    if others := [name for name in grids if name != sheet]:
        notes.add(f"Read sheet {sheet!r}, and not {', '.join(map(repr, others))}.")
    for number, values in enumerate(sheets[sheet], start=1):
        if any(isinstance(value, _DATE) for value in values):
            notes.count(
                "Rows with a date (spreadsheets turn text such as 3/4 into one)", f"row {number}"
            )
    return grids[sheet]


def _as_grid(rows: list[list[Any]]) -> Grid:
    return [(f"row {number}", list(map(as_text, row))) for number, row in enumerate(rows, start=1)]


def _chosen_sheet(
    grids: dict[str, Grid], wanted: str | None, named: Mapping[str, str], path: Path
) -> str:
    if wanted is not None:
        fitting = [name for name in grids if name.strip().casefold() == wanted.strip().casefold()]
        cause = f"{path} has no sheet {wanted!r}"
    else:
        filled = [name for name, grid in grids.items() if grid]
        fitting = [name for name in filled if find_header(grids[name], named)[0]] or filled
        cause = f"Can't tell which sheet of {path} holds the questions"
    if len(fitting) != 1:
        raise InputError(f"{cause}. Give --sheet one of: {', '.join(map(repr, grids))}.")
    return fitting[0]


def _inspect_archive(path: Path, notes: Notes) -> None:
    """Find what the reader doesn't report: sizes that would exhaust it, and uncomputed cells."""
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        check_unpacked(path, size, QUESTION_FILE_BYTES)
        cells = 0
        for name in archive.namelist():
            if name.startswith("xl/worksheets/"):
                xml = archive.read(name)
                cells += _area(xml)
                for cell in _UNCOMPUTED_CELL.findall(xml):
                    notes.count(
                        "Formulas read as empty, until a spreadsheet program saves their values",
                        cell.decode(),
                    )
    if cells > QUESTION_FILE_CELLS:
        raise InputError(
            f"The sheets of {path} span more than {QUESTION_FILE_CELLS:,} cells. "
            "Delete stray cells far from the table, or use a part of it."
        )


def _area(xml: bytes) -> int:
    """How many cells lie between A1 and the furthest filled row and column."""
    height, columns = 0, set()
    for cell in _FILLED_CELL.finditer(xml):
        columns.add(cell[1])
        height = max(height, int(cell[2]))
    return height * max(map(_column_number, columns), default=0)


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(letters[::-1]))
