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
    """Read "6,25" as 6.25. One such answer shows that the file's "1,125" is no thousand either.

    Without one, semicolons between cells only hint at it, so both readings are accepted.
    """
    answers = [q.answer for q in questions if q.answer and _COMMA_NUMBER.fullmatch(q.answer)]
    certain = not all(map(_THOUSANDS.fullmatch, answers))
    if not (certain or (answers and rows[0].separator == ";")):
        return questions
    is_mixed = any(re.fullmatch(r"-?\d+\.\d\d?", q.answer or "") for q in questions)
    notes.add(f"Commas in answers such as {answers[0]} were read as decimal points.")

    def read(question: Question) -> Question:
        typed = question.answer or ""
        if not _COMMA_NUMBER.fullmatch(typed):
            return question
        decimal = typed.replace(".", "").replace(",", ".")
        # "2,3" may be a list of two.
        only_decimal = certain and not is_mixed and _THOUSANDS.fullmatch(typed)
        aliases = question.aliases if only_decimal else (*question.aliases, typed)
        return replace(question, answer=decimal, aliases=aliases)

    return list(map(read, questions))
