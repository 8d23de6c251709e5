"""Split CSV, TSV and their relatives into cells, each exactly as typed."""

import csv
import io
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

from forelens.errors import InputError
from forelens.limits import QUESTION_FILE_BYTES
from forelens.questions.formats.grids import HEADER_SEARCH_ROWS, Grid, find_header

_SEPARATORS = ",\t;|"
_SAMPLE_CHARACTERS = 100_000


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
    """Plain TSV has no quoting, so its quotes are text."""
    return [
        (place, [cell.strip() for cell in line.split("\t")]) for place, line in numbered_lines(text)
    ]
