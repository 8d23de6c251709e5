"""The one driver of every experiment: open a finished run, and store the trials that it lacks.

An experiment's module has `run_trials(run, **options)`, which is given an `ExperimentRun`. It calls
`fix_settings`, `start_workers` and `plan`, and then `store` for each of its parts.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from importlib import import_module
from typing import Any, TypeVar

from forelens.decoding.engine import MOST_ROWS
from forelens.errors import LensError, RunError
from forelens.lenses.catalog import resolve_lenses, with_stored_lenses
from forelens.lenses.lens import Lens, LensSource
from forelens.model.loading import ModelSource, Tokenizer, model_name
from forelens.records import LOGIT, REPORT, Question
from forelens.report.results import Results, RunSource, folder_of, score_and_report
from forelens.scoring.score import score_run
from forelens.scoring.scored_run import ScoredRun
from forelens.settings import Study
from forelens.store.folder import RunFolder
from forelens.store.resume import joined_manifest, refuse_changes, stored_keys, with_kept_settings
from forelens.store.updates import Begun, UnfinishedTexts, Update, store
from forelens.traces.generating import with_defaults
from forelens.workers.pool import Worker, chat_for, describe, start_workers

Item = TypeVar("Item")


def run_experiment(
    name: str,
    run: RunSource,
    options: Mapping[str, Any],
    model: "ModelSource | None",
    tokenizer: "Tokenizer | None",
    lenses: Sequence[LensSource],
    settings: Mapping[str, Any],
) -> Results:
    """Run the experiment `name` with its own `options`, and write the run's report again."""
    folder = folder_of(run)
    folder.read_manifest()  # Refuses a folder that holds no run, before anything is made in it.
    with folder.writing():
        with ExitStack() as held:
            opened = ExperimentRun(folder, name, Study(**settings), model, tokenizer, lenses, held)
            import_module(f"forelens.experiments.{name}").run_trials(opened, **options)
        return score_and_report(folder, opened.manifest.study)


