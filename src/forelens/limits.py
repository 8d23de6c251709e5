"""Bounds on input, far above real use, past which forelens refuses at once."""

from pathlib import Path

from forelens.errors import ForelensError, InputError

MIB = 2**20
GIB = 2**30

QUESTION_FILE_BYTES = 512 * MIB
TRACE_FILE_BYTES = 8 * GIB
CORPUS_FILE_BYTES = 2 * GIB
LENS_FILE_BYTES = 64 * GIB
QUESTION_CHARACTERS = 1_000_000
NESTING_DEPTH = 64


def check_file(
    path: Path, limit: int, what: str, failure: type[ForelensError] = InputError
) -> None:
    """Refuse a `what` (such as "question file") that is absent or larger than `limit` bytes."""
    if not path.is_file():
        raise failure(f"There is no {what} at {path}. Check the path.")
    size = path.stat().st_size
    if size > limit:
        raise failure(
            f"{path} holds {size / MIB:,.0f} MiB, and a {what} may hold {limit / MIB:,.0f} MiB. "
            "Use a part of it."
        )
