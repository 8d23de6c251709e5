"""Load the built-in bank or a user's questions."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from forelens.errors import InputError
from forelens.hub import local_path
from forelens.inputs.cells import is_blank
from forelens.inputs.notes import Notes
from forelens.questions.building.rows import build_questions
from forelens.questions.columns import Roles, assign_roles, check_roles, column_names, quoted
from forelens.questions.formats.files import read_rows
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
    """Read a file or an hf:// path. None is the built-in bank.

    `columns` maps roles to column names, where the file's own names don't tell; "none" leaves a
    role unfilled. `sheet` picks a workbook's sheet.
    """
    named, notes = columns or {}, Notes()
    check_roles(named)
    path = BANK if source is None else local_path(source, InputError)
    if path.is_dir():
        raise InputError(
            f"{path} is a folder, not a question file. A run's folder goes after --out."
        )
    rows = read_rows(path, sheet, named, notes)
    if all(is_blank(cell) for row in rows for cell in row.cells.values()):
        raise InputError(f"{path} holds no questions. Check that it is the right file.")
    roles = assign_roles(rows, named, path)
    questions = build_questions(rows, roles, path, notes)
    if not questions:
        raise InputError(f"The question column of {path} is empty. Use --question-column.")
    if source is not None:
        _note_roles(roles, column_names(rows), notes)
    mapping = {role: ", ".join(names) for role, names in roles.items()}
    return QuestionSet(questions, mapping, notes.sentences())


def _note_roles(roles: Roles, names: list[str], notes: Notes) -> None:
    if "context" in roles:
        notes.add("The context is shown before each question. --context-column none hides it.")
    if "distractors" in roles:
        notes.add("The right and wrong answers were shuffled into lettered options.")
    if "id" not in roles:
        notes.add("There is no id column, so the questions are numbered in order.")
    used = {name for columns in roles.values() for name in columns}
    if unused := [name for name in names if name not in used]:
        notes.add(f"Columns not used: {quoted(unused)}.")
