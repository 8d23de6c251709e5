"""A worker holds the model and the lenses. It is the same in this process and on a cluster."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from forelens.errors import SettingsError
from forelens.lenses.fitting.jacobian import JacobianEstimator
from forelens.lenses.interface import Lens, LogitLens
from forelens.lenses.ownership import describe_lens
from forelens.lenses.reading import output_baseline
from forelens.models.chat import Chat
from forelens.models.loading import load_chat, load_model, model_name
from forelens.models.model import Model
from forelens.runs.manifest import LensRecord, ModelRecord
from forelens.runs.pools import LocalPool, Pool
from forelens.study import Study


class Worker:
    def __init__(self, study: Study, model: Any, chat: Chat, lenses: Sequence[Lens]) -> None:
        """`model` is anything that `load_model` takes."""
        self.model = _loaded(study, model, chat)
        compared = [LogitLens(range(self.model.blocks - 1)), *lenses]
        self.lens_records = [describe_lens(lens, self.model) for lens in compared]
        self.lenses = {lens.name: lens for lens in (*compared, output_baseline(self.model))}

    @cached_property
    def jacobian_of(self) -> JacobianEstimator:
        return JacobianEstimator(self.model)


def chat_for(study: Study, model: Any, tokenizer: Any = None) -> Chat:
    return load_chat(
        model,
        tokenizer,
        revision=study.revision,
        markers=study.markers,
        trust_remote_code=study.trust_remote_code,
    )


@contextmanager
def start_workers(
    study: Study, model: Any, chat: Chat, lenses: Sequence[Lens] = ()
) -> Iterator[Pool[Worker]]:
    if study.ray is None:
        yield LocalPool(Worker(study, model, chat, lenses))
        return
    from forelens.runs import cluster  # Ray is optional.

    name = model_name(model)
    if study.gpus_per_worker > 1 and not isinstance(model, str | Path):
        raise SettingsError(
            "A model object is put on one GPU of each worker. To spread it over "
            f"{study.gpus_per_worker}, give its hub id or its folder."
        )
    with cluster.connected(study.ray):
        if isinstance(model, Model):
            model = model.network
        elif isinstance(model, str | Path):
            model = cluster.DriverFolder.at(Path(name)) if Path(name).is_dir() else name
        make = partial(_remote_worker, study, name, model, chat, lenses)
        gpus_each = 0 if study.device == "cpu" else study.gpus_per_worker
        with cluster.ray_pool(make, _identity, gpus_each) as pool:
            yield pool


def describe(pool: Pool[Worker]) -> tuple[ModelRecord, list[LensRecord]]:
    """What the workers have loaded."""
    (records,) = pool.map(_records, [None])
    return records


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in ("forelens", "torch", "transformers", "tokenizers")}


def _loaded(study: Study, model: Any, chat: Chat) -> Model:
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
    """`sent` is a hub id, a copy of the driver's transformers model, or the driver's folder."""
    if isinstance(sent, str):
        model = _loaded(study, sent, chat)
    elif isinstance(sent, torch.nn.Module):
        on_gpu = study.device != "cpu" and torch.cuda.is_available()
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
