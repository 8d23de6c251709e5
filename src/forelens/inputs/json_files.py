"""Read the objects of a JSON or JSON Lines file, whichever it turns out to be."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from forelens.errors import InputError
from forelens.inputs.text import read_text
from forelens.limits import NESTING_DEPTH, check_file

# Files that were joined keep their byte-order marks.
_CONTENT = re.compile(r"[^\s,\ufeff]")


class JsonNumber(str):
    """A number as it was typed, so that 1.10 keeps its last digit."""


def json_records(path: Path, limit: int, what: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object of a `what` (such as "trace file"), after the line on which it starts.

    The objects may follow one another or fill an array. A file is held in memory whole only if it
    is not plain JSON Lines in UTF-8.
    """
    check_file(path, limit, what)
    taken = 0
    with suppress(OSError, ValueError, RecursionError):
        for record in _plain_lines(path):
            yield record
            taken += 1
        return
    # This reads any other layout or encoding, and names any fault.
    values = json_values(read_text(path, limit, what).text, path)
    for line, value in islice(values, taken, None):
        yield line, require_object(value, f"{path}, line {line}")


def require_object(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f'{where} is not a JSON object. Write each record as {{"name": ...}}.')
    return value


def json_values(
    text: str, path: Path, *, numbers_as_text: bool = False
) -> Iterator[tuple[int, Any]]:
    """Each top-level value or element of a top-level array, after the line on which it starts."""
    number = JsonNumber if numbers_as_text else None
    decoder = json.JSONDecoder(parse_int=number, parse_float=number, strict=False)
    line, start, end, in_array = 1, 0, 0, False
    while content := _CONTENT.search(text, end):
        line += text.count("\n", start, content.start())
        start = content.start()
        if content.group() == ("]" if in_array else "["):
            in_array, end = not in_array, start + 1
        else:
            value, end = _decode(decoder, text, start, f"{path}, line {line}")
            yield line, value
    if in_array:
        raise InputError(f"{path} ends before its array is closed. Check that it is complete.")


def _plain_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's object, up to a ValueError at the first line that is anything else."""
    with path.open(encoding="utf-8-sig") as file:
        for line, text in enumerate(file, start=1):
            if text == "\n":
                continue
            if not text.startswith("{") or _exceeds_depth(record := json.loads(text)):
                raise ValueError(f"line {line} is not one object")
            yield line, record


def _decode(decoder: json.JSONDecoder, text: str, start: int, where: str) -> tuple[Any, int]:
    too_deep = f"{where} is nested more than {NESTING_DEPTH} levels deep. Flatten it."
    try:
        value, end = decoder.raw_decode(text, start)
    except RecursionError:
        raise InputError(too_deep) from None
    except ValueError as error:
        raise InputError(f"{where} is not valid JSON ({error}). Mend or remove it.") from error
    if _exceeds_depth(value):
        raise InputError(too_deep)
    return value, end


def _exceeds_depth(value: Any) -> bool:
    level: list[Any] = [[value]]
    for _ in range(NESTING_DEPTH + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return False
    return True
