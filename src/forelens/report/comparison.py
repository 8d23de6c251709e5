"""Several runs side by side."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from forelens.names import FREQUENT, NEXT_TOKEN
from forelens.report.charts.comparison import comparison_figures
from forelens.report.charts.export import export_figures
from forelens.report.content.facts import accuracy, unverified_notes, without_folders
from forelens.report.content.headline import headline_scores
from forelens.report.content.wording import REASONING, with_interval
from forelens.report.pages.rendering import notebook_frame, render
from forelens.report.results import Results
from forelens.runs.files import write_text
from forelens.scoring import compare_runs
from forelens.scoring.measures import FORESIGHT, TIMING
from forelens.scoring.storage import write_spreadsheet


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    runs: dict[str, Results]
    """By the names that they go by here."""
    table: pd.DataFrame
    """Differences in lift, each run against every earlier one. See `RunComparison`."""
    sentences: list[str]
    report_path: Path

    def __repr__(self) -> str:
        return f"<Comparison of {', '.join(self.runs)}: {str(self.report_path)!r}>"

    def _repr_html_(self) -> str:
        return notebook_frame(self.report_path.read_text(encoding="utf-8"))


def write_comparison(runs: Sequence[Results], out: str | Path) -> Comparison:
    """Write `comparison.html`, its table and its charts in the folder `out`."""
    named, folder = _named(runs), Path(out).expanduser()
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
            if lens not in (NEXT_TOKEN, FREQUENT):
                lifts = (measure.rows(own).iloc[0] for measure in (FORESIGHT, TIMING))
                rows.append((name, lens, *(with_interval(r.lift, r.low, r.high) for r in lifts)))
    return pd.DataFrame(rows, columns=["run", "lens", "foresight lift", "timing lift"])


def _named(runs: Sequence[Results]) -> dict[str, Results]:
    """By folder name, numbered where several have the same."""
    names = [run.path.resolve().name for run in runs]
    repeats = Counter(names)
    return {
        name if repeats[name] == 1 else f"{name} ({number})": run
        for number, (name, run) in enumerate(zip(names, runs, strict=True), 1)
    }


def _described(run: Results) -> list[str]:
    model, counts = run.manifest.model, run.scorecard.counts
    return [
        f"{without_folders(model.name)}, {REASONING[model.reasoning]}",
        f"Questions: {counts['questions reported']:,} reported of {counts['questions']:,}. "
        f"Traces cut off: {counts['traces cut off']:,} of {counts['traces']:,}. {accuracy(counts)}",
        *unverified_notes(run.manifest),
    ]
