"""Take the gold answer from a row, without the working that leads to it."""

import re
from collections.abc import Mapping
from typing import Any

from forelens.inputs.cells import as_list, as_text
from forelens.inputs.notes import Notes
from forelens.questions.grading.numbers import as_number
from forelens.questions.grading.statements import last_box

_LONGEST_BARE_SOLUTION = 60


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
