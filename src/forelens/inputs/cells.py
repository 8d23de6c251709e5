"""What every file format is read into: rows of named cells, and their values as text."""

import ast
import math
import re
from typing import Any, NamedTuple

from forelens.errors import InputError

_QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_LIST_ITEM = re.compile(rf"{_QUOTED}|-?[\d.]++")
_PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{_LIST_ITEM.pattern})[\s,]*+)*+\]")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Row(NamedTuple):
    place: str
    """Such as "line 4", for messages."""
    cells: dict[str, Any]


class CellError(InputError):
    """A fault in one row, whose file and place the catcher adds."""


def flattened(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """`record` with the fields of nested objects as columns such as "answer.value"."""
    cells: dict[str, Any] = {}
    for name, value in record.items():
        if isinstance(value, dict):
            cells |= flattened(value, f"{prefix}{name}.")
        else:
            cells[f"{prefix}{name}"] = value
    return cells


def is_blank(value: Any) -> bool:
    """Zero and false are values."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any) -> str:
    if is_blank(value):
        return ""
    if isinstance(value, list | dict | bytes):
        raise CellError(f"found {value!r:.60} where one text belongs. Name another column.")
    if isinstance(value, bool):
        return str(value).lower()
    # Spreadsheets show 15 digits, and hold 42 as 42.0.
    text = f"{value:.15g}" if isinstance(value, float) else str(value).strip()
    if _SURROGATE.search(text):
        raise CellError(f"{text!a:.60} holds half of a Unicode character. Mend or remove it.")
    return text


def as_list(value: Any) -> list[Any]:
    """A list, or one written in a cell: as Python or JSON print it, or split by lines, | or ;."""
    if isinstance(value, list):
        return value
    text = as_text(value)
    if _PRINTED_LIST.fullmatch(text):
        return [_unquoted(item) for item in _LIST_ITEM.findall(text)]
    separator = next((mark for mark in "\n|" if mark in text), ";")
    return [item for item in text.split(separator) if item.strip()]


def _unquoted(item: str) -> str:
    try:
        return ast.literal_eval(item) if item[0] in "'\"" else item
    except (SyntaxError, ValueError) as error:
        raise CellError(f"can't read the list item {item:.60}. Mend its backslashes.") from error
