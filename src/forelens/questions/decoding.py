"""Turn a file's bytes into text."""

from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes

from forelens.errors import InputError
from forelens.limits import check_file


class DecodedText(NamedTuple):
    text: str
    """Without a byte-order mark, and with every line ending as a newline."""
    encoding: str


def read_text(path: Path, limit: int, what: str) -> DecodedText:
    """Decode a `what` (such as "corpus") of at most `limit` bytes."""
    check_file(path, limit, what)
    best = from_bytes(path.read_bytes()).best()
    if best is None:
        raise InputError(f"{path} is not text in a known encoding. Save the {what} as UTF-8.")
    text = str(best).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return DecodedText(text, best.encoding)
