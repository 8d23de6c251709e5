"""The file beside a lens from which its fit goes on."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from forelens.errors import LensError, RunError
from forelens.lenses.loading import FORMAT_VERSION, load_lens, read_torch_file
from forelens.lenses.saving import write_torch_file
from forelens.runs.continuing import refuse_changes
from forelens.runs.files import exclusively

SAVE_SECONDS = 20
# Writing a large checkpoint may take at most this share of the time.
SAVE_SHARE = 0.05


class Checkpoint:
    """With no path, it keeps nothing."""

    def __init__(self, out: Path | None) -> None:
        self.path = out and out.with_name(f"{out.name}.checkpoint.pt")
        self.stored: dict[str, Any] = {}
        if self.path and self.path.exists():
            self.stored = read_torch_file(self.path)
            if not (isinstance(self.stored, dict) and "settings" in self.stored):
                raise _foreign(self.path)
            if self.stored["provenance"]["format_version"] > FORMAT_VERSION:
                raise RunError(f"{self.path} is from a newer forelens. Upgrade to go on with it.")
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
            self._due = time.monotonic() + min(50, max(SAVE_SECONDS, took / SAVE_SHARE))


@contextmanager
def checkpoint_for(out: Path | None) -> Iterator[Checkpoint]:
    """Hold `out` against other processes. Only a lens with its checkpoint is ever replaced."""
    if out is None:
        yield Checkpoint(None)
        return
    with exclusively(out.with_name(f".{out.name}.lock"), out):
        checkpoint = Checkpoint(out)
        if out.exists():
            if not checkpoint.stored:
                raise _foreign(out)
            try:
                ours = "forelens" in load_lens(out).provenance
            except LensError:
                ours = False
            if not ours:
                raise _foreign(out)
        yield checkpoint


def _foreign(path: Path) -> RunError:
    return RunError(
        f"{path} exists, and is not part of a fit that can go on, so it was left alone. "
        "Choose another --out."
    )
