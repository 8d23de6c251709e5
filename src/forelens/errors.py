"""The errors that a user can mend, and the bounds on input past which they are raised.

Each message names the cause and the remedy. The bounds are far above real use.
"""

from pathlib import Path

MIB = 2**20
GIB = 2**30

QUESTION_FILE_BYTES = 512 * MIB
TRACE_FILE_BYTES = 8 * GIB
CORPUS_FILE_BYTES = 2 * GIB
LENS_FILE_BYTES = 64 * GIB
QUESTION_CHARACTERS = 1_000_000
NESTING_DEPTH = 64
# Compressed formats can describe far more cells than they have bytes.
QUESTION_FILE_CELLS = QUESTION_FILE_BYTES // 16


class ForelensError(Exception):
    """Base of every error that the command prints without a traceback."""


class SettingsError(ForelensError):
    """A flag, an argument or a configuration file is wrong."""


class InputError(ForelensError):
    """A file of questions, traces or corpus text can't be used."""


class ModelError(ForelensError):
    """A model can't be fetched, loaded or read correctly."""


class LensError(ForelensError):
    """A lens can't be found, or doesn't belong to the model."""


class RunError(ForelensError):
    """A run folder can't be opened or continued."""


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


def check_unpacked(
    path: Path, size: int, limit: int, failure: type[ForelensError] = InputError
) -> None:
    """Refuse a compressed file whose contents take `size` bytes, if that is over `limit`."""
    if size > limit:
        raise failure(f"{path} unpacks to more than {limit / MIB:,.0f} MiB. Use a part of it.")


def check_version(what: object, version: int, newest: int, failure: type[ForelensError]) -> None:
    """Refuse `what`, a file or a run, if its format is newer than the `newest` that is known."""
    if version > newest:
        raise failure(
            f"{what} is from a newer forelens: it has format version {version}, and this one "
            f"reads up to {newest}. Upgrade forelens to open it."
        )
