"""A table kept as a folder of Parquet files, each written once and whole."""

import time
from collections.abc import Callable, Iterator, Sequence, Set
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
    def appending(self) -> Iterator[Callable[[pa.Table | None], None]]:
        """Yield `append(table)`. A table is never split; None only lets the clock be checked."""
        waiting: list[pa.Table] = []
        size, flushed = 0, time.monotonic()
        number = max(map(_number, self.files()), default=0)

        def flush() -> None:
            nonlocal size, flushed, number
            tables, size, flushed = waiting.copy(), 0, time.monotonic()
            waiting.clear()
            if tables:
                number += 1
                write_parquet(self.path / f"part-{number:06}.parquet", pa.concat_tables(tables))

        def append(table: pa.Table | None) -> None:
            nonlocal size
            if table is not None and table.num_rows:
                waiting.append(table)
                size += table.nbytes
            if time.monotonic() - flushed >= FLUSH_SECONDS or size > FLUSH_BYTES:
                flush()

        try:
            yield append
        finally:
            flush()


def _number(file: Path) -> int:
    """A shard's number, from 1. Any other file has 0."""
    digits = file.stem.removeprefix("part-")
    return int(digits) if digits.isdecimal() else 0