class ExperimentRun:
    """A finished run, held open for one experiment."""

    def __init__(
        self,
        folder: RunFolder,
        name: str,
        asked: Study,
        model: "ModelSource | None",
        tokenizer: "Tokenizer | None",
        lenses: Sequence[LensSource],
        held: ExitStack,
    ) -> None:
        for shards in folder.all_shards():
            shards.set_aside_torn()
        run = ScoredRun(folder)  # Refuses a run that is unfinished.
        self.folder, self.manifest, self.trials = folder, run.manifest, folder.trials(name)
        self.questions = run.questions
        self.first_traces = run.first_traces
        self.scorecard, self.depth = score_run(run), run.depth
        self.reported = [q for q in run.distinct_questions if run.split[q.id] == REPORT]
        """The questions that trials may use. The others chose the layers."""
        self.study = with_kept_settings(self.manifest.study, asked)
        if model is None:  # A branch on the hub may have moved on.
            revision = self.manifest.model.revision or self.study.revision
            model, self.study = self.study.model, replace(self.study, revision=revision)
        self._name, self._model, self._tokenizer = name, model, tokenizer
        self._lenses, self._held = lenses, held

    def fix_settings(self, design: Mapping[str, Any], constants: Mapping[str, Any]) -> None:
        """Set `settings`, which `run.json` keeps for the experiment.

        Once a trial is stored, its `design` stays as it was, and other `constants` are refused.
        """
        self.settings: dict[str, Any] = {**design, **constants, "questions": {}}
        if self.trials.files():
            path = self.trials.path
            remedy = f"To start this experiment again, move {path} away."
            if self._name not in self.manifest.experiments:
                raise RunError(f"{path} holds trials that run.json does not describe. {remedy}")
            self.settings = self.manifest.experiments[self._name]
            refuse_changes(self.settings, constants, remedy)

    @cached_property
    def loadable_lenses(self) -> list[str]:
        """The run's lenses, but for any Python object that was not passed again."""
        at_hand = {LOGIT, *(lens.name for lens in self._given_lenses)}
        return [lens.name for lens in self.manifest.lenses if lens.source or lens.name in at_hand]

    @cached_property
    def _given_lenses(self) -> list[Lens]:
        return resolve_lenses(self._lenses, self.manifest.model.name)

    def start_workers(self, needed_lenses: Sequence[str]) -> None:
        """Set `chat` and `pool`. The model and the lenses must be the run's own."""
        manifest, study = self.manifest, replace(self.study, model=model_name(self._model))
        given = self._given_lenses
        if unknown := [each.name for each in given if each.name not in manifest.study.lenses]:
            raise LensError(
                f"This run has no lens named {unknown[0]}. Pass it under its name in the run, as "
                f"{' or '.join(needed_lenses)}=SOURCE."
            )
        given = [lens for lens in given if lens.name in needed_lenses]
        lenses = with_stored_lenses(manifest, given, needed_lenses)
        self.chat = chat_for(study, self._model, self._tokenizer)
        self.pool = self._held.enter_context(start_workers(study, self._model, self.chat, lenses))
        model, records = describe(self.pool)
        joined_manifest(manifest, replace(manifest, model=model, lenses=records))
        self.study = with_defaults(study, self.chat)
        self._batch_rows = MOST_ROWS.get(model.device.partition(":")[0], min(MOST_ROWS.values()))

    def plan(self, wanted: Mapping[str, Sequence[Question]]) -> None:
        """Record that each of these parts is finished once it holds these questions as well."""
        for part, questions in wanted.items():
            ids = self._stored(part) | {question.id for question in questions}
            self.settings["questions"][part] = sorted(ids)
        experiments = self.manifest.experiments | {self._name: self.settings}
        self.folder.write_manifest(replace(self.folder.read_manifest(), experiments=experiments))

    def planned(self, part: str) -> set[str]:
        """The ids of the part's questions, with those of earlier commands."""
        return set(self.settings["questions"][part])

    def start_again_unless(self, part: str, name: str, value: str) -> None:
        """Drop a part's trials if the setting `name`, on which all of them depend, has changed."""
        if self.settings.get(name) != value:
            self.trials.drop(["experiment"], {(part,)})
            self.settings[name] = value
            self.plan({})

    def store(
        self,
        part: str,
        work: Callable[[Begun, Worker, list[Item]], Iterator[Update]],
        items: Mapping[str, Item],
        rows: Callable[[Item], int],
        *,
        thinks: bool = False,
    ) -> None:
        """Have the workers do `work` on those `items`, by question id, that are not stored yet.

        Its tables have the columns `question_id`, and `experiment` with the name of the `part`.
        `rows` says how much of a batch an item takes. If the work `thinks`, each of those rows is
        a thought, which is saved as it goes.
        """
        # Shards are cut from all the items, so a resumed command batches as an unbroken one does.
        shards: list[list[str]] = [[]]
        filled = 0
        for question_id, item in items.items():
            if shards[-1] and filled + rows(item) > self._batch_rows:
                shards.append([])
                filled = 0
            shards[-1].append(question_id)
            filled += rows(item)
        due, texts = items.keys() - self._stored(part), None
        missing = ([items[each] for each in shard if each in due] for shard in shards)
        if thinks and due:
            thoughts, budget = sum(rows(items[each]) for each in due), self.study.max_new_tokens
            path = self.folder.unfinished(f"{self._name}-{part}")
            texts = UnfinishedTexts(path, thoughts, budget or 0)
        begun = texts.begun if texts else {}
        store(
            part.capitalize(),
            self.trials,
            ["question_id"],
            {(question_id,) for question_id in due},
            self.pool.map(partial(work, begun), filter(None, missing)),
            done=len(items) - len(due),
            texts=texts,
        )

    def _stored(self, part: str) -> set[str]:
        keys = stored_keys(self.trials, ["experiment", "question_id"])
        return {question_id for name, question_id in keys if name == part}
