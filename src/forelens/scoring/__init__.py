"""From readings to scores, intervals and verdicts. Nothing here needs a model."""

from forelens.scoring.comparison import RunComparison, compare_runs
from forelens.scoring.scorecard import Findings, Scorecard
from forelens.scoring.scorer import score_run
from forelens.scoring.storage import read_scorecard, write_scorecard

__all__ = [
    "Findings",
    "RunComparison",
    "Scorecard",
    "compare_runs",
    "read_scorecard",
    "score_run",
    "write_scorecard",
]
