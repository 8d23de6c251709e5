"""The file beside a lens from which its fit goes on."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from forelens.errors import LensError, RunError
from forelens.lenses.loading import (
    FORMAT_VERSION,
    TUNED_CONFIG,
    TUNED_PARAMETERS,
    load_lens,
    read_torch_file,
)
from forelens.lenses.saving import write_torch_file
from forelens.limits import check_version
from forelens.runs.continuing import refuse_changes
from forelens.runs.files import exclusively, set_aside

SAVE_SECONDS = 20
# A large checkpoint is written less often: for this share of the time, within the longest wait.
SAVE_SHARE, LONGEST_WAIT_SECONDS = 0.05, 50

_ZIP_START = b"PK\3\4"


class Checkpoint:
    """With no path, it keeps nothing."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.stored = _read(path) if path and path.exists() else {}
        self._settings: dict[str, Any] = {}
        self._due = time.monotonic() + SAVE_SECONDS

    def require(self, settings: dict[str, Any]) -> None:
        """Refuse to go on from a fit whose `settings` were different."""
        self._settings = settings
        if self.stored:
            remedy = f"Restore that, or use another --out, or delete {self.path} and its lens."
            refuse_changes(self.stored["settings"], settings, remedy)

    def save(self, contents: dict[str, Any], provenance: dict[str, Any], *, now: bool) -> None:
        started = time.monotonic()
        if self.path and (now or started >= self._due):
            provenance = provenance | {"format_version": FORMAT_VERSION}
            write_torch_file(
                self.path, contents | {"settings": self._settings, "provenance": provenance}
            )
            took = time.monotonic() - started
            self._due = time.monotonic() + min(
                LONGEST_WAIT_SECONDS, max(SAVE_SECONDS, took / SAVE_SHARE)
            )


@contextmanager
def checkpoint_for(out: Path | None) -> Iterator[Checkpoint]:
    """Hold `out` against other processes. Only a lens with its checkpoint is ever replaced."""
    if out is None:
        yield Checkpoint(None)
        return
    path = out.with_name(f"{out.name}.checkpoint.pt")
    config = [out.with_name(TUNED_CONFIG)] if out.name == TUNED_PARAMETERS else []
    with exclusively(out.with_name(f".{out.name}.lock"), out):
        if _is_torn(path):
            set_aside(path)
        checkpoint = Checkpoint(path)
        for file in (out, *config):
            if file.exists() and not checkpoint.stored:
                raise _foreign(file)
        if out.exists() and not _is_our_lens(out):
            raise _foreign(out)
        yield checkpoint


def _read(path: Path) -> dict[str, Any]:
    try:
        stored = read_torch_file(path)
        check_version(path, stored["provenance"]["format_version"], FORMAT_VERSION, RunError)
        if "settings" in stored:
            return stored
    except (LensError, LookupError, TypeError):
        pass
    raise _foreign(path)


def _is_torn(path: Path) -> bool:
    """torch writes a zip archive, whose checksums it doesn't check when it reads."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        if not _ZIP_START.startswith(file.read(len(_ZIP_START))):
            return False
        try:
            return ZipFile(file).testzip() is not None
        except BadZipFile:
            return True


def _is_our_lens(path: Path) -> bool:
    try:
        return "forelens" in load_lens(path).provenance
    except LensError:
        return False


def _foreign(path: Path) -> RunError:
    return RunError(
        f"{path} exists, and is not part of a fit that can go on, so it was left alone. "
        "Choose another --out, or remove it."
    )
