"""Multiple choice: a question's options, and which of them its answer means."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from forelens.errors import InputError
from forelens.inputs.cells import CellError, as_list, as_text
from forelens.inputs.json_files import JsonNumber
from forelens.inputs.notes import Notes
from forelens.seeds import stream


@dataclass(frozen=True)
class Options:
    texts: tuple[str, ...]
    labels: tuple[str, ...]
    """What the file calls each option."""
    key: str
    """The answer as typed: a label, an option's text or a number. Empty if there is none."""
    layout: str = "list"
    """A key of `_READINGS`."""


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
    """Files that list the right answer first would otherwise always have it as A."""
    texts = [right, *wrong]
    if not right or len(texts) > len(ascii_uppercase):
        raise CellError("wrong answers need one right answer, and can be 25 at most. Mend the row.")
    order = stream("options", question).permutation(len(texts)).tolist()
    letters = tuple(ascii_uppercase[: len(texts)])
    return Options(tuple(texts[index] for index in order), letters, letters[order.index(0)])
