"""The built-in bank, users' question files, and grading."""

from forelens.questions.decoding import read_text
from forelens.questions.grading import is_correct, matches
from forelens.questions.json_files import json_records
from forelens.questions.loading import QuestionSet, load_questions
from forelens.questions.selection import split_halves, take_evenly

__all__ = [
    "QuestionSet",
    "is_correct",
    "json_records",
    "load_questions",
    "matches",
    "read_text",
    "split_halves",
    "take_evenly",
]
