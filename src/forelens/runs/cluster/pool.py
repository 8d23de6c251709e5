"""Workers as Ray actors.

The driver asks each actor for about a second of its work at a time. So results come back as they
are made, and a driver that falls behind holds the workers up instead of filling their memory.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Generic

import ray
from ray.exceptions import RayError, RayTaskError

from forelens.errors import ForelensError, RunError
from forelens.progress import holding_notices, notify
from forelens.runs.cluster.connecting import last_line
from forelens.runs.cluster.placing import places
from forelens.runs.continuing import would_mix
from forelens.runs.pools import Item, Shard, Worker

BATCH_SECONDS = 1


@contextmanager
def ray_pool(
    make: Callable[[], Worker], identify: Callable[[Worker], Mapping[str, str]], gpus_each: int
) -> Iterator["RayPool[Worker]"]:
    """Workers built by `make`, on all of which `identify` must give the same answer."""
    actor_class: Any = ray.remote(_Actor)
    actors = [actor_class.options(**place).remote() for place in places(ray.nodes(), gpus_each)]
    try:
        notify(f"Starting Ray workers, each as soon as its place is free: {len(actors)} in all.")
        recipe = ray.put(make)
        yield RayPool({actor.load.remote(recipe, identify): actor for actor in actors})
    finally:
        for actor in actors:
            ray.kill(actor)


class RayPool(Generic[Worker]):
    """A worker joins in once it has loaded, so one whose GPU is taken holds nobody up."""

    def __init__(self, loading: dict[Any, Any]) -> None:
        """`loading` has each actor under the reference to its answer to `load`."""
        self.size = len(loading)
        self._loading = loading
        self._living: list[Any] = []
        self._identity: Mapping[str, str] | None = None
        self._notices: set[str] = set()

    def map(
        self, work: Callable[[Worker, Shard], Iterable[Item]], shards: Iterable[Shard]
    ) -> Iterator[Item]:
        # A caller that needs results in order has to keep all that overtake the slowest.
        queue = _Queue(shards, lead=2 * self.size)
        shared_work, idle = ray.put(work), list(self._living)
        asked: dict[Any, tuple[Any, int]] = {}
        while queue.refill():
            while idle and queue.waiting:
                actor, number = idle.pop(), queue.waiting.popleft()
                asked[actor.begin.remote(shared_work, queue.unfinished[number])] = actor, number
            (answer,), _ = ray.wait([*self._loading, *asked])
            if answer in self._loading:
                idle += self._admit(answer)
                continue
            actor, number = asked.pop(answer)
            try:
                items, finished = self._fetch(answer)
            except RayTaskError:
                raise
            except RayError as death:
                self._living.remove(actor)
                self._give_up(actor, death)
                queue.waiting.appendleft(number)
                continue
            if finished:
                del queue.unfinished[number]
                idle.append(actor)
            else:
                asked[actor.proceed.remote()] = actor, number
            yield from items

    def _admit(self, answer: Any) -> list[Any]:
        """The actor that gave this answer to `load`, unless it has died."""
        actor = self._loading.pop(answer)
        try:
            identity = self._fetch(answer)
        except RayTaskError as error:
            raise RunError(
                f"A Ray worker could not start: {last_line(error)} Every node needs this version "
                "of forelens, and the modules that define your own lenses or model."
            ) from error
        except RayError as death:
            self._give_up(actor, death)
            return []
        self._identity = self._identity or identity
        for name, value in self._identity.items():
            if identity[name] != value:
                raise would_mix(
                    f"{name} is {value} on one Ray worker and {identity[name]} on another",
                    "Give --revision and --dtype, and install the same forelens on every node.",
                )
        self._living.append(actor)
        return [actor]

    def _fetch(self, answer: Any) -> Any:
        """A call's result. An error that a user can mend is raised as itself."""
        try:
            result, notices = ray.get(answer)
        except RayTaskError as error:
            if isinstance(error.cause, ForelensError):
                raise error.cause from None
            raise
        for notice in notices:
            if notice not in self._notices:  # Every worker tends to say the same.
                self._notices.add(notice)
                notify(notice)
        return result

    def _give_up(self, actor: Any, death: Exception) -> None:
        ray.kill(actor)  # It may only be out of reach, and would keep its GPU.
        self.size -= 1
        if not self.size:
            raise RunError(
                f"Every Ray worker has died, the last with: {last_line(death)} Finished work is "
                "kept: check that the nodes are up, have forelens and have memory to spare, then "
                "run the same command again."
            ) from death
        notify(f"A Ray worker has died. Its work goes to the remaining {self.size}.")


class _Queue(Generic[Shard]):
    """Numbered shards, taken from `shards` no further than `lead` past the first unfinished."""

    def __init__(self, shards: Iterable[Shard], lead: int) -> None:
        self.unfinished: dict[int, Shard] = {}
        self.waiting: deque[int] = deque()
        self._shards, self._lead, self._taken = iter(shards), lead, 0

    def refill(self) -> bool:
        """Whether any shard is unfinished."""
        end = min(self.unfinished, default=self._taken) + self._lead
        for number, shard in zip(range(self._taken, end), self._shards, strict=False):
            self.unfinished[number] = shard
            self.waiting.append(number)
            self._taken += 1
        return bool(self.unfinished)


class _Actor:
    """Each answer is a result, with the notices that were given on the way to it."""

    def load(
        self, make: Callable[[], Any], identify: Callable[[Any], Any]
    ) -> tuple[Any, list[str]]:
        with holding_notices() as notices:
            self._worker = make()
            return identify(self._worker), notices

    def begin(self, work: Callable[[Any, Any], Iterable[Any]], shard: Any) -> tuple[Any, list[str]]:
        def items() -> Iterator[Any]:
            yield from work(self._worker, shard)

        self._items = items()
        # A sole item must arrive with the news that its shard is done, or it might be done twice.
        return self.proceed(at_least=2)

    def proceed(self, at_least: int = 1) -> tuple[Any, list[str]]:
        """The next items, and whether they are the shard's last."""
        items, started = [], time.monotonic()
        with holding_notices() as notices:
            for item in self._items:
                items.append(item)
                if len(items) >= at_least and time.monotonic() - started >= BATCH_SECONDS:
                    return (items, False), notices
        return (items, True), notices
