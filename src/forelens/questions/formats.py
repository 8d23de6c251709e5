"""Read a question file of any supported format into rows of named cells."""

import csv
import datetime
import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from forelens.errors import (
    QUESTION_FILE_BYTES,
    QUESTION_FILE_CELLS,
    InputError,
    check_file,
    check_unpacked,
)
from forelens.questions.columns import folded, header_score
from forelens.textfiles import (
    Notes,
    Row,
    as_text,
    flattened,
    guess_note,
    json_values,
    read_text,
    require_object,
)

Grid = list[tuple[str, list[str]]]
"""Each row's place and its stripped cells."""

_WHAT = "question file"
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = {".csv": ",", ".tsv": "\t"}
_SUFFIXES = (*_TABLES, *_JSON, ".parquet", *_WORKBOOKS, ".txt")
_JSON_START = re.compile(r'\s*\[?\s*\{\s*"')

HEADER_SEARCH_ROWS = 50

_SEPARATORS = ",\t;|"
_SAMPLE_CHARACTERS = 100_000

_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})(\d{1,9})"[^<>]*(?<!/)>')
_UNCOMPUTED_CELL = re.compile(
    rb'<c r="(\w+)"(?![^<>]*t="str")[^<>]*><f[^<>]*>(?:[^<]*</f>)?(?:<v ?/>|<v></v>)?</c>'
)
_DATE = datetime.date | datetime.time | datetime.timedelta


def read_rows(
    path: Path, sheet: str | None, encoding: str | None, named: Mapping[str, str], notes: Notes
) -> list[Row]:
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
    text, _ = decoded = read_text(path, QUESTION_FILE_BYTES, _WHAT, encoding)
    if encoding is None and (guess := guess_note(decoded)):
        notes.add(f"{guess} If that looks wrong, give --encoding.")
    if suffix in _JSON or _JSON_START.match(text):
        return json_rows(text, named, path, notes)
    separator, score = best_separator(text, _TABLES.get(suffix, "\t"), named)
    # Spreadsheets also save tables as .txt, and their answers must not become part of a question.
    if suffix in _TABLES or score > 1 or re.search(r"\S\t+\S", text):
        separator, typed = separator if suffix in _TABLES or score else "\t", numbered_lines(text)
        rows, line_at = (
            grid_rows(split_cells(text, separator, path), named, path, notes),
            dict(typed),
        )
        return [row._replace(separator=separator, line=line_at[row.place]) for row in rows]
    notes.add("Each line was read as one question.")
    lines = numbered_lines(text)
    if header_score([lines[0][1]], {}):
        notes.count("Headings skipped", lines.pop(0)[0])
    return [Row(place, {"question": line}) for place, line in lines]


def find_header(grid: Grid, named: Mapping[str, str]) -> tuple[int, int]:
    """The score and index of the row most like a header. A score of 0 means that none is."""
    filled = (index for index, (_, cells) in enumerate(grid) if any(cells))
    scores = {
        index: (header_score(grid[index][1], named), _filled_count(grid[index][1]))
        for index in islice(filled, HEADER_SEARCH_ROWS)
    }
    best = max(scores, key=scores.__getitem__, default=0)
    return (scores[best][0] if scores else 0), best


def grid_rows(grid: Grid, named: Mapping[str, str], path: Path, notes: Notes) -> list[Row]:
    for place, cells in grid:
        if not any(cells):
            notes.count("Empty rows skipped", place)
    grid = [(place, cells) for place, cells in grid if any(cells)]
    if not grid:
        return []
    if header := _implied_header(grid, named):
        notes.add(f"No header was found. The columns were read as: {', '.join(header)}.")
    else:
        start = find_header(grid, named)[1]
        for place, _ in grid[:start]:
            notes.count("Rows above the header skipped", place)
        header, grid = grid[start][1], grid[start + 1 :]
    names, folded_header = _unique_names(header), list(map(folded, header))
    rows = []
    for place, cells in grid:
        if any(cells[len(names) :]):
            raise InputError(
                f"{path}, {place} has more cells than the header's {len(names)}. "
                "Put text that holds the separator in double quotes, or name the extra column."
            )
        if all(folded(cell) == name for cell, name in zip(cells, folded_header, strict=False)):
            notes.count("Rows that repeat the header skipped", place)
        else:
            rows.append(Row(place, dict(zip(names, cells, strict=False))))
    return rows


def _implied_header(grid: Grid, named: Mapping[str, str]) -> list[str] | None:
    """Names for a grid whose first row is data, where its shape or a flag shows that it is."""
    first = grid[0][1]
    letters = list(ascii_uppercase[: max(len(first) - 2, 0)])
    if not named and len(letters) > 1 and all(cells[-1] in letters for _, cells in grid):
        return ["question", *letters, "answer"]
    if find_header(grid, named)[0]:
        return None
    if named.get("question", "").isdecimal():
        return [str(number + 1) for number in range(max(len(cells) for _, cells in grid))]
    if "question" not in named and len(first) <= 2 and first[0].endswith(("?", ".", "？")):
        return ["question", "answer"][: len(first)]
    return None


def _unique_names(header: list[str]) -> list[str]:
    seen: Counter[str] = Counter()
    names = []
    for number, heading in enumerate(header, start=1):
        name = heading or f"column {number}"
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return names


def _filled_count(cells: list[str]) -> int:
    return sum(map(bool, cells))


