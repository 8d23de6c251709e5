"""What the calls return: a scored run, a comparison of runs, and a peek at one thought."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd
import pyarrow as pa

from forelens.errors import SettingsError
from forelens.experiments.base import judge_experiments
from forelens.records import Question, Trace, Verdict, Vocabulary
from forelens.report.charts import comparison_figures
from forelens.report.content import (
    accuracy,
    all_verdicts,
    headline_scores,
    palette_for,
    unverified_notes,
    without_folders,
)
from forelens.report.explorer import ThoughtView, arrange, pack
from forelens.report.page import notebook_frame, render, run_page
from forelens.report.plots import export_figures
from forelens.scoring.comparison import compare_runs
from forelens.scoring.metrics import FORESIGHT, LIFT_VERDICTS
from forelens.scoring.readouts import NULL_BASELINES
from forelens.scoring.score import score_run
from forelens.scoring.scorecard import Scorecard, read_scorecard, write_scorecard
from forelens.scoring.scored_run import ScoredRun
from forelens.scoring.words import Words
from forelens.settings import Study
from forelens.store.folder import RunFolder
from forelens.store.manifest import Manifest
from forelens.store.tables import READINGS, TRACES, Shards, write_spreadsheet, write_text
from forelens.wording import REASONING, counted, with_interval


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """A scored run. In a notebook, it draws its report."""

    path: Path
    """Its folder."""
    study: Study
    """With the horizons and margins that it was last scored with."""
    scorecard: Scorecard

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Open a run's folder. This needs no model, and imports no torch."""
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
        """Its `report.html`."""
        return self.path / "report.html"

    @property
    def verdicts(self) -> list[Verdict]:
        """The study's verdicts, and then those of any experiments."""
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
        return RunFolder(self.path).read_manifest()

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """Turns the ids in `readings` and `traces` into text."""
        return RunFolder(self.path).read_vocabulary()

    @cached_property
    def readings(self) -> pd.DataFrame:
        """A row for each read position, lens and layer, with its top tokens' ids."""
        return _frame(RunFolder(self.path).readings, READINGS)

    @cached_property
    def traces(self) -> pd.DataFrame:
        """A row for each trace, with its token ids and the bounds of its thought."""
        return _frame(RunFolder(self.path).traces, TRACES)

    def effects(self, experiment: str) -> pd.DataFrame | None:
        """The effects that an experiment found, if it has been run."""
        findings = self.scorecard.experiments.get(experiment)
        return findings.effects if findings else None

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


def _frame(shards: Shards, schema: pa.Schema) -> pd.DataFrame:
    table = shards.read()
    return (schema.empty_table() if table is None else table).to_pandas()


RunSource = str | Path | Results
"""A run's folder, or its results."""


def folder_of(run: RunSource) -> RunFolder:
    return RunFolder(run.path if isinstance(run, Results) else run)


def score_and_report(folder: RunFolder, study: Study) -> Results:
    """Write a run's scores, charts and `report.html`, with the horizons and margins of `study`."""
    results = Results(folder.path, study, scorecard_of(folder, study))
    write_scorecard(folder, results.scorecard)
    write_text(results.report_path, run_page(folder, results.scorecard, study))
    return results


def scorecard_of(folder: RunFolder, study: Study | None = None) -> Scorecard:
    """A run's scores, with the findings of its experiments."""
    run = ScoredRun(folder)
    scorecard = score_run(run, study)
    return replace(scorecard, experiments=judge_experiments(run, scorecard.chosen_layers))


