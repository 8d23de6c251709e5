"""Workers as Ray actors, on this machine or on a cluster. No other module imports Ray.

The driver asks each actor for about a second of its work at a time. So results come back as they
are made, and a driver that falls behind holds the workers up instead of filling their memory.
"""

import logging
import os
import pkgutil
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Generic, TypeVar
from unittest.mock import DEFAULT, patch
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from forelens.console import holding_notices, notify
from forelens.errors import MIB, ForelensError, RunError, SettingsError
from forelens.store.resume import would_mix

# Not those of `pool`, whose import would load torch into every process that Ray starts.
AnyWorker = TypeVar("AnyWorker")
Shard = TypeVar("Shard")
Item = TypeVar("Item")

BATCH_SECONDS = 1
CONNECT_SECONDS = 10
CHUNK_BYTES = 64 * MIB


@contextmanager
def ray_pool(
    make: Callable[[], AnyWorker],
    identify: Callable[[AnyWorker], Mapping[str, str]],
    gpus_each: int,
) -> Iterator["RayPool[AnyWorker]"]:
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


class RayPool(Generic[AnyWorker]):
    """A worker joins in once it has loaded, so one whose GPU is taken holds nobody up."""

    def __init__(self, loading: dict[Any, Any]) -> None:
        """`loading` has each actor under the reference to its answer to `load`."""
        self.size = len(loading)
        self._loading = loading
        self._living: list[Any] = []
        self._identity: Mapping[str, str] | None = None
        self._notices: set[str] = set()

    def map(
        self, work: Callable[[AnyWorker, Shard], Iterable[Item]], shards: Iterable[Shard]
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
                shared_work = ray.put(work)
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


def places(nodes: Iterable[Mapping[str, Any]], gpus_each: int) -> list[dict[str, Any]]:
    """An actor's options for each `gpus_each` GPUs of a node, or with none, for each node."""
    resources = {node["NodeID"]: node["Resources"] for node in nodes if node["Alive"]}
    most = max(int(held.get("GPU", 0)) for held in resources.values())
    if gpus_each > max(most, 1):
        raise SettingsError(
            f"A worker is to take {gpus_each} GPUs, and no Ray node has more than {most}. Lower "
            "--gpus-per-worker."
        )
    found: list[dict[str, Any]] = []
    for node, held in resources.items():
        if most and gpus_each:
            found += [on_node(node, num_gpus=gpus_each)] * (int(held.get("GPU", 0)) // gpus_each)
        elif held.get("CPU"):
            found.append(on_node(node, num_cpus=held["CPU"]))
    if not found:
        raise RunError("No Ray node offers a CPU or a GPU to work on. Add a node to the cluster.")
    return found


def on_node(node: str, num_cpus: float = 0, num_gpus: int = 0) -> dict[str, Any]:
    pinned = NodeAffinitySchedulingStrategy(node, soft=False)
    return {"scheduling_strategy": pinned, "num_cpus": num_cpus, "num_gpus": num_gpus}


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Start Ray ("local") or join a cluster. A connection that the caller has made is kept."""
    if ray.is_initialized():
        yield
        return
    try:
        _connect(address)
        yield
    finally:
        ray.shutdown()


@contextmanager
def on_loopback() -> Iterator[None]:
    """Keep the Ray processes that are started here from contacting any other machine."""
    # Unless clusters are off, each process finds its address by connecting to a public DNS server.
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        patch.dict(os.environ, settings),
        _replaced("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # With the dashboard and usage reports both off, this server would still be started, only
        # to ask the clouds' metadata addresses where it is. No option leaves it out.
        _replaced("ray._private.node.Node.start_api_server"),
    ):
        yield


def _replaced(name: str, value: object = DEFAULT) -> Any:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise SettingsError(
            f"Ray {ray.__version__} no longer has {name}, by which forelens keeps it from "
            "contacting other machines. Install forelens's [ray] extra, which pins a version that "
            "works, or call ray.init yourself first."
        ) from error
    return patch(name, value)


def _connect(address: str) -> None:
    # Declaring no TPUs spares the search for them, which asks a metadata address too.
    quiet: dict[str, Any] = {"include_dashboard": False, "resources": {"TPU": 0}}
    local = quiet if address == "local" else {}
    try:
        if address not in ("local", "auto"):
            _knock(address)
        with (
            on_loopback(),
            # It would print a dead node's log among the results.
            patch("ray._private.worker.listen_error_messages", create=True),
            ExitStack() as afterwards,
        ):
            if threading.current_thread() is threading.main_thread():  # Ray sets its own handler.
                afterwards.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **local)
    except (OSError, ValueError, RuntimeError, RayError) as error:
        if local:
            raise RunError(f"Can't start Ray: {last_line(error)} Do without --ray.") from error
        raise SettingsError(
            f"Can't join a Ray cluster at {address}: {last_line(error)} Run this on a node of the "
            "cluster, with the HOST:PORT that `ray start --head` printed, or use --ray local."
        ) from error


def _knock(address: str) -> None:
    """Fail at once on an address that Ray would try for minutes."""
    parts = urlsplit(f"//{address}")
    if not (parts.hostname and parts.port):
        raise ValueError("that is not a host and a port")
    socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS).close()


def last_line(error: Exception) -> str:
    """The cause of one of Ray's errors, which hold a whole traceback before it."""
    return str(error).strip().rpartition("\n")[2].rstrip(".") + "."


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
