"""Writes that either happen whole or not at all."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from forelens.errors import RunError
from forelens.progress import notify

DAMAGED_PARQUET = (pa.ArrowException, OSError, UnicodeDecodeError)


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
