"""Find the header in a grid of cells, as a CSV file or a sheet gives it."""

from collections import Counter
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from string import ascii_uppercase

from forelens.errors import InputError
from forelens.inputs.cells import Row
from forelens.inputs.notes import Notes
from forelens.questions.columns import folded, header_score

Grid = list[tuple[str, list[str]]]
"""Each row's place and its stripped cells."""

HEADER_SEARCH_ROWS = 50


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
