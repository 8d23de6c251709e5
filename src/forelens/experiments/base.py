"""What an experiment is to scoring and the report: its record, and its stored trials.

An experiment called NAME has its record, `EXPERIMENT`, in the module `NAME_verdicts`. That needs no
model, so a report can be written anywhere. Each of an experiment's **parts**, such as `remove` in
`steering`, is stored under the column `experiment`.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import pandas as pd

from forelens.errors import RunError
from forelens.experiments.effects import EFFECT_COLUMNS, Row
from forelens.records import REPORT, Verdict
from forelens.scoring.scorecard import Findings
from forelens.scoring.scored_run import ScoredRun
from forelens.scoring.summary import ChosenLayers
from forelens.wording import counted

UNFINISHED = "unfinished"


class Topic(NamedTuple):
    """A question that an experiment answers, and the outcome that is drawn beside its verdict."""

    question: str
    part: str = ""
    outcome: str = ""
    explanation: str = ""
    """How that was measured."""


@dataclass(frozen=True)
class Experiment:
    """What the report needs to know of an experiment."""

    command: str
    judge: Callable[["Trials"], None]
    """Adds effects, verdicts, counts, notes and tables to the `Trials` that it is given."""
    title: str
    introduction: str
    topics: Mapping[str, Topic]
    """By the topic of its verdicts."""
    series: str = "direction"
    along: str = "dose"
    """What its table of effects calls the column that tells curves apart, and their axis."""


def experiment(name: str) -> Experiment:
    """The record of the experiment that is stored under this name."""
    module = f"{__package__}.{name}_verdicts"
    if not (name.isidentifier() and find_spec(module)):
        raise RunError(
            f"This forelens has no experiment {name!r:.40}. Upgrade it to open this run."
        )
    return import_module(module).EXPERIMENT


def judge_experiments(run: ScoredRun, layers: ChosenLayers) -> dict[str, Findings]:
    """The findings of each experiment that has been started."""
    found = {}
    for name in sorted(run.manifest.experiments):
        judge, trials = experiment(name).judge, Trials(run, name, layers)
        judge(trials)
        found[name] = trials.findings()
    return found


class Trials:
    """One experiment's stored trials, and the findings that are gathered from them."""

    def __init__(self, run: ScoredRun, name: str, layers: ChosenLayers) -> None:
        self.name, self.run, self.chosen_layers = name, run, layers
        self.settings = run.manifest.experiments[name]
        self.questions = {question.id: question for question in run.distinct_questions}
        self.rows: list[Row] = []
        self.verdicts: list[Verdict] = []
        self.counts: Counter[str] = Counter()
        self.notes: list[str] = []
        self.tables: dict[str, pd.DataFrame] = {}
        if repeats := len(run.questions) - len(self.questions):
            self.counts["repeated questions, of which the first is used"] = repeats
        table = run.folder.trials(name).read()
        keys = ["experiment", "question_id"]
        stored = pd.DataFrame(columns=keys) if table is None else table.to_pandas()
        # A question's rows are stored together, so this order is the same however it was resumed.
        self._stored = stored.sort_values(keys, kind="stable", ignore_index=True)

    def planned(self, part: str) -> list[str]:
        """The ids of the questions that this part set out to do."""
        return [each for each in self.settings["questions"].get(part, []) if each in self.questions]

    def finished(self, part: str, topic: str) -> pd.DataFrame | None:
        """The part's rows. While some are missing it has none, and a verdict says so."""
        rows = self._stored[self._stored["experiment"] == part]
        planned = set(self.planned(part))
        if missing := planned - set(rows["question_id"]):
            sentence = (
                f"This experiment is unfinished: {len(missing):,} of "
                f"{counted(len(planned), 'question')} are still to do. Run "
                f"`forelens {experiment(self.name).command}` on this folder again to finish it."
            )
            self.verdicts.append(Verdict(topic, UNFINISHED, sentence))
            return None
        return rows[rows["question_id"].isin(planned)]

    def count_unasked(self, part: str, eligible: Iterable[str], name: str = "") -> None:
        """Count the `eligible` reported questions that the limit left out."""
        reported = {each for each in eligible if self.run.split[each] == REPORT}
        unasked = reported - set(self.planned(part))
        self.counts[f"reported questions beyond the limit, in {name or part}"] = len(unasked)

    def note_samples(self) -> None:
        if len(self.run.traces) > len(self.run.first_traces):
            self.notes.append("Of a question's several samples, the first is used.")

    def reply(self, ids: Sequence[int]) -> str:
        """Stored ids as text, without control tokens."""
        return self.run.vocabulary.text(ids, keep_special=False)

    def findings(self) -> Findings:
        effects = pd.DataFrame(self.rows, columns=list(EFFECT_COLUMNS)).astype(EFFECT_COLUMNS)
        counts = {phrase: int(count) for phrase, count in self.counts.items()}
        record = experiment(self.name)
        effects = effects.rename(columns={"direction": record.series, "dose": record.along})
        return Findings(effects, self.verdicts, counts, self.notes, self.tables)
