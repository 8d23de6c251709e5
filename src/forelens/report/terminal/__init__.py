"""Results as text, on standard output."""

from forelens.report.terminal.peek import print_peek
from forelens.report.terminal.questions import print_questions
from forelens.report.terminal.results import print_comparison, print_findings, print_results

__all__ = ["print_comparison", "print_findings", "print_peek", "print_questions", "print_results"]
