"""From readings to scores, intervals and verdicts. Nothing here needs a model.

`scorer` runs the steps in order:

    load      survey: words, sites, donors, readouts, kinds
    measure   published, foresight, agreement, each giving outcomes for every question
    sum up    intervals, layers, tables, accounting
    answer    effects, verdicts, wording
    keep      scorecard, storage, comparison
"""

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
