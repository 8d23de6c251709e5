"""A worker holds the model and the lenses. It is the same in this process and on a cluster."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from importlib.metadata import version
from typing import Any

from forelens.lenses.fitting.jacobian import JacobianEstimator
from forelens.lenses.interface import Lens, LogitLens
from forelens.lenses.ownership import describe_lens
from forelens.lenses.reading import output_baseline
from forelens.models.chat import Chat
from forelens.models.loading import load_chat, load_model
from forelens.runs.manifest import LensRecord, ModelRecord
from forelens.runs.pools import LocalPool, Pool
from forelens.study import Study


class Worker:
    def __init__(self, study: Study, model: Any, chat: Chat, lenses: Sequence[Lens]) -> None:
        """`model` is anything that `load_model` takes."""
        self.model = load_model(
            model,
            chat,
            device=study.device,
            dtype=study.dtype,
            revision=study.revision,
            trust_remote_code=study.trust_remote_code,
        )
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
    yield LocalPool(Worker(study, model, chat, lenses))


def describe(pool: Pool[Worker]) -> tuple[ModelRecord, list[LensRecord]]:
    """What the workers have loaded."""
    (records,) = pool.map(_records, [None])
    return records


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in ("forelens", "torch", "transformers", "tokenizers")}


def _records(worker: Worker, _: None) -> Iterator[tuple[ModelRecord, list[LensRecord]]]:
    yield worker.model.record, worker.lens_records
