"""Turn a file's bytes into text."""

import math
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import CharsetMatches, from_bytes

from forelens.errors import InputError
from forelens.limits import check_file

_UNICODE = ["utf_8", "utf_16", "utf_32"]
# Commonest first. On mostly ASCII text, rarer ones fit as well as these, and would win by chance.
_CODE_PAGES = ["cp1252", "cp1251", "gb18030", "cp932", "cp949"]


class DecodedText(NamedTuple):
    text: str
    """Without a byte-order mark, and with every line ending as a newline."""
    encoding: str


def read_text(path: Path, limit: int, what: str) -> DecodedText:
    """Decode a `what` (such as "corpus") of at most `limit` bytes."""
    check_file(path, limit, what)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Can't open {path} ({error.strerror}). Check its permissions.") from error
    encoding = _encoding(data)
    if encoding is None or "\0" in (text := data.decode(encoding)):
        raise InputError(
            f"{path} holds NUL characters or other bytes that are not text. "
            f"Save the {what} as plain UTF-8."
        )
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return DecodedText(text, encoding)


def _encoding(data: bytes) -> str | None:
    # They come likeliest first, but valid UTF-8 is UTF-8 however odd its text looks.
    fits = _fits(data, _UNICODE + _CODE_PAGES)
    best = min(fits, key=lambda fit: fit.encoding != "utf_8", default=None)
    if best is None:
        return None
    return _code_page(data) if best.encoding in _CODE_PAGES else best.encoding


def _code_page(data: bytes) -> str | None:
    # The library judges a few samples, which in a long file may hold none of the bytes that tell.
    telling = b"\n".join(line for line in data.splitlines() if not line.isascii())
    chaos = {
        name: fit.chaos for fit in _fits(telling, _CODE_PAGES) for name in fit.could_be_from_charset
    }
    return min((name for name in _CODE_PAGES if name in chaos), key=chaos.__getitem__, default=None)


def _fits(data: bytes, encodings: list[str]) -> CharsetMatches:
    return from_bytes(data, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False)