def rescore_run(run: RunSource, settings: Mapping[str, Any]) -> Results:
    folder = folder_of(run)
    study = replace(folder.read_manifest().study, **settings)
    with folder.writing():
        return score_and_report(folder, study)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Several runs side by side. In a notebook, it draws its page."""

    runs: dict[str, Results]
    """By the names that the table and the sentences use."""
    table: pd.DataFrame
    """Differences in lift, each run against every earlier one. See `RunComparison`."""
    sentences: list[str]
    report_path: Path

    def __repr__(self) -> str:
        return f"<Comparison of {', '.join(self.runs)}: {str(self.report_path)!r}>"

    def _repr_html_(self) -> str:
        return notebook_frame(self.report_path.read_text(encoding="utf-8"))


def write_comparison(runs: Sequence[RunSource], out: Path) -> Comparison:
    """Write `comparison.html`, its table and its charts in the folder `out`."""
    named = _named([run if isinstance(run, Results) else Results.load(run) for run in runs])
    folder = out.expanduser()
    scorecards = {name: run.scorecard for name, run in named.items()}
    compared = compare_runs(scorecards)
    comparison = Comparison(named, compared.table, compared.sentences, folder / "comparison.html")
    page = render(
        "comparison.html",
        sentences=compared.sentences,
        facts={name: _described(run) for name, run in named.items()},
        lifts=lift_table(named),
        charts=export_figures(comparison_figures(scorecards), folder),
    )
    write_spreadsheet(folder / "comparison.csv", compared.table)
    write_text(comparison.report_path, page)
    return comparison


def lift_table(runs: Mapping[str, Results]) -> pd.DataFrame:
    """Each run's own foresight and timing, as text."""
    rows = []
    for name, run in runs.items():
        scores = headline_scores(run.scorecard)
        for lens, own in scores.groupby("lens", sort=False):
            if lens not in NULL_BASELINES:
                lifts = (measure.rows(own).iloc[0] for measure in LIFT_VERDICTS)
                rows.append((name, lens, *(with_interval(r.lift, r.low, r.high) for r in lifts)))
    return pd.DataFrame(
        rows, columns=["run", "lens", *(f"{each.metric} lift" for each in LIFT_VERDICTS)]
    )


def _named(runs: Sequence[Results]) -> dict[str, Results]:
    """The runs by their folders' names, numbered where several have the same."""
    names = [run.path.resolve().name for run in runs]
    repeats = Counter(names)
    return {
        name if repeats[name] == 1 else f"{name} ({number})": run
        for number, (name, run) in enumerate(zip(names, runs, strict=True), 1)
    }


def _described(run: Results) -> list[str]:
    model, totals = run.manifest.model, run.scorecard.totals
    return [
        f"{without_folders(model.name)}, {REASONING[model.reasoning]}",
        f"Questions: {totals.reported:,} reported of {totals.questions:,}. "
        f"Traces cut off: {totals.cut_off:,} of {totals.traces:,}. {accuracy(totals)}",
        *unverified_notes(run.manifest),
    ]


@dataclass(frozen=True, eq=False, repr=False)
class Peek:
    """One thought, read at every position. In a notebook, it draws the explorer."""

    question: Question
    trace: Trace
    vocabulary: Vocabulary
    model: str
    reasoning: str
    """"native" or "prompted"."""
    readings: pa.Table
    """As in a run folder, at every position of the thought."""
    ranks: pd.DataFrame
    """word, lens, layer, position, rank (from 1). Empty when no word is tracked."""

    @cached_property
    def thought(self) -> ThoughtView:
        """The readings as arrays, for the page and the terminal."""
        arranged = arrange(self.readings, self.readings["lens"].unique().to_pylist())
        words = Words(self.vocabulary)
        return ThoughtView(self.question, self.trace, self.vocabulary, words, *arranged, {})

    def save(self, path: str | Path) -> Path:
        """Write the explorer as one offline page."""
        file = Path(path).expanduser()
        if file.exists() and file.suffix.lower() not in (".html", ".htm"):
            raise SettingsError(
                f"{file} exists and is not a page, so it was left alone. Name an .html file."
            )
        write_text(file, self._page())
        return file

    def __repr__(self) -> str:
        return f"Peek({self.question.text!r}, model={self.model!r})"

    def _repr_html_(self) -> str:
        return notebook_frame(self._page())

    def _page(self) -> str:
        return render(
            "peek.html",
            model=without_folders(self.model),
            reasoning=self.reasoning,
            palette=palette_for(self.thought.focus),
            thoughts=[self.thought],
            packed=[pack(self.thought, self.ranks)],
            examples=([], []),
        )
