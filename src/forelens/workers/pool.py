"""Where work is done. A worker holds the model and the lenses, in this process or on a cluster.

Workers hand back what they finish, and only the driver, the process that was started, writes it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import torch

from forelens.errors import SettingsError
from forelens.lenses.catalog import describe_lens
from forelens.lenses.lens import Lens, LogitLens
from forelens.lenses.reading import output_baseline
from forelens.model.chat import Chat
from forelens.model.loading import ModelSource, Tokenizer, load_chat, load_model, model_name
from forelens.model.model import Model
from forelens.model.placement import choose_device
from forelens.settings import Study
from forelens.store.manifest import LensRecord, ModelRecord

AnyWorker = TypeVar("AnyWorker", covariant=True)
Shard = TypeVar("Shard")
Item = TypeVar("Item")


class Pool(Protocol[AnyWorker]):
    """Some workers. A **shard** is a part of the work, which one of them does by itself."""

    @property
    def size(self) -> int:
        """How many shards it works on at once."""

    def map(
        self, work: Callable[[AnyWorker, Shard], Iterable[Item]], shards: Iterable[Shard]
    ) -> Iterator[Item]:
        """Everything that `work` yields for every shard, in any order.

        A shard whose worker dies starts again, so what it had yielded may come twice. `work` is
        then sent afresh, with any progress that it refers to. Work that yields once, at its end,
        is delivered once.
        """


class LocalPool(Generic[AnyWorker]):
    """One worker, in this process."""

    size = 1

    def __init__(self, worker: AnyWorker) -> None:
        self._worker = worker

    def map(
        self, work: Callable[[AnyWorker, Shard], Iterable[Item]], shards: Iterable[Shard]
    ) -> Iterator[Item]:
        for shard in shards:
            yield from work(self._worker, shard)


class Worker:
    """A loaded model, with the lenses that have been checked against it."""

    def __init__(
        self, study: Study, model: ModelSource, chat: Chat, lenses: Sequence[Lens] = ()
    ) -> None:
        self.model = _loaded(study, model, chat)
        compared = [LogitLens(range(self.model.blocks - 1)), *lenses]
        self.lens_records = [describe_lens(lens, self.model) for lens in compared]
        self.lenses = {lens.name: lens for lens in (*compared, output_baseline(self.model))}
        self._kept: dict[Callable[[Model], Any], Any] = {}

    def kept(self, make: Callable[[Model], Item]) -> Item:
        """`make(model)`, made once for all of this worker's shards."""
        if make not in self._kept:
            self._kept[make] = make(self.model)
        return self._kept[make]


def chat_for(study: Study, model: ModelSource, tokenizer: "Tokenizer | None" = None) -> Chat:
    """The model's tokenizer and chat template, which the driver needs and loads by itself."""
    return load_chat(
        model,
        tokenizer,
        revision=study.revision,
        markers=study.markers,
        trust_remote_code=study.trust_remote_code,
    )


@contextmanager
def start_workers(
    study: Study, model: ModelSource, chat: Chat, lenses: Sequence[Lens] = ()
) -> Iterator[Pool[Worker]]:
    """One worker in this process or, with `study.ray`, one for each GPU or node."""
    if study.ray is None:
        yield LocalPool(Worker(study, model, chat, lenses))
        return
    if find_spec("ray") is None:
        raise SettingsError(
            "--ray needs Ray, which is not installed. Install forelens with its [ray] extra."
        )
    from forelens.workers.ray_pool import DriverFolder, connected, ray_pool

    name = model_name(model)
    sent: Any = model
    if study.gpus_per_worker > 1 and not isinstance(model, str | Path):
        raise SettingsError(
            "A model object is put on one GPU of each worker. To spread it over "
            f"{study.gpus_per_worker}, give its hub id or its folder."
        )
    with connected(study.ray):
        if isinstance(model, Model):
            sent = model.network
        elif isinstance(model, str | Path):
            sent = DriverFolder.at(Path(name)) if Path(name).is_dir() else name
        make = partial(_remote_worker, study, name, sent, chat, lenses)
        gpus_each = 0 if study.device == "cpu" else study.gpus_per_worker
        with ray_pool(make, _identity, gpus_each) as pool:
            yield pool


def describe(pool: Pool[Worker]) -> tuple[ModelRecord, list[LensRecord]]:
    """What the workers have loaded."""
    (records,) = pool.map(_records, [None])
    return records


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in ("forelens", "torch", "transformers", "tokenizers")}


def _loaded(study: Study, model: ModelSource, chat: Chat) -> Model:
    return load_model(
        model,
        chat,
        device=study.device,
        dtype=study.dtype,
        revision=study.revision,
        trust_remote_code=study.trust_remote_code,
    )


def _remote_worker(
    study: Study, name: str, sent: Any, chat: Chat, lenses: Sequence[Lens]
) -> Worker:
    """A worker on a Ray node. It is `sent` a hub id, a model, or the driver's folder."""
    if isinstance(sent, str):
        model = _loaded(study, sent, chat)
    elif isinstance(sent, torch.nn.Module):
        on_gpu = choose_device(study.device).startswith("cuda")
        model = _loaded(study, sent.cuda() if on_gpu else sent, chat)
    else:
        with sent.reached() as folder:
            model = _loaded(study, folder, chat)
    model.name = name
    return Worker(study, model, chat, lenses)


def _identity(worker: Worker) -> dict[str, str]:
    return worker.model.record.identity | {"forelens's version": version("forelens")}


def _records(worker: Worker, _: None) -> Iterator[tuple[ModelRecord, list[LensRecord]]]:
    yield worker.model.record, worker.lens_records
