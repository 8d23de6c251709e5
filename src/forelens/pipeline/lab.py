"""What `steer` and `thinking` share: open a finished run, and store the trials that it lacks.

The first trial binds the design. If the run grows and its chosen layer moves, the band stays, so
later trials are like the earlier ones and all are kept.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, TypeVar

from forelens.errors import LensError, RunError
from forelens.experiments.design import Design, design_for, jacobian_name
from forelens.lenses.interface import Lens
from forelens.lenses.resolving import resolve_lenses
from forelens.models.chat import Chat
from forelens.models.decoding.loop import MOST_ROWS
from forelens.models.loading import model_name
from forelens.names import REPORT
from forelens.pipeline.planning import with_stored_lenses
from forelens.pipeline.workers import Worker, chat_for, describe, start_workers
from forelens.questions import split_halves
from forelens.records import Question
from forelens.runs.continuing import joined_manifest, refuse_changes
from forelens.runs.folder import RunFolder
from forelens.runs.manifest import Manifest
from forelens.runs.missing import stored_keys
from forelens.runs.pools import Pool
from forelens.runs.storing import Begun, UnfinishedTexts, Update, store
from forelens.scoring import score_run
from forelens.study import Study
from forelens.traces.thinking import settled

DEFAULT_LIMIT = 100

Item = TypeVar("Item")


@dataclass(frozen=True)
class Resources:
    """The model and lenses to use, where they are not the run's own names, and where to run."""

    model: Any
    tokenizer: Any
    lenses: Sequence[Any]
    device: str
    ray: str | None
    gpus_per_worker: int
    trust_remote_code: bool


@dataclass
class Lab:
    """A run with its workers started, held for one command."""

    folder: RunFolder
    name: str
    manifest: Manifest
    settings: dict[str, Any]
    study: Study
    """With the sampling and the token budget spelled out."""
    chat: Chat
    pool: Pool[Worker]
    batch_rows: int

    @property
    def design(self) -> Design:
        return Design(**{field.name: self.settings[field.name] for field in fields(Design)})

    def plan(self, wanted: Mapping[str, Sequence[Question]]) -> None:
        """Record that these experiments are finished once they hold these questions as well."""
        for experiment, questions in wanted.items():
            ids = self._stored(experiment) | {question.id for question in questions}
            self.settings["questions"][experiment] = sorted(ids)
        experiments = self.manifest.experiments | {self.name: self.settings}
        self.folder.write_manifest(replace(self.manifest, experiments=experiments))

    def store(
        self,
        experiment: str,
        work: Callable[[Begun, Worker, list[Item]], Iterator[Update]],
        items: Mapping[str, Item],
        rows: Callable[[Item], int],
        *,
        thinks: bool = False,
    ) -> None:
        """Do `work` on the `items`, by question id, that are not stored yet.

        Shards are cut from all the items, so a resumed command batches as an unbroken one does.
        If it `thinks`, each row is a thought that is saved as it goes.
        """
        shards: list[list[str]] = [[]]
        filled = 0
        for question_id, item in items.items():
            if shards[-1] and filled + rows(item) > self.batch_rows:
                shards.append([])
                filled = 0
            shards[-1].append(question_id)
            filled += rows(item)
        done = self._stored(experiment) & items.keys()
        missing = ([items[each] for each in shard if each not in done] for shard in shards)
        due, texts = items.keys() - done, None
        if thinks and due:
            thoughts, budget = sum(rows(items[each]) for each in due), self.study.max_new_tokens
            texts = UnfinishedTexts(self.folder.unfinished(experiment), thoughts, budget or 0)
        store(
            experiment.capitalize(),
            self.folder.trials(self.name),
            ["question_id"],
            {(question_id,) for question_id in due},
            lambda begun: self.pool.map(partial(work, begun), filter(None, missing)),
            done=len(done),
            texts=texts,
        )

    def _stored(self, experiment: str) -> set[str]:
        keys = stored_keys(self.folder.trials(self.name), ["experiment", "question_id"])
        return {question_id for name, question_id in keys if name == experiment}


def reported_questions(folder: RunFolder) -> list[Question]:
    questions = folder.read_questions()
    halves = split_halves(questions, folder.read_manifest().study.seed)
    return [question for question in questions if halves[question.id] == REPORT]


@contextmanager
def open_lab(
    folder: RunFolder, name: str, fixed: Mapping[str, Any], resources: Resources
) -> Iterator[Lab]:
    """`fixed` are the command's constants, which must be those of any trials already stored."""
    manifest = folder.read_manifest()
    jacobian_name(manifest)  # Refuses a run that has none.
    for shards in folder.all_shards():
        shards.set_aside_torn()
    settings = _settings(folder, manifest, name, fixed)
    model = manifest.study.model if resources.model is None else resources.model
    study = replace(
        manifest.study,
        model=model_name(model),
        device=resources.device,
        ray=resources.ray,
        gpus_per_worker=resources.gpus_per_worker,
        trust_remote_code=resources.trust_remote_code,
    )
    if resources.model is None:  # A branch on the hub may have moved on.
        study = replace(study, revision=manifest.model.revision or study.revision)
    lenses = _lenses(manifest, resources.lenses, settings["lens"])
    chat = chat_for(study, model, resources.tokenizer)
    with start_workers(study, model, chat, lenses) as pool:
        loaded, records = describe(pool)
        joined_manifest(manifest, replace(manifest, model=loaded, lenses=records))
        rows = MOST_ROWS.get(loaded.device.partition(":")[0], min(MOST_ROWS.values()))
        yield Lab(folder, name, manifest, settings, settled(study, chat), chat, pool, rows)


def direction_lenses(worker: Worker, design: Design) -> dict[str, Lens]:
    return {direction: worker.lenses[lens] for direction, (lens, _) in design.readouts.items()}


def _settings(
    folder: RunFolder, manifest: Manifest, name: str, fixed: Mapping[str, Any]
) -> dict[str, Any]:
    scorecard = score_run(folder)  # Refuses a run that is unfinished.
    trials = folder.trials(name)
    if not trials.files():
        design = design_for(manifest, scorecard.chosen_layers, len(scorecard.split))
        return {**vars(design), **fixed, "questions": {}}
    remedy = f"To start this experiment again, move {trials.path} away."
    if name not in manifest.experiments:
        raise RunError(f"{trials.path} holds trials that run.json does not describe. {remedy}")
    refuse_changes(manifest.experiments[name], fixed, remedy)
    return manifest.experiments[name]


def _lenses(manifest: Manifest, requests: Sequence[Any], needed: str) -> list[Lens]:
    given = resolve_lenses(requests, manifest.model.name)
    names = [lens.name for lens in manifest.lenses]
    if unknown := [lens.name for lens in given if lens.name not in names]:
        raise LensError(
            f"This run has no lens named {unknown[0]}. Pass its Jacobian lens as {needed}=SOURCE."
        )
    return with_stored_lenses(manifest, [lens for lens in given if lens.name == needed], [needed])
