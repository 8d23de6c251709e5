"""Progress bars and notices, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

from forelens.escaping import printable

LOG_SECONDS = 30

_console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def notify(message: str) -> None:
    _console.print(printable(message), soft_wrap=True)


@contextmanager
def progress_bar(label: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(steps, note="")`. Where there is no terminal, it logs a line now and then."""
    bar = Progress(
        TextColumn("{task.description:<10}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=_console,
        disable=not (_console.is_terminal or _console.is_jupyter) or done == total,
        speed_estimate_period=3600,
        refresh_per_second=2,
    )
    task = bar.add_task(label, total=total, completed=done, note="")
    started = logged = time.monotonic()
    made = 0

    def advance(steps: int, note: str = "") -> None:
        nonlocal logged, made
        made += steps
        bar.update(task, advance=steps, note=note)
        now, left = time.monotonic(), total - done - made
        if bar.disable and steps and (left == 0 or now - logged > LOG_SECONDS):
            logged = now
            seconds = timedelta(seconds=round((now - started) * (left / made if left else 1)))
            timing = f"{seconds} left" if left else f"took {seconds}"
            notify(f"{label} {done + made}/{total}, {timing} {note}".rstrip())

    with bar:
        yield advance