def best_separator(text: str, usual: str, named: Mapping[str, str]) -> tuple[str, int]:
    """The separator that reveals a header, or else splits rows alike, and its header's score."""

    def fit(separator: str) -> tuple[int, bool, bool]:
        reader = csv.reader(io.StringIO(text[:_SAMPLE_CHARACTERS]), delimiter=separator)
        # The sample's last row may be cut short.
        rows = list(islice(filter(any, reader), HEADER_SEARCH_ROWS))
        widths = {len(cells) for cells in rows[:-1] or rows}
        score = find_header([("", cells) for cells in rows], named)[0]
        return score, not score and len(widths) == 1 and widths != {1}, separator == usual

    fits = {separator: fit(separator) for separator in _SEPARATORS}
    separator = max(fits, key=fits.__getitem__)
    return separator, fits[separator][0]


def split_cells(text: str, separator: str, path: Path) -> Grid:
    # The module's own limit is below the length that a question may have.
    csv.field_size_limit(QUESTION_FILE_BYTES)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    grid, line = [], 1
    try:
        for cells in reader:
            grid.append((f"line {line}", [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        if separator == "\t":
            return _split_unquoted(text)
        raise InputError(
            f"{path}, line {line} has a stray or unclosed double quote ({error}). "
            "Put the whole cell in double quotes, and double those inside it."
        ) from error
    return grid


def numbered_lines(text: str) -> list[tuple[str, str]]:
    # Not splitlines(), which also breaks at characters that may be inside a question.
    lines = text.removesuffix("\n").split("\n")
    return [(f"line {number}", line) for number, line in enumerate(lines, start=1)]


def _split_unquoted(text: str) -> Grid:
    """The cells of plain TSV, in which quotes are text."""
    return [
        (place, [cell.strip() for cell in line.split("\t")]) for place, line in numbered_lines(text)
    ]


def json_rows(text: str, named: Mapping[str, str], path: Path, notes: Notes) -> list[Row]:
    values = json_values(text, path, numbers_as_text=True)
    records = [(f"line {line}", value) for line, value in values]
    if len(records) == 1 and isinstance(document := records[0][1], dict):
        inner = _transposed(document, named) or _wrapped(document, named, notes)
        records = _numbered(inner) or records
    elif len({place for place, _ in records}) < len(records):
        records = _numbered([value for _, value in records])
    return [Row(place, _cells(value, f"{path}, {place}")) for place, value in records]


def _numbered(values: list[Any]) -> list[tuple[str, Any]]:
    """Places for records that have no line of their own."""
    return [(f"record {number}", value) for number, value in enumerate(values, start=1)]


def _cells(value: Any, where: str) -> dict[str, Any]:
    # Exactly str, since numbers are a kind of it.
    return {"question": value} if type(value) is str else flattened(require_object(value, where))


def _transposed(document: dict[str, Any], named: Mapping[str, str]) -> list[dict[str, Any]]:
    """The records of a document of columns, each a list or, as from pandas, keyed by row."""
    columns = {
        name: dict(enumerate(column)) if isinstance(column, list) else column
        for name, column in document.items()
        if isinstance(column, list) or (isinstance(column, dict) and "".join(column).isdecimal())
    }
    for name, column in columns.items():
        if header_score([name], named) and all(isinstance(v, str | None) for v in column.values()):
            parallel = {key: cells for key, cells in columns.items() if len(cells) == len(column)}
            return [{key: cells.get(row) for key, cells in parallel.items()} for row in column]
    return []


def _wrapped(document: dict[str, Any], named: Mapping[str, str], notes: Notes) -> list[Any]:
    """The records of a document that keys them by id, or holds them in one of its fields."""

    def is_record(value: Any) -> bool:
        return isinstance(value, dict) and header_score(list(flattened(value)), named) > 0

    if all(map(is_record, document.values())):
        return [{"id": key} | record for key, record in document.items()]
    if any(isinstance(v, str) and header_score([k], named) for k, v in flattened(document).items()):
        return []
    lists = {name: value for name, value in document.items() if isinstance(value, list) and value}
    fields = [name for name, items in lists.items() if is_record(items[0])]
    if not fields and not is_record(document):
        fields = [name for name, items in lists.items() if isinstance(items[0], dict)]
    if len(fields) != 1:
        return []
    notes.add(f"The records were read from the field {fields[0]!r}.")
    return lists[fields[0]]


def parquet_rows(path: Path) -> list[Row]:
    try:
        with pq.ParquetFile(path) as file:
            _check_declared_size(file.metadata, path)
            # Repeated values are stored once, so only decoding shows their size.
            batches, size = [], 0
            for batch in file.iter_batches(batch_size=256):
                batches.append(batch)
                size += batch.nbytes
                check_unpacked(path, size, QUESTION_FILE_BYTES)
        records = [record for batch in batches for record in batch.to_pylist()]
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"Can't read {path} as Parquet ({error}). Check that it is complete."
        ) from error
    return [Row(f"row {number}", flattened(record)) for number, record in enumerate(records, 1)]


def _check_declared_size(metadata: pq.FileMetaData, path: Path) -> None:
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    check_unpacked(path, sum(group.total_byte_size for group in groups), QUESTION_FILE_BYTES)
    cells = sum(group.column(i).num_values for group in groups for i in range(group.num_columns))
    if cells > QUESTION_FILE_CELLS:
        raise InputError(
            f"{path} unpacks to more than {QUESTION_FILE_CELLS:,} cells. Use a part of it."
        )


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
