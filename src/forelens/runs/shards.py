"""A table kept as a folder of Parquet files, each written once and whole."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from forelens.errors import RunError
from forelens.progress import notify
from forelens.runs.files import replacing

FLUSH_SECONDS = 5
FLUSH_BYTES = 32 * 2**20


class Shards:
    def __init__(self, path: Path) -> None:
        self.path = path

    def files(self) -> list[Path]:
        return sorted(self.path.glob("part-*.parquet"))

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """One table a shard, so that a caller needn't hold them all."""
        for file in self.files():
            try:
                yield _read(file, columns)
            except (pa.ArrowException, OSError) as error:
                raise RunError(
                    f"{file} is damaged. Run the command that made it again to redo that part."
                ) from error

    def read(self, columns: Sequence[str] | None = None) -> pa.Table | None:
        """The whole table, or None if nothing is stored."""
        tables = list(self.tables(columns))
        return pa.concat_tables(tables) if tables else None

    def set_aside_torn(self) -> None:
        """Hide the shards that can't be read, so that their work counts as missing."""
        for file in self.files():
            try:
                _read(file, None)
            except (pa.ArrowException, OSError):
                file.replace(file.with_name(f".{file.name}.torn"))
                notify(f"{file} is damaged; its work will be done again.")

    @contextmanager
    def appending(self) -> Iterator[Callable[[pa.Table | None], None]]:
        """Yield `append(table)`. A table is never split; None only lets the clock be checked."""
        waiting: list[pa.Table] = []
        flushed = time.monotonic()
        number = max((int(file.stem.removeprefix("part-")) for file in self.files()), default=0)

        def flush() -> None:
            nonlocal flushed, number
            tables, flushed = waiting.copy(), time.monotonic()
            waiting.clear()
            if tables:
                number += 1
                with replacing(self.path / f"part-{number:06}.parquet") as partial:
                    table = pa.concat_tables(tables)
                    pq.write_table(table, partial, compression="zstd", write_page_checksum=True)

        def append(table: pa.Table | None) -> None:
            if table is not None and table.num_rows:
                waiting.append(table)
            overdue = time.monotonic() - flushed > FLUSH_SECONDS
            if overdue or sum(table.nbytes for table in waiting) > FLUSH_BYTES:
                flush()

        try:
            yield append
        finally:
            flush()


def _read(file: Path, columns: Sequence[str] | None) -> pa.Table:
    with pq.ParquetFile(file, page_checksum_verification=True) as shard:
        return shard.read(columns)
