"""Progress bars and notices on standard error, and text made safe for a terminal."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

# Control characters other than tab and newline, direction overrides, and lone surrogates.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

# Where there is no terminal, a line is logged after the first wait, and then after each longer one.
FIRST_LOG_SECONDS, LOG_SECONDS = 5, 30

_console = Console(stderr=True, markup=False, highlight=False, emoji=False)
_held_notices: ContextVar[list[str] | None] = ContextVar("held notices", default=None)


def printable(text: str) -> str:
    """`text` with anything that a terminal would act on spelled out, such as `\\x1b`."""
    return _ACTIVE.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def notify(message: str) -> None:
    if (held := _held_notices.get()) is None:
        _console.print(printable(message), soft_wrap=True)
    else:
        held.append(message)


@contextmanager
def holding_notices() -> Iterator[list[str]]:
    """Collect notices in place of printing them, as a remote worker must."""
    token = _held_notices.set(held := list[str]())
    try:
        yield held
    finally:
        _held_notices.reset(token)


class Advance(Protocol):
    """What `progress_bar` yields, to move the bar on."""

    def __call__(self, steps: float, note: str = "", left: str = "") -> None:
        """Add `steps`. `note` stays until the next one; `left` replaces the bar's own forecast."""


@contextmanager
def progress_bar(label: str, total: int, done: int = 0) -> Iterator[Advance]:
    """A bar in a terminal or a notebook, and elsewhere a line now and then."""
    bar = Progress(
        TextColumn(f"{label:<9}", markup=False),
        BarColumn(20),
        TextColumn("{task.description}", markup=False),
        console=_console,
        disable=not (_console.is_terminal or _console.is_jupyter) or done == total,
        refresh_per_second=2,
    )
    task = bar.add_task(f"{done}/{total}", total=total, completed=done)
    started = time.monotonic()
    made, last_note, due = 0.0, "", started + FIRST_LOG_SECONDS

    def advance(steps: float, note: str = "", left: str = "") -> None:
        nonlocal made, last_note, due
        made, last_note, now = made + steps, note or last_note, time.monotonic()
        whole = math.floor(done + made + 1e-6)
        if whole >= total:
            left = f"took {duration(now - started)}"
        elif made > 0 and not left:
            left = f"about {duration((now - started) * (total - done - made) / made)} left"
        status = ", ".join(filter(None, (f"{whole}/{total}", last_note, left)))
        bar.update(task, completed=done + made, description=status)
        if bar.disable and left and now >= due and whole < total:
            due = now + LOG_SECONDS
            notify(f"{label} {status}")

    if logging := bar.disable and done < total:
        notify(f"{label} {done}/{total}")
    with bar:
        yield advance
    if logging:
        notify(f"{label} {bar.tasks[0].description}")


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
