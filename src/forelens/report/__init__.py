"""What people read: pages, charts and terminal output. Nothing here needs a model.

results     `Results`, and the report of one run
comparison  several runs side by side
peek        one thought
terminal    each of those as text
"""

from forelens.report.comparison import Comparison, write_comparison
from forelens.report.peek import Peek
from forelens.report.results import Results, write_report

__all__ = ["Comparison", "Peek", "Results", "write_comparison", "write_report"]
