"""Several runs side by side: what `compare` returns, and its page."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from forelens.errors import RunError
from forelens.report.charts import comparison_charts
from forelens.report.content import (
    accuracy,
    unverified_notes,
)
from forelens.report.page import notebook_frame, render
from forelens.report.plots import export_charts
from forelens.report.results import Results, RunSource, folder_of, scored_in_memory
from forelens.scoring.comparison import compare_runs
from forelens.scoring.metrics import RECALL_METRICS
from forelens.scoring.readouts import Depth, stored_depth
from forelens.store.locations import without_folders
from forelens.store.tables import write_spreadsheet, write_text
from forelens.wording import REASONING, figure, with_interval

# These say where and how the work was done, or are told by the runs' records.
_NOT_COMPARED = ("device", "ray", "gpus_per_worker", "trust_remote_code", "revision")


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Several runs side by side. In a notebook, it draws its page."""

    runs: dict[str, Results]
    """By the names that the table and the sentences use."""
    table: pd.DataFrame
    """Differences in lift, each run against every earlier one. See `RunComparison`."""
    sentences: list[str]
    report_path: Path
    differences: pd.DataFrame
    """The settings that are not the same in all runs: a row for each, and a column for each run."""
    notes: list[str]

    def __repr__(self) -> str:
        return f"<Comparison of {', '.join(self.runs)}: {str(self.report_path)!r}>"

    def _repr_html_(self) -> str:
        return notebook_frame(self.report_path.read_text(encoding="utf-8"))


def write_comparison(
    runs: Sequence[RunSource], out: Path, pair_by_id: bool, settings: Mapping[str, Any]
) -> Comparison:
    """Write `comparison.html`, its table and its charts in the folder `out`, and nothing else."""
    given = [_opened(run, settings) for run in runs]
    depths = [stored_depth(folder_of(run), run.study.top_words) for run in given]
    depth = Depth(min(each.words for each in depths), any(each.from_tokens for each in depths))
    named = _named([_at_depth(run, depth) for run in given])
    folder, scorecards = out.expanduser(), {name: run.scorecard for name, run in named.items()}
    compared = compare_runs(scorecards, pair_by_id)
    notes = compared.notes
    if len(set(depths)) > 1:
        notes.append(f"The runs' word lists differ, so all are scored on the {depth.phrase}.")
    comparison = Comparison(
        named,
        compared.table,
        compared.sentences,
        folder / "comparison.html",
        _differences(named),
        notes,
    )
    page = render(
        "comparison.html",
        comparison=comparison,
        depth=depth,
        facts={name: _described(run) for name, run in named.items()},
        verdicts=verdict_table(comparison),
        charts=export_charts(comparison_charts(scorecards), folder),
    )
    write_spreadsheet(folder / "comparison.csv", compared.table)
    write_text(comparison.report_path, page)
    return comparison


def _opened(run: RunSource, settings: Mapping[str, Any]) -> Results:
    """The run as it was last scored, but for `settings`."""
    if not isinstance(run, Results):
        try:
            run = Results.load(run)
        except RunError:  # If more than its scores are amiss, scoring says what.
            folder = folder_of(run)
            return scored_in_memory(folder, replace(folder.read_manifest().study, **settings))
    return scored_in_memory(folder_of(run), replace(run.study, **settings)) if settings else run


def _at_depth(run: Results, depth: Depth) -> Results:
    if run.scorecard.depth == depth:
        return run
    return scored_in_memory(folder_of(run), run.study, depth)


def _differences(runs: Mapping[str, Results]) -> pd.DataFrame:
    def described(run: Results) -> dict[str, str]:
        study = {k: v for k, v in run.study.to_dict().items() if k not in _NOT_COMPARED}
        model = run.manifest.model
        prompts = {"weights": model.fingerprint[:8], "chat template": model.prompt_fingerprint[:8]}
        return {name: _shown(value) for name, value in (study | prompts).items()}

    table = pd.DataFrame({name: described(run) for name, run in runs.items()})
    return table[table.nunique(axis=1) > 1].rename_axis("setting")


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_shown, value)) or "none"
    return "none" if value is None else without_folders(str(value))


def verdict_table(comparison: Comparison) -> pd.DataFrame:
    """The differences that have a verdict, as text."""
    rows = [
        (
            f"{row.run} − {row.against_run}",
            " − ".join(dict.fromkeys((row.lens, row.against))),
            row.metric + (f"@{row.horizon}" if row.metric in RECALL_METRICS else ""),
            row.questions,
            f"{figure(row.lift)} and {figure(row.against_lift)}",
            with_interval(row.difference, row.corrected_low, row.corrected_high),
            row.answer + ("" if row.paired else ", unpaired"),
        )
        for row in comparison.table.dropna(subset="answer").itertuples()
    ]
    table = pd.DataFrame(
        rows, columns=["runs", "readout", "metric", "questions", "lifts", "difference", "verdict"]
    )
    if len(comparison.runs) == 2 and len(table):
        return table.drop(columns="runs").rename(columns={"difference": table["runs"][0]})
    return table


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
