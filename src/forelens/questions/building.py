"""Turn rows into questions, given each column's role: the prompt, options and gold answer."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from forelens.console import printable
from forelens.errors import QUESTION_CHARACTERS, InputError
from forelens.questions.columns import Roles, column_names, other_columns
from forelens.questions.commitment import last_box
from forelens.questions.quantities import as_number
from forelens.records import ALL_KINDS, Question
from forelens.seeds import stream
from forelens.textfiles import (
    CellError,
    JsonNumber,
    Notes,
    Row,
    as_list,
    as_text,
    is_blank,
    read_turns,
)

_LONGEST_BARE_SOLUTION = 60


@dataclass(frozen=True)
class Options:
    """The options of a multiple-choice question, as its file gives them."""

    texts: tuple[str, ...]
    labels: tuple[str, ...]
    """What the file calls each option."""
    key: str
    """The answer as typed: a label, an option's text or a number. Empty if there is none."""
    layout: str = "list"
    """A key of `_READINGS`."""


def build_questions(rows: Sequence[Row], roles: Roles, path: Path, notes: Notes) -> list[Question]:
    questions: list[Question] = []
    keyed: dict[int, tuple[str, Options]] = {}
    ids: Counter[str] = Counter()
    # Scores keep that name for every kind together.
    kinds = {ALL_KINDS: "All"}
    others = other_columns(column_names(rows), roles)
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
        questions.append(replace(question, id=name, kind=kind, extras=_extras(row, others)))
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


def _extras(row: Row, names: Sequence[str]) -> tuple[tuple[str, str], ...]:
    """The filled cells of these columns as text, with a list or an object in JSON."""

    def shown(cell: Any) -> str:
        with suppress(CellError):
            return as_text(cell)
        return printable(json.dumps(cell, ensure_ascii=False, default=str))

    filled = (name for name in names if not is_blank(row.cells.get(name)))
    return tuple((printable(name), shown(row.cells[name])) for name in filled)


def _question(values: dict[str, Any], place: str, notes: Notes) -> tuple[Question, Options | None]:
    """A row's question. Its id may be empty, and the right option is found for a whole file."""
    turns = read_turns(values["question"])
    while turns and turns[-1][0] != "user":
        turns.pop()
        notes.count("Turns after the user's last one left out", place)
    if not turns or not turns[-1][1]:
        raise CellError("the messages end with no question of the user's. Add one.")
    asked = turns.pop()[1]
    if (system := as_text(values.get("system"))) and ("system", system) not in turns:
        if any(role == "system" for role, _ in turns):
            raise CellError(
                "the system column and the messages have different system messages. Mend one, or "
                "pass --system-column none."
            )
        turns.insert(0, ("system", system))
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


def context_text(context: Any, titles: Any) -> str:
    """A context as one text.

    It may be text, a list of passages, [title, sentences] pairs, or sentences beside titles.
    """
    if not isinstance(context, list):
        return as_text(context)
    if titles := as_list(titles):
        if len(titles) != len(context):
            raise CellError("the context's titles and passages differ in number. Mend them.")
        context = [list(pair) for pair in zip(titles, context, strict=True)]
    return "\n\n".join(map(_passage, context))


def user_turn(context: str, question: str, options: Sequence[str]) -> str:
    lettered = "\n".join(map("{}. {}".format, ascii_uppercase, options))
    return "\n\n".join(filter(None, (context, question, lettered)))


def _passage(passage: Any) -> str:
    match passage:
        case [title, list(sentences)]:
            return f"{as_text(title)}: {_passage(sentences)}"
        case list(sentences):
            return " ".join(map(as_text, sentences))
    return as_text(passage)


def accepted_answers(values: Mapping[str, Any], place: str, notes: Notes) -> list[str]:
    """The answer and then its aliases, from a row's `values` by role. Empty if it has none."""
    given = values.get("answer")
    answers = list(map(as_text, given if isinstance(given, list) else [given]))
    if not any(answers):
        solution = as_text(values.get("solution"))
        if len(solution) <= _LONGEST_BARE_SOLUTION or _conclusion(solution):
            answers = [solution]
    if any(map(_conclusion, answers)):
        notes.count(r"Answers taken from after #### or inside \boxed{}", place)
    answers = [re.sub(r"(?<=\d)\^\{?\\circ\}?$", "", _conclusion(text) or text) for text in answers]
    answers += map(as_text, as_list(values.get("aliases")))
    return list(dict.fromkeys(filter(None, answers)))


def _conclusion(working: str) -> str | None:
    _, marker, result = working.rpartition("####")
    result = result.strip()
    if marker and "\n" not in result:
        return result if as_number(result) is None else result.replace(",", "")
    box = last_box(working)
    return box[1] if box else None


