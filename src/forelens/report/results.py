"""A scored run, as Python and notebooks see it."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import pandas as pd
import pyarrow as pa

from forelens.records import Verdict
from forelens.report.content.headline import all_verdicts
from forelens.report.pages.rendering import notebook_frame
from forelens.report.pages.run_page import run_page
from forelens.runs import tables
from forelens.runs.files import write_text
from forelens.runs.folder import RunFolder
from forelens.runs.manifest import Manifest
from forelens.runs.shards import Shards
from forelens.runs.vocabulary import Vocabulary
from forelens.scoring import Scorecard, read_scorecard
from forelens.scoring.measures import FORESIGHT
from forelens.scoring.verdicts.wording import counted
from forelens.study import Study


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    path: Path
    study: Study
    """With the horizons and margins that it was last scored with."""
    scorecard: Scorecard

    @classmethod
    def load(cls, path: str | Path) -> Self:
        folder = RunFolder(path)
        scorecard = read_scorecard(folder)
        scores = scorecard.scores
        study = replace(
            folder.read_manifest().study,
            horizons=scores.loc[scores["metric"] == "raw", "horizon"].unique().tolist(),
            margin=scorecard.margins["foresight"],
            published_margin=scorecard.margins["published"],
        )
        return cls(folder.path, study, scorecard)

    @property
    def report_path(self) -> Path:
        return self.path / "report.html"

    @property
    def verdicts(self) -> list[Verdict]:
        """The study's, then those of any experiments."""
        return all_verdicts(self.scorecard)

    @property
    def scores(self) -> pd.DataFrame:
        return self.scorecard.scores

    @property
    def steering(self) -> pd.DataFrame | None:
        return self._effects("steering")

    @property
    def thinking(self) -> pd.DataFrame | None:
        return self._effects("thinking")

    @cached_property
    def manifest(self) -> Manifest:
        return RunFolder(self.path).read_manifest()

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """Turns the ids in `readings` and `traces` into text."""
        return RunFolder(self.path).read_vocabulary()

    @cached_property
    def readings(self) -> pd.DataFrame:
        return _frame(RunFolder(self.path).readings, tables.READINGS)

    @cached_property
    def traces(self) -> pd.DataFrame:
        return _frame(RunFolder(self.path).traces, tables.TRACES)

    def __repr__(self) -> str:
        answers = ", ".join(
            f"{verdict.lens}: {verdict.answer}"
            for verdict in self.verdicts
            if verdict.topic == FORESIGHT.metric
        )
        questions = counted(self.scorecard.counts["questions"], "question")
        return f"<Results {str(self.path)!r}: {self.study.model}, {questions}; foresight {answers}>"

    def _repr_html_(self) -> str | None:
        if not self.report_path.exists():
            return None
        return notebook_frame(self.report_path.read_text(encoding="utf-8"))

    def _effects(self, experiment: str) -> pd.DataFrame | None:
        findings = self.scorecard.experiments.get(experiment)
        return findings.effects if findings else None


def write_report(folder: RunFolder, scorecard: Scorecard, study: Study) -> Results:
    """Write `report.html` and `charts/`. `study` has the horizons and margins of `scorecard`."""
    results = Results(folder.path, study, scorecard)
    write_text(results.report_path, run_page(folder, scorecard, study))
    return results


def _frame(shards: Shards, schema: pa.Schema) -> pd.DataFrame:
    table = shards.read()
    return (schema.empty_table() if table is None else table).to_pandas()
