"""Load the built-in bank or a user's questions."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from forelens.limits import QUESTION_FILE_BYTES
from forelens.questions.json_files import json_records
from forelens.records import Question

BANK = Path(__file__).with_name("bank.jsonl")


@dataclass(frozen=True)
class QuestionSet:
    questions: list[Question]
    mapping: dict[str, str]
    """Role (such as "answer") to the column that was read for it."""
    notes: list[str]
    """Every assumption, and a count of everything skipped."""


def load_questions(
    source: str | Path | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    sheet: str | None = None,
) -> QuestionSet:
    """Read a JSON Lines file. None is the built-in bank."""
    records = json_records(Path(source or BANK), QUESTION_FILE_BYTES, "question file")
    questions = [
        Question(
            id=row.get("id", str(ordinal)),
            text=row["question"],
            aliases=tuple(row.get("aliases", ())),
            **{
                name: row[name]
                for name in ("kind", "answer", "middle", "swap_to", "swap_answer")
                if name in row
            },
        )
        for ordinal, (_, row) in enumerate(records, start=1)
    ]
    return QuestionSet(questions, {"question": "question", "answer": "answer"}, [])