def read_options(values: Mapping[str, Any], question: str) -> Options | None:
    """The options in a row's `values` by role, if it has any."""
    answer = values.get("answer")
    if wrong := [text for text in map(as_text, values.get("distractors", ())) if text]:
        return _shuffled(as_text(answer), wrong, question)
    items = values.get("options") or as_list(values.get("choices"))
    labels = [as_text(label) for label in as_list(values.get("labels"))]
    if items and all(isinstance(item, dict) and "text" in item for item in items):
        labels = [as_text(item["label"]) for item in items if "label" in item]
        items = [item["text"] for item in items]
    if len(items) > len(ascii_uppercase):
        raise CellError(f"there are {len(items)} options, and letters for 26. Remove some.")
    if labels and len(labels) != len(items):
        raise CellError(f"there are {len(items)} options and {len(labels)} labels. Mend them.")
    texts = list(map(as_text, items))
    if not any(texts):
        return None
    while not texts[-1]:
        texts.pop()
    if len(texts) == 1:
        raise CellError(
            "there is only one option. Separate options with |, or pass --choices-column none."
        )
    # Some files letter their options themselves, as in "A)15".
    lettered = zip(ascii_uppercase, texts, strict=False)
    own = [re.fullmatch(rf"(?is)\(?{letter}\s?[).:]\s*(.+)", text) for letter, text in lettered]
    has_initials = all(re.fullmatch(r"[A-Z]\. [^\W\d]+", text) for text in texts)
    if all(own) and not has_initials:
        answer = ascii_uppercase[texts.index(answer)] if answer in texts else answer
        texts = [each[1] for each in filter(None, own)]
    layout = "columns" if "options" in values else "list"
    if layout == "list" and not labels and isinstance(answer, int | float | JsonNumber):
        layout = "list and number"
    labels = labels or list(ascii_uppercase)
    options = Options(tuple(texts), tuple(labels[: len(texts)]), as_text(answer), layout)
    return _with_index(options, as_text(values.get("answer_index")))


def right_letters(keyed: Sequence[tuple[str, Options]], path: Path, notes: Notes) -> list[str]:
    """The right letter for each (place, options), by one reading that fits the whole file.

    A lone "2" could be the second option, the third, or the one that says 2.
    """
    readings = _READINGS[keyed[0][1].layout if keyed else "list"]
    attempts = {reading: [reading(options) for _, options in keyed] for reading in readings}
    reading = min(readings, key=lambda reading: attempts[reading].count(None))
    letters = []
    for (place, options), index in zip(keyed, attempts[reading], strict=True):
        if index is None:
            raise InputError(
                f"{path}, {place}: the answer {options.key!r:.60} is none of the options. "
                "Write its letter, or pass --choices-column none if they are not options."
            )
        letters.append(ascii_uppercase[index])
    if reading is not _by_name:
        first = 0 if reading is _from_zero else 1
        notes.add(f"Answers were read as option numbers, where {first} is A.")
    return letters


def _by_name(options: Options) -> int | None:
    label = re.sub(r"^\((\w)\)$|^(\w)[.)]$", r"\1\2", options.key).upper()
    for names, name in (
        (options.labels, options.key),
        (options.texts, options.key),
        ([known.upper() for known in options.labels], label),
        ([text.casefold() for text in options.texts], options.key.casefold()),
    ):
        if name in names:
            return names.index(name)
    return None


def _from_zero(options: Options) -> int | None:
    return _by_number(options, first=0)


def _from_one(options: Options) -> int | None:
    return _by_number(options, first=1)


def _by_number(options: Options, first: int) -> int | None:
    numbers = [str(first + index) for index in range(len(options.texts))]
    return numbers.index(options.key) if options.key in numbers else None


# The readings of an answer, likeliest first, by how the file holds the options and the answer.
_READINGS = {
    "list": (_by_name, _from_zero, _from_one),
    "list and number": (_from_zero, _by_name, _from_one),
    "columns": (_by_name, _from_one, _from_zero),
}


def _with_index(options: Options, index: str) -> Options:
    """`options` keyed by a column that counts from 0, which any other answer must agree with."""
    if not index:
        return options
    chosen = _from_zero(replace(options, key=index))
    if chosen is None:
        raise CellError(f"the answer index {index!r:.60} is none of the options. Count from 0.")
    if options.key not in ("", index) and _by_name(options) != chosen:
        raise CellError(
            f"the answer {options.key!r:.60} and the answer index {index} disagree. Mend one."
        )
    return replace(options, key=options.labels[chosen], layout="list")


def _shuffled(right: str, wrong: list[str], question: str) -> Options:
    """Options in a seeded order, for a file that always lists the right answer first."""
    texts = [right, *wrong]
    if not right or len(texts) > len(ascii_uppercase):
        raise CellError("wrong answers need one right answer, and can be 25 at most. Mend the row.")
    order = stream("options", question).permutation(len(texts)).tolist()
    letters = tuple(ascii_uppercase[: len(texts)])
    return Options(tuple(texts[index] for index in order), letters, letters[order.index(0)])
