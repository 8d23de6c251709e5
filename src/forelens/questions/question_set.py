"""A set of questions: load the bank or a file, take a share of it, and split it into halves.

A file goes through `formats` (rows of cells), `columns` (each column's role) and `building`.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from forelens.console import notify
from forelens.errors import InputError, SettingsError
from forelens.hub import local_path
from forelens.questions.building import build_questions
from forelens.questions.columns import (
    Roles,
    assign_roles,
    check_roles,
    column_names,
    other_columns,
    quoted,
)
from forelens.questions.formats import read_rows
from forelens.questions.separators import refuse_shifted_rows, with_decimal_commas
from forelens.records import REPORT, SELECT, Question
from forelens.seeds import seed_for
from forelens.settings import QuestionSource, Study, checked
from forelens.textfiles import Notes, is_blank

BANK = Path(__file__).with_name("bank.jsonl")

_HALVES = (SELECT, REPORT)


@dataclass(frozen=True)
class QuestionSet(Sequence[Question]):
    """A list of questions, with how their file was read."""

    questions: list[Question]
    mapping: dict[str, str]
    """Role (such as "answer") to the column that was read for it."""
    notes: list[str]
    """Every assumption, and a count of everything skipped."""

    def __getitem__(self, index: Any) -> Any:
        return self.questions[index]

    def __len__(self) -> int:
        return len(self.questions)


def load_questions(
    source: QuestionSource | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
) -> QuestionSet:
    """Read a file or an hf:// path, or take a list of strings or questions. None is the bank.

    `columns` maps roles to column names, where the file's own names don't tell; "none" leaves a
    role unfilled. `sheet` picks a workbook's sheet. A text file's `encoding` is by default guessed.
    """
    if not isinstance(source, str | PathLike | None):
        return QuestionSet(as_questions(source), {}, [])
    named, notes = columns or {}, Notes()
    check_roles(named)
    checked(Study, {"encoding": encoding})
    path = BANK if source is None else local_path(source, InputError)
    if path.is_dir():
        raise InputError(
            f"{path} is a folder, not a question file. A run's folder goes after --out."
        )
    rows = read_rows(path, sheet, encoding, named, notes)
    if all(is_blank(cell) for row in rows for cell in row.cells.values()):
        raise InputError(f"{path} holds no questions. Check that it is the right file.")
    roles = assign_roles(rows, named, path)
    refuse_shifted_rows(rows, roles, path)
    questions = with_decimal_commas(build_questions(rows, roles, path, notes), rows, notes)
    if not questions:
        raise InputError(f"The question column of {path} is empty. Use --question-column.")
    if source is not None:
        _note_roles(roles, column_names(rows), notes)
    mapping = {role: ", ".join(names) for role, names in roles.items()}
    return QuestionSet(questions, mapping, notes.sentences())


def as_questions(given: Iterable[Question | str] | Question) -> list[Question]:
    """Strings are numbered from 1, as the rows of a file with no ids are."""
    if hasattr(given, "columns"):  # A table would give its columns' names.
        raise InputError("Give one column of this table as the questions, or save it as a file.")
    questions: dict[str, Question] = {}
    for number, each in enumerate([given] if isinstance(given, Question | str) else given, 1):
        question = Question(str(number), each) if isinstance(each, str) else each
        if not (isinstance(question, Question) and str(question.text).strip()):
            raise InputError(f"Question {number} is {each!r:.60}. Give its text, or a Question.")
        questions[str(question.id)] = _as_stored(question)
        if len(questions) < number:
            raise SettingsError("Two questions have the same id. Give each its own.")
    return list(questions.values())


def _as_stored(question: Question) -> Question:
    """With numbers as text, and lists as tuples, as a run's folder gives it back."""

    def stored(value: Any) -> Any:
        items = value.items() if isinstance(value, Mapping) else value
        if isinstance(items, Iterable) and not isinstance(items, str):
            return tuple(map(stored, items))
        return None if value is None else str(value)

    return Question(**{name: stored(value) for name, value in vars(question).items()})


def questions_of(study: Study) -> QuestionSet:
    return load_questions(
        study.questions, columns=study.columns, sheet=study.sheet, encoding=study.encoding
    )


def _note_roles(roles: Roles, names: list[str], notes: Notes) -> None:
    if "context" in roles:
        notes.add("The context is shown before each question. --context-column none hides it.")
    if "distractors" in roles:
        notes.add("The right and wrong answers were shuffled into lettered options.")
    if "id" not in roles:
        notes.add("There is no id column, so the questions are numbered in order.")
    if "system" in roles:
        notes.add("The system column is the system message. --system-column none hides it.")
    if others := other_columns(names, roles):
        notes.add(f"Columns that the model doesn't see, kept for results.traces: {quoted(others)}.")


def with_corrected_answers(
    stored: Sequence[Question], given: QuestionSet, source: str | Path
) -> list[Question]:
    """`stored`, with the gold answers of the `given` questions that have the same text."""
    by_text = {question.text: question for question in reversed(given.questions)}
    by_id = {(question.id, question.text): question for question in given.questions}
    matches = [by_id.get((each.id, each.text)) or by_text.get(each.text) for each in stored]
    if not any(matches):
        raise InputError(f"{source} has none of this run's questions. Their text must be the same.")
    corrected = [
        replace(old, answer=new.answer, aliases=new.aliases) if new and new.answer else old
        for old, new in zip(stored, matches, strict=True)
    ]
    changed = sum(old != new for old, new in zip(stored, corrected, strict=True))
    unknown = len(by_text.keys() - {question.text for question in stored})
    notify(
        f"Corrected the answers of {changed:,} questions. {matches.count(None):,} of the run's are "
        f"not in the file, and {unknown:,} of the file's are not in the run."
    )
    return corrected


def take_evenly(questions: Sequence[Question], limit: int | None) -> list[Question]:
    """An even share of each kind, in file order. A larger limit includes a smaller one's."""
    ranks = _ranks_within_kind(questions)
    dealt = sorted(range(len(questions)), key=ranks.__getitem__)
    return [questions[index] for index in sorted(dealt[:limit])]


def split_halves(questions: Sequence[Question], seed: int) -> dict[str, str]:
    """Each question's half, by id: "select" or "report". New questions move no others.

    Within a kind, a seeded coin sends each consecutive pair to opposite halves. A repeated question
    goes with its original.
    """
    halves = {}
    for question, rank in zip(questions, _ranks_within_kind(questions), strict=True):
        coin = seed_for("halves", seed, question.kind, rank // 2)
        halves[question.id] = _HALVES[(coin + rank) % 2]
    return {id_: halves[original] for id_, original in originals(questions).items()}


def originals(questions: Sequence[Question]) -> dict[str, str]:
    """For each id, that of the first question with the same prompt. The rest are its samples."""
    first: dict[tuple[object, ...], str] = {}
    return {each.id: first.setdefault((each.history, each.text), each.id) for each in questions}


def _ranks_within_kind(questions: Sequence[Question]) -> list[int]:
    """For each question, how many of its kind come before it."""
    seen: Counter[str] = Counter()
    ranks = []
    for question in questions:
        ranks.append(seen[question.kind])
        seen[question.kind] += 1
    return ranks
