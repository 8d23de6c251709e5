"""Tables on disk: their columns, and Parquet shards that are written whole or not at all."""

import json
import os
import time
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from forelens.console import notify
from forelens.errors import MIB, RunError

Record = TypeVar("Record")

IDS = pa.list_(pa.int32())
_TEXTS = pa.list_(pa.string())

QUESTIONS = pa.schema(
    {
        "id": pa.string(),
        "text": pa.string(),
        "kind": pa.string(),
        "answer": pa.string(),
        "aliases": _TEXTS,
        "choices": _TEXTS,
        "history": pa.list_(_TEXTS),
        "middle": pa.string(),
        "swap_to": pa.string(),
        "swap_answer": pa.string(),
        "extras": pa.list_(_TEXTS),  # Not in format version 1.
    }
)
TRACES = pa.schema(
    {
        "question_id": pa.string(),
        "sample": pa.int32(),
        "kind": pa.string(),
        "prompt_ids": IDS,
        "output_ids": IDS,
        "thought_start": pa.int32(),
        "thought_end": pa.int32(),
        "answer_start": pa.int32(),
        "ending": pa.string(),
        "retokenised": pa.bool_(),
    }
)
READINGS = pa.schema(
    {
        "question_id": pa.string(),
        "sample": pa.int32(),
        "position": pa.int32(),
        "lens": pa.string(),
        "layer": pa.int16(),
        "top_ids": IDS,
        "top_logits": pa.list_(pa.float32()),
        "top_words": IDS,  # Not in format version 1.
    }
)

FLUSH_SECONDS = 5
FLUSH_BYTES = 32 * MIB
TRACE_KEY = ["question_id", "sample"]
READING_KEY = [*TRACE_KEY, "position", "lens", "layer"]

DAMAGED_PARQUET = (pa.ArrowException, OSError, UnicodeDecodeError)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def to_table(records: Iterable[Any], schema: pa.Schema) -> pa.Table:
    return pa.Table.from_pylist([vars(record) for record in records], schema)


def to_records(table: pa.Table, record: type[Record]) -> list[Record]:
    return [
        record(**{name: _frozen(value) for name, value in row.items()}) for row in table.to_pylist()
    ]


def _frozen(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return tuple(map(tuple, value) if value and isinstance(value[0], list) else value)


class Shards:
    """A table kept as a folder of Parquet files, each written once and whole."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def files(self) -> list[Path]:
        # A stray copy, such as "part-000001 (1).parquet", would count its rows twice.
        return sorted(file for file in self.path.glob("part-*.parquet") if _number(file))

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """One table a shard, so that a caller needn't hold them all."""
        for file in self.files():
            with _naming_damage(file):
                yield read_parquet(file, columns)

    def read(self, columns: Sequence[str] | None = None) -> pa.Table | None:
        """The whole table, or None if nothing is stored. An older shard's gaps are null."""
        tables = list(self.tables(columns))
        return pa.concat_tables(tables, promote_options="default") if tables else None

    def lacking(self, column: str) -> list[Path]:
        """The shards that were written before there was this column."""

        def lacks(file: Path) -> bool:
            with _naming_damage(file):
                return column not in pq.read_schema(file).names

        return list(filter(lacks, self.files()))

    def set_aside_torn(self) -> None:
        """Hide each damaged file, so that its rows count as missing."""
        for file in self.files():
            try:
                read_parquet(file)
            except DAMAGED_PARQUET:
                set_aside(file)

    def drop(self, columns: Sequence[str], unwanted: Set[tuple]) -> None:
        """Remove the rows that have these values in these columns."""
        for file, table in zip(self.files(), self.tables(), strict=True):
            keys = zip(*(table[name].to_pylist() for name in columns), strict=True)
            kept = [key not in unwanted for key in keys]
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
        """Add a table, if there is one, and write what has gathered if that is due."""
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


@contextmanager
def _naming_damage(shard: Path) -> Iterator[None]:
    try:
        yield
    except DAMAGED_PARQUET as error:
        raise RunError(
            f"{shard} is damaged. Run the command that made it again to redo that part."
        ) from error


def _number(file: Path) -> int:
    """A shard's number, from 1. Any other file has 0."""
    digits = file.stem.removeprefix("part-")
    return int(digits) if digits.isdecimal() else 0


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which then takes the place of `path`."""
    # Parquet readers skip names that start with a dot.
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from error


@contextmanager
def exclusively(lock_file: Path, guarded: Path) -> Iterator[None]:
    """Refuse a second process. The system frees the lock when its holder dies."""
    lock = FileLock(lock_file, timeout=0)
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise RunError(
            f"Another forelens process is writing {guarded}. Wait for it, or use another --out."
        ) from error
    except OSError as error:
        raise _unwritable(guarded, error) from error
    try:
        yield
    finally:
        lock.release()


def set_aside(file: Path) -> None:
    """Hide a damaged file, so that what it held counts as missing."""
    try:
        file.replace(file.with_name(f".{file.name}.torn"))
    except OSError as error:
        raise _unwritable(file, error) from error
    notify(f"{file} is damaged; its work will be done again.")


def read_parquet(path: Path, columns: Sequence[str] | None = None) -> pa.Table:
    with pq.ParquetFile(path, page_checksum_verification=True) as file:
        return file.read(columns)


def write_parquet(path: Path, table: pa.Table) -> None:
    with replacing(path) as partial:
        pq.write_table(table, partial, compression="zstd", write_page_checksum=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def _unwritable(path: Path, error: OSError) -> RunError:
    reason = os.strerror(error.errno) if error.errno else error
    return RunError(
        f"Can't write {path}: {reason}. Finished work is kept: make room or mend the path, then "
        "run the same command again."
    )


def spreadsheet_text(text: str) -> str:
    """`text`, behind an apostrophe where a spreadsheet would run it as a formula."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def write_spreadsheet(path: Path, table: pd.DataFrame) -> None:
    """A CSV file in which no text can run as a formula."""
    texts = table.select_dtypes(exclude=["number", "bool"])
    inert = texts.map(lambda cell: spreadsheet_text(cell) if isinstance(cell, str) else cell)
    write_text(path, table.assign(**inert).to_csv(index=False))
