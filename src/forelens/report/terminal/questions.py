"""How a question file was read."""

from collections import Counter

import pandas as pd

from forelens.questions import QuestionSet
from forelens.report.content.wording import MISSING
from forelens.report.terminal import show
from forelens.scoring.verdicts.wording import counted, listed

QUESTIONS_SHOWN = 5
CHARACTERS_SHOWN = 300


def print_questions(question_set: QuestionSet) -> None:
    questions = question_set.questions
    kinds = Counter(question.kind for question in questions).most_common()
    answered = sum(question.answer is not None for question in questions)
    show.heading(f"{counted(len(questions), 'question')}, {answered:,} with an answer")
    show.line("Kinds: " + listed([f"{kind} ({count:,})" for kind, count in kinds]))
    if question_set.mapping:
        show.table(pd.DataFrame(question_set.mapping.items(), columns=["read as", "column"]))
    show.heading(f"The first {min(len(questions), QUESTIONS_SHOWN)}")
    rows = [
        (q.id, q.kind, _opening(q.text), MISSING if q.answer is None else _opening(q.answer))
        for q in questions[:QUESTIONS_SHOWN]
    ]
    show.table(pd.DataFrame(rows, columns=["id", "kind", "question", "answer"]))
    show.caveats([], question_set.notes)


def _opening(text: str) -> str:
    rest = len(text) - CHARACTERS_SHOWN
    if rest <= 0:
        return text
    return f"{text[:CHARACTERS_SHOWN]}… ({counted(rest, 'more character')})"
