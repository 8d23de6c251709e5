"""Store what workers send as it comes: finished rows in shards, and unfinished text beside them."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from forelens.console import notify, progress_bar
from forelens.forecast import ThinkingForecast
from forelens.records import Written
from forelens.store.tables import (
    DAMAGED_PARQUET,
    IDS,
    Shards,
    read_parquet,
    set_aside,
    write_parquet,
)

SAVE_SECONDS = 10

Begun = Mapping[str, tuple[int, ...]]
"""The tokens of unfinished texts, by a digest of all that decides each."""


class Update(NamedTuple):
    """What a worker has done since its last update."""

    table: pa.Table | None = None
    """Finished rows. All the rows of one key come together."""
    written: Mapping[str, Written] = {}
    """The texts that have grown, by their keys in `Begun`."""
    settled: Sequence[str] = ()
    """The texts that `table` holds, and which need no longer be kept as unfinished."""


def store(
    label: str,
    shards: Shards,
    key: Sequence[str],
    due: set[tuple],
    updates: Iterable[Update],
    *,
    done: int = 0,
    texts: "UnfinishedTexts | None" = None,
) -> None:
    """Append the rows whose `key` columns are `due`, once each, though a worker may repeat them.

    Each key is taken out of `due` as it comes. The progress bar has this `label`, and counts
    from `done`.
    """
    if not due:
        return
    saved = time.monotonic()
    with progress_bar(label, done + len(due), done) as advance, shards.appending() as appender:
        try:
            for table, written, settled in updates:
                before = len(due)
                appender.append(_take_due(table, key, due) if table else None)
                advance(before - len(due), *(texts.update(written, settled) if texts else ()))
                if texts and time.monotonic() - saved >= SAVE_SECONDS:
                    appender.flush()  # Or a finished text would be in neither place.
                    texts.save()
                    saved = time.monotonic()
        finally:
            appender.flush()
            if texts and due:
                texts.save()
    if texts:
        texts.finish()


class UnfinishedTexts:
    """The file of texts that are still being written, from which they go on after a kill."""

    def __init__(self, path: Path, count: int, budget: int) -> None:
        """`count` texts are to be written, of at most `budget` tokens each."""
        self._path = path
        self.begun: dict[str, tuple[int, ...]] = {}
        """Each text as far as it has got. This one dictionary is kept up to date."""
        try:
            with suppress(FileNotFoundError):
                rows = read_parquet(path).to_pylist()
                self.begun = {row["key"]: tuple(row["output_ids"]) for row in rows}
        except DAMAGED_PARQUET:
            set_aside(path)
        self._forecast = ThinkingForecast(count, budget, self.begun)
        if self.begun:
            tokens = sum(map(len, self.begun.values()))
            notify(f"Found {len(self.begun):,} unfinished thoughts, of {tokens:,} tokens in all.")

    def update(self, written: Mapping[str, Written], settled: Sequence[str]) -> tuple[str, str]:
        """Take in an `Update`'s texts, and give the rate of writing and the time left."""
        self.begun |= {key: text.ids for key, text in written.items() if text.ids}
        for key in settled:
            self.begun.pop(key, None)
        return self._forecast.update(written)

    def save(self) -> None:
        if self.begun:
            columns = {"key": list(self.begun), "output_ids": pa.array(self.begun.values(), IDS)}
            write_parquet(self._path, pa.table(columns))

    def finish(self) -> None:
        if self.begun:
            notify(
                f"{len(self.begun):,} unfinished thoughts were not taken up: they had been "
                "finished since, or were begun for other questions or settings."
            )
        self._path.unlink(missing_ok=True)
        with suppress(OSError):
            self._path.parent.rmdir()


def _take_due(table: pa.Table, key: Sequence[str], due: set[tuple]) -> pa.Table:
    def keys_of(rows: pa.Table) -> list[tuple]:
        return list(zip(*(rows[name].to_pylist() for name in key), strict=True))

    sent = set(keys_of(table.group_by(key).aggregate([])))
    if not sent <= due:
        table = table.filter([each in due for each in keys_of(table)])
    due -= sent
    return table
