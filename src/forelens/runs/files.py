"""Writes that either happen whole or not at all."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from forelens.errors import RunError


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
        raise RunError(
            f"Can't write {path}: {error.strerror or error}. Finished work is kept: make room "
            "or mend the path, then run the same command again."
        ) from error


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
        raise RunError(f"Can't write {guarded}: {error.strerror}. Use another --out.") from error
    try:
        yield
    finally:
        lock.release()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")
