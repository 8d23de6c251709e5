"""From readings to scores, intervals and verdicts. Nothing here needs a model.

`scorer` runs the steps in order. A `survey` loads the run's `material` and applies the `metrics`;
`summary` makes tables of their outcomes, and `verdicts` answers from those. The result is a
`scorecard`, which `storage` keeps and `comparison` sets against another run's.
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
