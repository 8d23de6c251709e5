"""The built-in bank, users' question files, and grading."""

from forelens.questions.question_set import load_questions

__all__ = ["load_questions"]
