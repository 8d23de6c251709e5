"""Keep this machine's paths out of a run folder, which people share.

In `run.json`, a local file is `local:DIGEST/NAME`. The path behind each digest is kept in the
user's cache, so the run finds its model and lenses again from anywhere on this machine.
"""

import os
import re
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from forelens.errors import RunError
from forelens.seeds import digest
from forelens.settings import Study
from forelens.store.tables import write_text

_CONCEALED = re.compile(r"local:([0-9a-f]{16})/.*", re.DOTALL)
# The folders of an absolute path within a sentence.
_FOLDERS = re.compile(r"""(?<![^\s("'=])(?:~?/|[A-Za-z]:[\\/])(?:[^\s/\\]+[/\\])+""")


def concealed(source: str) -> str:
    """`source` as it is stored. A hub id or a relative path stays as it is."""
    if not Path(source).is_absolute():
        return source
    file = _cache() / digest(source)
    if not file.exists():
        with suppress(RunError):  # Without it, a later command asks for the path.
            write_text(file, source)
    return f"local:{file.name}/{Path(source).name}"


def revealed(stored: str) -> str:
    """The path that was concealed, or `stored` itself on a machine that doesn't know it."""
    if found := _CONCEALED.fullmatch(stored):
        with suppress(OSError):
            return (_cache() / found[1]).read_text(encoding="utf-8")
    return stored


def without_folders(source: str) -> str:
    """A hub id or relative path as it is, and only the last part of an absolute path."""
    path = PureWindowsPath(source)  # It splits at either slash.
    return path.name if path.root or source.startswith(("~", "local:")) else source


def without_paths(note: str, study: Study) -> str:
    """A note with only the last part of each absolute path in it."""
    # The run's own paths are known whole, even where they hold spaces.
    for source in filter(None, (study.model, study.question_file, *study.traces)):
        note = note.replace(source, without_folders(source))
    return _FOLDERS.sub("", note)


def _cache() -> Path:
    return Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "forelens", "locations").expanduser()
