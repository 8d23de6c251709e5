"""Turn a file's bytes into text."""

import codecs
from pathlib import Path
from typing import NamedTuple

from forelens.errors import InputError
from forelens.limits import check_file

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-32")
# On mostly ASCII text, rarer code pages fit as well as these do, and would win by chance.
_CODE_PAGES = ("cp1252", "cp1251", "gb18030", "cp932", "cp949")
# Below this, a guess rests on a stray é or ×, which is far likelier Western than Cyrillic.
_LEAST_CONFIDENCE = 0.1


class DecodedText(NamedTuple):
    text: str
    """Without a byte-order mark, and with every line ending as a newline."""
    encoding: str


def read_text(path: Path, limit: int, what: str) -> DecodedText:
    """Decode a `what` (such as "corpus") of at most `limit` bytes."""
    import chardet  # The bank needs none of its models.

    check_file(path, limit, what)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Can't open {path} ({error.strerror}). Check its permissions.") from error
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_UNICODE + _CODE_PAGES)
    encoding = codecs.lookup(found["encoding"] or "utf-8").name
    if encoding in _CODE_PAGES and found["confidence"] < _LEAST_CONFIDENCE:
        encoding = "cp1252"
    try:
        text = data.decode(encoding)
        if "\0" in text:
            raise ValueError("NUL")
    except ValueError as error:
        raise InputError(
            f"{path} holds NUL characters or other bytes that are not text. "
            f"Save the {what} as plain UTF-8."
        ) from error
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return DecodedText(text, encoding)
