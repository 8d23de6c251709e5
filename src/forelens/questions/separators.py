"""The commas in a table that are not what they seem: those in a question, and those in a number."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from forelens.errors import InputError
from forelens.questions.columns import Roles
from forelens.records import Question
from forelens.textfiles import Notes, Row

_SENTENCE_END = re.compile(r"""[.?!:=。？！]["'”)]*$""")
_COMMA_NUMBER = re.compile(r"-?(?:\d+|\d{1,3}(?:\.\d{3})+),\d+")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


def refuse_shifted_rows(rows: Sequence[Row], roles: Roles, path: Path) -> None:
    """Refuse a question that was cut at a separator of its own, in a row with cells to spare."""
    for row in (row for row in rows if row.separator in (",", ";")):
        for (column, start), (following, rest) in pairwise(row.cells.items()):
            if (
                column not in roles["question"]
                or _SENTENCE_END.search(start)
                or not (start and rest)
            ):
                continue
            is_spaced = f"{start}{row.separator} {rest}" in row.line
            runs_on = is_spaced and rest[0].islower() and " " in rest and _SENTENCE_END.search(rest)
            asks = rest.endswith("?") and (is_spaced or f"{start}{row.separator}{rest}" in row.line)
            if (runs_on or asks) and _is_unlike_its_column(rest, following, rows):
                raise InputError(
                    f"{path}, {row.place} seems to be cut at a {row.separator!r} inside its "
                    f"question, which leaves {start!r:.60}. Put the question in double quotes."
                )


def _is_unlike_its_column(cell: str, column: str, rows: Sequence[Row]) -> bool:
    alike = sum(str(row.cells.get(column, "")).endswith(cell[-1]) for row in rows)
    return alike == 1 or 2 * alike <= len(rows)


def with_decimal_commas(
    questions: list[Question], rows: Sequence[Row], notes: Notes
) -> list[Question]:
    """Accept 6.25 for "6,25". Whether "1,125" is a decimal or a thousand, the other answers tell.

    Semicolons between cells only hint at a decimal, so with no other sign both are accepted.
    """
    answers = [q.answer for q in questions if q.answer and _COMMA_NUMBER.fullmatch(q.answer)]
    decimals = {answer for answer in answers if not _THOUSANDS.fullmatch(answer)}
    has_points = any(re.fullmatch(r"-?\d+\.\d\d?", q.answer or "") for q in questions)
    hinted = rows[0].separator == ";" and not has_points
    # A lone "2,3" may be a list of two.
    signs = len(decimals) + hinted + any(each.startswith("0,") for each in decimals)
    certain = signs > 1 and not has_points
    if not (affected := set(answers) if certain or hinted else decimals):
        return questions
    notes.add(f"Commas in answers such as {min(affected)} are taken for decimal points.")

    def read(question: Question) -> Question:
        if (typed := question.answer or "") not in affected:
            return question
        decimal = typed.replace(".", "").replace(",", ".")
        if not certain:
            return replace(question, aliases=(*question.aliases, decimal))
        as_list = (typed,) if typed in decimals else ()
        return replace(question, answer=decimal, aliases=(*question.aliases, *as_list))

    return list(map(read, questions))
