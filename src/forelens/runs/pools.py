"""Where work is done. Workers hand back what they finish, and only the driver writes it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, Protocol, TypeVar

Worker = TypeVar("Worker", covariant=True)
Shard = TypeVar("Shard")
Item = TypeVar("Item")


class Pool(Protocol[Worker]):
    @property
    def size(self) -> int:
        """How many shards it works on at once."""

    def map(
        self, work: Callable[[Worker, Shard], Iterable[Item]], shards: Iterable[Shard]
    ) -> Iterator[Item]:
        """Everything that `work` yields for every shard, in any order.

        A shard whose worker dies starts again, so what it had yielded may come twice. Work that
        yields once, at its end, is delivered once.
        """


class LocalPool(Generic[Worker]):
    """One worker, in this process."""

    size = 1

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def map(
        self, work: Callable[[Worker, Shard], Iterable[Item]], shards: Iterable[Shard]
    ) -> Iterator[Item]:
        for shard in shards:
            yield from work(self._worker, shard)
