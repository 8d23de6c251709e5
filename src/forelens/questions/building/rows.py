"""Turn rows into questions, given the role of each column."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from forelens.errors import InputError
from forelens.inputs.cells import CellError, Row, as_text, is_blank
from forelens.inputs.messages import read_turns
from forelens.inputs.notes import Notes
from forelens.limits import QUESTION_CHARACTERS
from forelens.names import ALL_KINDS
from forelens.questions.building.answers import accepted_answers
from forelens.questions.building.choices import Options, read_options, right_letters
from forelens.questions.building.prompts import context_text, user_turn
from forelens.questions.columns import Roles
from forelens.records import Question


def build_questions(rows: Sequence[Row], roles: Roles, path: Path, notes: Notes) -> list[Question]:
    questions: list[Question] = []
    keyed: dict[int, tuple[str, Options]] = {}
    ids: Counter[str] = Counter()
    # Scores keep that name for every kind together.
    kinds = {ALL_KINDS: "All"}
    for row in rows:
        values = _values_by_role(row, roles)
        if values["question"] is None:
            empty = all(map(is_blank, row.cells.values()))
            notes.count(
                "Empty rows skipped" if empty else "Rows with no question skipped", row.place
            )
            continue
        try:
            question, options = _question(values, row.place, notes)
        except CellError as error:
            raise InputError(f"{path}, {row.place}: {error}") from None
        if options and options.key:
            keyed[len(questions)] = row.place, options
        elif question.answer is None:
            notes.count("Questions with no answer, which can't be graded", row.place)
        name = _unique(question.id or str(len(questions) + 1), ids, row.place, notes)
        kind = _one_spelling(question.kind, kinds, row.place, notes)
        questions.append(replace(question, id=name, kind=kind))
    letters = right_letters(list(keyed.values()), path, notes)
    for index, letter in zip(keyed, letters, strict=True):
        questions[index] = replace(questions[index], answer=letter)
    return questions


def _values_by_role(row: Row, roles: Roles) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for role, columns in roles.items():
        cells = [row.cells.get(column) for column in columns]
        filled = (cell for cell in cells if not is_blank(cell))
        values[role] = cells if role in ("options", "distractors") else next(filled, None)
    return values


def _question(values: dict[str, Any], place: str, notes: Notes) -> tuple[Question, Options | None]:
    """A row's question. Its id may be empty, and the right option is found for a whole file."""
    turns = read_turns(values["question"])
    while turns and turns[-1][0] != "user":
        turns.pop()
        notes.count("Turns after the user's last one left out", place)
    if not turns or not turns[-1][1]:
        raise CellError("the messages end with no question of the user's. Add one.")
    asked = turns.pop()[1]
    options = read_options(values, asked)
    choices = options.texts if options else ()
    text = user_turn(context_text(values.get("context"), values.get("titles")), asked, choices)
    length = len(text) + sum(len(content) for _, content in turns)
    if length > QUESTION_CHARACTERS:
        raise CellError(
            f"the question has {length:,} characters, and may have {QUESTION_CHARACTERS:,}. "
            "Shorten it."
        )
    answers = [] if options else accepted_answers(values, place, notes)
    for role, fallback in (("id", "numbered in order"), ("kind", f"called {Question.kind!r}")):
        if role in values and values[role] is None:
            notes.count(f"Questions with no {role}, {fallback}", place)
    question = Question(
        id=as_text(values.get("id")),
        text=text,
        kind=as_text(values.get("kind")) or Question.kind,
        answer=answers[0] if answers else None,
        aliases=tuple(answers[1:]),
        choices=choices,
        history=tuple(turns),
        middle=as_text(values.get("middle")) or None,
        swap_to=as_text(values.get("swap_to")) or None,
        swap_answer=as_text(values.get("swap_answer")) or None,
    )
    return question, options


def _one_spelling(kind: str, spellings: dict[str, str], place: str, notes: Notes) -> str:
    """The first spelling of `kind`, so that a stray capital doesn't make a kind of its own."""
    first = spellings.setdefault(unicodedata.normalize("NFKC", kind).casefold().rstrip("."), kind)
    if first != kind:
        notes.count(f"Kind {kind!r} read as {first!r}", place)
    return first


def _unique(name: str, used: Counter[str], place: str, notes: Notes) -> str:
    unique = name
    if name in used:
        notes.count("Repeated ids given a suffix such as #2", place)
    while unique in used:
        used[name] += 1
        unique = f"{name}#{used[name]}"
    used[unique] = 1
    return unique
