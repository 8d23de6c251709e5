"""`forelens report`: score and draw stored runs again. It needs no model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from forelens.report import Comparison, Results, write_comparison, write_report
from forelens.runs.folder import RunFolder
from forelens.scoring import score_run, write_scorecard
from forelens.study import Study

COMPARISON_FOLDER = Path("runs", "comparison")


def rescore(
    run: str | Path | Results,
    *,
    horizons: Sequence[int] | None = None,
    margin: float | None = None,
    published_margin: float | None = None,
) -> Results:
    """Write a run's scores and report again, with other horizons or margins if given."""
    folder = RunFolder(run.path if isinstance(run, Results) else run)
    study = folder.read_manifest().study
    changes = {"horizons": horizons, "margin": margin, "published_margin": published_margin}
    study = replace(study, **{k: v for k, v in changes.items() if v is not None})  # type: ignore[arg-type]
    with folder.writing():
        return score_and_report(folder, study)


def compare(runs: Sequence[Results | str | Path], out: str | Path | None = None) -> Comparison:
    """Set runs side by side in the folder `out`, paired where they share questions."""
    loaded = [run if isinstance(run, Results) else Results.load(run) for run in runs]
    return write_comparison(loaded, Path(out or COMPARISON_FOLDER))


def score_and_report(folder: RunFolder, study: Study) -> Results:
    scorecard = score_run(folder, study)
    write_scorecard(folder, scorecard)
    return write_report(folder, scorecard, study)
