"""What people read: pages, charts and terminal output. Nothing here needs a model.

There are three things to show: a run's `results`, a `comparison` of runs, and a `peek` at one
thought. `content` says what is shown of them; `pages`, with their `charts` and `explorer`, and
`terminal` draw it.
"""

from forelens.report.comparison import Comparison, write_comparison
from forelens.report.peek import Peek
from forelens.report.results import Results, write_report

__all__ = ["Comparison", "Peek", "Results", "write_comparison", "write_report"]
