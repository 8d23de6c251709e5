"""The built-in bank, users' question files, and grading.

`loading` runs the steps in order: `formats` reads rows, `columns` finds each column's role, and
`building` makes the questions. `selection` then picks those to run, and `grading` judges replies.
"""

from forelens.questions.grading.replies import is_correct, matches
from forelens.questions.loading import QuestionSet, load_questions
from forelens.questions.selection import split_halves, take_evenly

__all__ = ["QuestionSet", "is_correct", "load_questions", "matches", "split_halves", "take_evenly"]
