"""What the readers of questions, traces and corpora share: text, JSON, cells and chat turns."""

import ast
import codecs
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from forelens.console import notify
from forelens.errors import NESTING_DEPTH, InputError, check_file

_PLACES_SHOWN = 3

# No spreadsheet saves these, and on a stray × or ½ they would win by chance.
_RARE = ("koi8-r", "koi8-u", "iso8859-15")

# Files that were joined keep their byte-order marks.
_CONTENT = re.compile(r"[^\s,\ufeff]")

_QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_LIST_ITEM = re.compile(rf"{_QUOTED}|-?[\d.]++")
_PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{_LIST_ITEM.pattern})[\s,]*+)*+\]")
_SURROGATE = re.compile("[\ud800-\udfff]")

Turn = tuple[str, str]

_PRINTED_TURNS = re.compile(r"""\[\s*\{\s*['"](?:role|content)['"]""")


class Notes:
    """What a reader assumed and skipped in a user's file, for the report."""

    def __init__(self) -> None:
        self._places: dict[str, list[str]] = {}

    def add(self, sentence: str) -> None:
        self._places[sentence] = []

    def count(self, what: str, place: str) -> None:
        """Count one more of `what` (such as "Empty rows skipped") at `place` ("line 4")."""
        self._places.setdefault(what, []).append(place)

    def sentences(self) -> list[str]:
        return [_tally(what, places) if places else what for what, places in self._places.items()]


def _tally(what: str, places: list[str]) -> str:
    more = ", ..." if len(places) > _PLACES_SHOWN else ""
    return f"{what}: {len(places):,} ({', '.join(places[:_PLACES_SHOWN])}{more})."


class DecodedText(NamedTuple):
    """A file's text, and the encoding that it was read in."""

    text: str
    """Without a byte-order mark, and with every line ending as a newline."""
    encoding: str

    @property
    def is_legacy(self) -> bool:
        return not (self.encoding.startswith("utf") or self.text.isascii())


def read_text(path: Path, limit: int, what: str, encoding: str | None = None) -> DecodedText:
    """Decode a `what` (such as "corpus") of at most `limit` bytes, by default by a guess."""
    import chardet  # The bank needs none of its models.

    check_file(path, limit, what)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Can't open {path} ({error.strerror}). Check its permissions.") from error
    if encoding is None:
        _refuse_damaged_utf8(data, path)
        eras = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO
        found = chardet.detect(
            data, max_bytes=len(data) + 1, encoding_era=eras, exclude_encodings=_RARE
        )
        encoding = found["encoding"] or "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise _not_text(path, data, error.start, f"is not {encoding} text") from error
    if "\0" in text:
        raise _not_text(path, data, data.find(0), "holds NUL characters, which are not text")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return DecodedText(text, codecs.lookup(encoding).name)


def _refuse_damaged_utf8(data: bytes, path: Path) -> None:
    """No one encoding reads a file that is UTF-8 but for a few bytes."""
    try:
        data.decode()
    except UnicodeDecodeError as error:
        letters = re.sub(r"[\0-\x7f]+", "", data.decode(errors="surrogateescape"))
        if 3 * len(_SURROGATE.findall(letters)) <= len(letters):
            raise _not_text(path, data, error.start, "is not UTF-8, as the rest is") from error


def _not_text(path: Path, data: bytes, offset: int, fault: str) -> InputError:
    line = data.count(b"\n", 0, offset) + 1
    return InputError(f"{path}, line {line} {fault}. Mend it, and save the file as plain UTF-8.")


def guess_note(decoded: DecodedText) -> str | None:
    """For an encoding that could be mistaken, its name with a line by which to check it."""
    line = (
        re.search(r"[^\n]{0,40}[^\0-\x7f][^\n]{0,40}", decoded.text) if decoded.is_legacy else None
    )
    return line and f"Decoded as {decoded.encoding}, which gives “{line[0].strip()}”."


def announced(decoded: DecodedText, path: Path) -> str:
    """The text, once any guess at its encoding has been shown."""
    if note := guess_note(decoded):
        notify(f"{path.name}: {note} If that looks wrong, save the file as UTF-8.")
    return decoded.text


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
    values = json_values(announced(read_text(path, limit, what), path), path)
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


class Row(NamedTuple):
    """One record of a file, as named cells."""

    place: str
    """Such as "line 4", for messages."""
    cells: dict[str, Any]
    separator: str = ""
    line: str = ""
    """In a text table, its first line as it was typed."""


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
    """Whether a cell is empty. Zero and false are not."""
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


def read_turns(question: Any) -> list[Turn]:
    """A question cell as (role, content) turns. Plain text is one turn of the user's."""
    if isinstance(question, list):
        return list(map(_turn, question))
    text = as_text(question)
    if _PRINTED_TURNS.match(text):
        raise CellError("chat messages are written as one text. Save them as JSON Lines.")
    return [("user", text)]


def _turn(message: Any) -> Turn:
    if not (isinstance(message, dict) and {"role", "content"} <= message.keys()):
        raise CellError(
            "the question is a list, but not of messages with a role and content. "
            "Name another column with --question-column."
        )
    content = message["content"]
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") or part if isinstance(part, dict) else part for part in parts)
    return as_text(message["role"]).lower(), "\n".join(map(as_text, texts))
