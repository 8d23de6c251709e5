"""A scored run: what `run` and the experiments return, and how its report is written."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd

from forelens.experiments.base import judge_experiments
from forelens.questions.question_set import questions_of, with_corrected_answers
from forelens.records import Verdict, Vocabulary
from forelens.report.content import (
    all_verdicts,
    conclusions,
)
from forelens.report.page import notebook_frame, run_page
from forelens.report.trace_table import trace_table
from forelens.scoring.metrics import FORESIGHT
from forelens.scoring.readouts import Depth
from forelens.scoring.score import score_run
from forelens.scoring.scorecard import Scorecard, read_scorecard, write_scorecard
from forelens.scoring.scored_run import ScoredRun
from forelens.settings import Study
from forelens.store.folder import RunFolder
from forelens.store.manifest import Manifest
from forelens.store.tables import READINGS, write_text
from forelens.wording import counted


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """A scored run. In a notebook, it draws its report."""

    path: Path
    """Its folder."""
    study: Study
    """With the horizons, words and margins that it was last scored with."""
    scorecard: Scorecard

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Open a run's folder. This needs no model, and imports no torch."""
        folder = RunFolder(path)
        scorecard = read_scorecard(folder)
        scores = scorecard.scores
        study = replace(
            folder.read_manifest().finished_part.study,
            horizons=scores.loc[scores["metric"] == "raw", "horizon"].unique().tolist(),
            margin=scorecard.margins["foresight"],
            published_margin=scorecard.margins["published"],
        )
        if scorecard.depth is not None:
            study = replace(study, top_words=scorecard.depth.words)
        return cls(folder.path, study, scorecard)

    @property
    def report_path(self) -> Path:
        """Its `report.html`."""
        return self.path / "report.html"

    @property
    def conclusions(self) -> list[Verdict]:
        """The study's four answers, and then that of `steer`: does the model use these words?"""
        return conclusions(self.scorecard)

    @property
    def verdicts(self) -> list[Verdict]:
        """The verdicts on each lens, and then those of any experiments."""
        return all_verdicts(self.scorecard)

    @property
    def scores(self) -> pd.DataFrame:
        """A row for each readout, half, kind, metric and horizon, as in `scores.csv`."""
        return self.scorecard.scores

    @property
    def steering(self) -> pd.DataFrame | None:
        """The effects that `steer` found, if it has been run."""
        return self.effects("steering")

    @property
    def thinking(self) -> pd.DataFrame | None:
        """The effects that `thinking` found, if it has been run."""
        return self.effects("thinking")

    @cached_property
    def manifest(self) -> Manifest:
        """What `run.json` holds: the settings, the model and the lenses."""
        return RunFolder(self.path).read_manifest().finished_part

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """Turns the ids in `readings` and `traces` into text."""
        return RunFolder(self.path).read_vocabulary()

    @cached_property
    def readings(self) -> pd.DataFrame:
        """A row for each read position, lens and layer, with its top tokens' and words' ids."""
        return (RunFolder(self.path).readings.read() or READINGS.empty_table()).to_pandas()

    @cached_property
    def traces(self) -> pd.DataFrame:
        """A row for each trace: its ids and its thought's bounds, its question, and its grade.

        `reply` is the text after the thought, and `stated_answer` what that commits to. `correct`
        is missing if it commits to no single answer, or the question has no gold. The question
        file's other columns come last.
        """
        return trace_table(RunFolder(self.path), self.vocabulary, self.scorecard.split)

    @property
    def resampling(self) -> pd.DataFrame | None:
        """The figures that `resample` found, if it has been run."""
        return self.effects("resampling")

    @property
    def answers(self) -> pd.DataFrame | None:
        """A row for each trace and cut, if `resample` has been run on the answers."""
        findings = self.scorecard.experiments.get("resampling")
        return findings.tables.get("answers") if findings else None

    def effects(self, experiment: str) -> pd.DataFrame | None:
        """The effects that an experiment found, if it has been run."""
        findings = self.scorecard.experiments.get(experiment)
        return findings.effects if findings else None

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        answers = ", ".join(
            f"{verdict.lens}: {verdict.answer}"
            for verdict in self.verdicts
            if verdict.topic == FORESIGHT.metric
        )
        questions = counted(self.scorecard.totals.questions, "question")
        return f"<Results {str(self.path)!r}: {self.study.model}, {questions}; foresight {answers}>"

    def _repr_html_(self) -> str | None:
        if not self.report_path.exists():
            return None
        return notebook_frame(self.report_path.read_text(encoding="utf-8"))


RunSource = str | Path | Results
"""A run's folder, or its results."""


def folder_of(run: RunSource) -> RunFolder:
    return RunFolder(run.path if isinstance(run, Results) else run)


def score_and_report(folder: RunFolder, study: Study) -> Results:
    """Write a run's scores, charts and `report.html`, with the scoring settings of `study`."""
    results = scored_in_memory(folder, study)
    write_scorecard(folder, results.scorecard)
    write_text(results.report_path, run_page(folder, results.scorecard, study))
    return results


def scored_in_memory(folder: RunFolder, study: Study, depth: Depth | None = None) -> Results:
    """A run's scores, with the findings of its experiments. Nothing is written."""
    run = ScoredRun(folder, depth or Depth(study.top_words))
    scorecard = score_run(run, study)
    experiments = judge_experiments(run, scorecard.chosen_layers)
    return Results(folder.path, study, replace(scorecard, experiments=experiments))


def rescore_run(run: RunSource, answers: str | Path | None, settings: Mapping[str, Any]) -> Results:
    folder = folder_of(run)
    study = replace(folder.read_manifest().finished_part.study, **settings)
    with folder.writing():
        if answers is not None:
            given = questions_of(replace(study, questions=str(answers)))
            folder.write_questions(with_corrected_answers(folder.read_questions(), given, answers))
        return score_and_report(folder, study)
