"""Bring a model's folder to workers that share no disk with the driver."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import ray

from forelens.limits import MIB
from forelens.runs.cluster.placing import on_node

CHUNK_BYTES = 64 * MIB


@dataclass(frozen=True)
class DriverFolder:
    """A folder on the driver's machine, which a worker may or may not see."""

    path: Path
    node: str
    listing: dict[str, tuple[int, int]]

    @classmethod
    def at(cls, path: Path) -> "DriverFolder":
        return cls(path, ray.get_runtime_context().get_node_id(), _listing(path))

    @contextmanager
    def reached(self) -> Iterator[Path]:
        """The folder itself if this machine has it as the driver does, or else a passing copy."""
        if _listing(self.path) == self.listing:
            yield self.path
            return
        read = ray.remote(_read_chunk).options(**on_node(self.node))
        with TemporaryDirectory(prefix="forelens-") as copy:
            for name, (size, _) in self.listing.items():
                with Path(copy, name).open("wb") as file:
                    for start in range(0, size, CHUNK_BYTES):
                        file.write(ray.get(read.remote(self.path / name, start, CHUNK_BYTES)))
            yield Path(copy)


def _listing(folder: Path) -> dict[str, tuple[int, int]]:
    """Each file's size and time. Subfolders hold other checkpoints, not parts of this one."""
    files = {file.name: file.stat() for file in folder.glob("*") if file.is_file()}
    return {name: (status.st_size, int(status.st_mtime)) for name, status in files.items()}


def _read_chunk(path: Path, start: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(size)
