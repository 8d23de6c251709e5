"""The run folder: where each part lives, and who may write it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa

from forelens.errors import RunError
from forelens.records import Question, Trace, Vocabulary
from forelens.store.manifest import FORMAT, Manifest
from forelens.store.tables import (
    DAMAGED_PARQUET,
    QUESTIONS,
    Shards,
    exclusively,
    read_parquet,
    to_records,
    to_table,
    write_json,
    write_parquet,
)

# What a run that died before its manifest, or a file browser, may have left.
_HARMLESS = {".lock", ".run.json.partial", ".DS_Store"}


class RunFolder:
    """A run's folder. Making one touches nothing on disk."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.traces = Shards(self.path / "traces")
        self.readings = Shards(self.path / "readings")

    def trials(self, experiment: str) -> Shards:
        return Shards(self.path / "trials" / experiment)

    def unfinished(self, stage: str) -> Path:
        """The file of this stage's unfinished thoughts."""
        return self.path / "unfinished" / f"{stage}.parquet"

    def all_shards(self) -> list[Shards]:
        return [self.traces, self.readings, *map(Shards, sorted(self.path.glob("trials/*/")))]

    @property
    def started(self) -> bool:
        return (self.path / "run.json").exists()

    @property
    def was_scored(self) -> bool:
        """Whether it has ever been finished."""
        return (self.path / "summary.json").exists()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the folder against other processes. It must be new, empty or a run already."""
        if self.started:
            self.read_manifest()
        elif self.path.exists() and (
            not self.path.is_dir() or {entry.name for entry in self.path.iterdir()} - _HARMLESS
        ):
            raise RunError(
                f"{self.path} exists and is not a forelens run, so it was left alone. "
                "Choose another --out."
            )
        new = not self.path.exists()
        with exclusively(self.path / ".lock", self.path):
            try:
                yield
            finally:
                if new and not self.started:
                    with suppress(OSError):
                        (self.path / ".lock").unlink()
                        self.path.rmdir()

    def read_manifest(self) -> Manifest:
        file = self.path / "run.json"
        if not self.started:
            raise RunError(
                f"{self.path} is not a forelens run: it has no run.json. Check the path."
            )
        try:
            stored = json.loads(file.read_text(encoding="utf-8-sig"))
            if stored["format"] != FORMAT:
                raise ValueError(stored["format"])
            return Manifest.from_json(stored)
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise RunError(
                f"{file} is damaged, or was not written by forelens. Restore it, or use another "
                "folder."
            ) from error

    def write_manifest(self, manifest: Manifest) -> None:
        write_json(self.path / "run.json", manifest.to_json())

    def read_questions(self) -> list[Question]:
        """The questions in the order in which they joined the run, which decides their halves."""
        return to_records(self._read_table("questions"), Question)

    def write_questions(self, questions: Sequence[Question]) -> None:
        self._write_table("questions", to_table(questions, QUESTIONS))

    def read_vocabulary(self) -> Vocabulary:
        return Vocabulary.from_table(self._read_table("vocabulary"))

    def write_vocabulary(self, vocabulary: Vocabulary) -> None:
        self._write_table("vocabulary", vocabulary.to_table())

    def read_traces(self) -> list[Trace]:
        """Every stored trace, by question id and sample."""
        found = [t for table in self.traces.tables() for t in to_records(table, Trace)]
        return sorted(found, key=lambda trace: trace.key)

    def _read_table(self, name: str) -> pa.Table:
        file = self.path / f"{name}.parquet"
        try:
            return read_parquet(file)
        except DAMAGED_PARQUET as error:
            raise RunError(
                f"{file} is missing or damaged. Run the command that made the folder again."
            ) from error

    def _write_table(self, name: str, table: pa.Table) -> None:
        write_parquet(self.path / f"{name}.parquet", table)
