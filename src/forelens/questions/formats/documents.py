"""Find the questions' records in a JSON document, however it wraps them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forelens.inputs.cells import Row, flattened
from forelens.inputs.json_files import json_values, require_object
from forelens.inputs.notes import Notes
from forelens.questions.columns import header_score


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
