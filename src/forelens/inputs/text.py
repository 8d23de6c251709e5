"""Turn a file's bytes into text."""

import math
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes

from forelens.errors import InputError
from forelens.limits import check_file

# On mostly ASCII text, rarer code pages fit as well as these do, and would win by chance.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "cp1251", "cp932", "gb18030", "cp949"]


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
    fits = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    # They come likeliest first, but valid UTF-8 is UTF-8 however odd its text looks.
    best = min(fits, key=lambda fit: fit.encoding != "utf_8", default=None)
    if best is None or "\0" in str(best):
        raise InputError(
            f"{path} holds NUL characters or other bytes that are not text. "
            f"Save the {what} as plain UTF-8."
        )
    text = str(best).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return DecodedText(text, best.encoding)
