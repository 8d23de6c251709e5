"""A table kept as a folder of Parquet files, each written once and whole."""

import time
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from forelens.errors import RunError
from forelens.limits import MIB
from forelens.records import TraceKey
from forelens.runs.files import DAMAGED_PARQUET, read_parquet, set_aside, write_parquet

FLUSH_SECONDS = 5
FLUSH_BYTES = 32 * MIB
TRACE_KEY = ["question_id", "sample"]


class Shards:
    def __init__(self, path: Path) -> None:
        self.path = path

    def files(self) -> list[Path]:
        # A stray copy, such as "part-000001 (1).parquet", would count its rows twice.
        return sorted(file for file in self.path.glob("part-*.parquet") if _number(file))

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """One table a shard, so that a caller needn't hold them all."""
        for file in self.files():
            try:
                yield read_parquet(file, columns)
            except DAMAGED_PARQUET as error:
                raise RunError(
                    f"{file} is damaged. Run the command that made it again to redo that part."
                ) from error

    def read(self, columns: Sequence[str] | None = None) -> pa.Table | None:
        """The whole table, or None if nothing is stored."""
        tables = list(self.tables(columns))
        return pa.concat_tables(tables) if tables else None

    def set_aside_torn(self) -> None:
        for file in self.files():
            try:
                read_parquet(file)
            except DAMAGED_PARQUET:
                set_aside(file)

    def drop(self, traces: Set[TraceKey]) -> None:
        """Remove the rows that were made from these traces."""
        for file, table in zip(self.files(), self.tables(), strict=True):
            keys = zip(*(table[name].to_pylist() for name in TRACE_KEY), strict=True)
            kept = [key not in traces for key in keys]
            if not any(kept):
                file.unlink()
            elif not all(kept):
                write_parquet(file, table.filter(kept))

    @contextmanager
    def appending(self) -> Iterator["Appender"]:
        appender = Appender(self)
        try:
            yield appender
        finally:
            appender.flush()


class Appender:
    """Gathers tables into shards of a few seconds' work. A table is never split."""

    def __init__(self, shards: Shards) -> None:
        self._path, self._number = shards.path, max(map(_number, shards.files()), default=0)
        self._waiting: list[pa.Table] = []
        self._size, self._flushed = 0, time.monotonic()

    def append(self, table: pa.Table | None) -> None:
        """None only lets the clock be checked."""
        if table is not None and table.num_rows:
            self._waiting.append(table)
            self._size += table.nbytes
        if time.monotonic() - self._flushed >= FLUSH_SECONDS or self._size > FLUSH_BYTES:
            self.flush()

    def flush(self) -> None:
        tables, self._waiting = self._waiting, []
        self._size, self._flushed = 0, time.monotonic()
        if tables:
            self._number += 1
            write_parquet(self._path / f"part-{self._number:06}.parquet", pa.concat_tables(tables))


def _number(file: Path) -> int:
    """A shard's number, from 1. Any other file has 0."""
    digits = file.stem.removeprefix("part-")
    return int(digits) if digits.isdecimal() else 0
