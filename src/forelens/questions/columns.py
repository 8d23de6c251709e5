"""Work out which column plays which role, from the names that benchmarks and people use."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from forelens.errors import InputError, SettingsError
from forelens.textfiles import Row, is_blank

# Each role's names, in tiers from the surest down. Columns of one tier must not disagree.
_NAMES = {
    "question": (
        "question question.stem question_text problem prompt",
        "messages body.messages",
        "questions query instruction input",
        "text q",
    ),
    "answer": (
        "answer answer.value answer_key correct_answer final_answer gold_answer expected_answer",
        "answers answers.text ground_truth reward_model.ground_truth gold target expected",
        "label a",
        "correct correct_option",
    ),
    "id": ("id", "question_id unique_id custom_id qid uid"),
    "kind": ("kind", "category", "subject", "type question_type", "topic"),
    "choices": ("choices choices.text question.choices options",),
    "context": ("context context.sentences passage", "body story", "paragraph article"),
    "system": ("system_prompt system_message", "system"),
    "aliases": ("aliases answer.aliases",),
    "solution": ("solution",),
    "answer_index": ("answer_index",),
    "labels": ("choices.label",),
    "titles": ("context.title",),
    "middle": ("middle intermediate",),
    "swap_to": ("swap_to",),
    "swap_answer": ("swap_answer",),
}
# Roles that take one column for each option.
_OPTION_NAMES = {
    "options": re.compile(r"(?:options?|choices?|answer)?[a-j]|(?:option|choice)s?\d\d?"),
    "distractors": re.compile(r"(?:incorrectanswer|wronganswer|distractor)\d?"),
}
_SHOWN_ROLES = ("question", "context", "choices", "titles", "system")
_NEVER_SHOWN = ("solution", "cotcontent", "explanation", "rationale")
_FLAGGED_ROLES = ("question", "answer", "id", "kind", "choices", "context", "system")
_NO_COLUMN = "none"
# What a column called "correct" holds if it is somebody's grades, and not the answers.
_GRADES = ("true", "false", "yes", "no", "1", "0")
_LEAST_PASSAGE_WORDS = 5

Roles = dict[str, list[str]]


def folded(name: str) -> str:
    """`name` without case, spaces, punctuation, or the " #2" given to a repeated heading."""
    return re.sub(r" #\d+$|[\W_]", "", name.casefold())


_TIERS = {
    role: [{folded(name) for name in tier.split()} for tier in tiers]
    for role, tiers in _NAMES.items()
}
_KNOWN = {role: set().union(*tiers) for role, tiers in _TIERS.items()}


def check_roles(named: Mapping[str, str]) -> None:
    for role, column in named.items():
        if role not in _NAMES or not isinstance(column, str):
            raise SettingsError(
                f"columns can't map {role!r} to {column!r}. "
                f"Give a column's name, as text, for any of: {', '.join(_NAMES)}."
            )


def header_score(names: Sequence[str], named: Mapping[str, str]) -> int:
    """How many roles `names` would fill as a header, or 0 if none of them is the question."""
    present = set(map(folded, names))
    wanted = _KNOWN | {role: {folded(column)} for role, column in named.items()}
    if not present & wanted["question"]:
        return 0
    return sum(not present.isdisjoint(known) for known in wanted.values())


def column_names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.cells))


def assign_roles(rows: Sequence[Row], named: Mapping[str, str], path: Path) -> Roles:
    """Each role's columns. Apart from options, several are spellings of the same column."""
    names = column_names(rows)
    roles = {role: _named_column(role, column, names, path) for role, column in named.items()}
    free = [name for name in names if [name] not in roles.values()]
    if "choices" not in roles:
        roles |= _option_columns(free)
    free = [name for name in free if name not in roles.get("options", ())]
    for role in _NAMES:
        if role not in roles:
            roles[role] = _recognised(role, free, rows, path)
    if not roles["question"]:
        raise InputError(
            f"{path} has no column that is named like a question and holds text. "
            f"Give --question-column one of: {quoted(names)}."
        )
    _keep_answers_hidden(roles, path)
    # These describe a column that may be switched off.
    for detail, role in (("labels", "choices"), ("titles", "context")):
        if not roles[role]:
            roles[detail] = []
    return {role: roles[role] for role in (*_NAMES, *_OPTION_NAMES) if roles.get(role)}


def other_columns(names: Sequence[str], roles: Roles) -> list[str]:
    """Those that a question has no field for."""
    used = {name for role, columns in roles.items() if role != "solution" for name in columns}
    return [name for name in names if name not in used]


def _named_column(role: str, column: str, names: list[str], path: Path) -> list[str]:
    if column in names:
        return [column]
    alike = [name for name in names if folded(name) == folded(column)]
    if len(alike) == 1 or column == _NO_COLUMN:
        return alike
    raise InputError(
        f"{path} has no column {column!r}. Give {_flag(role)} one of: {quoted(names)}."
    )


def _option_columns(names: list[str]) -> Roles:
    found = {
        role: [name for name in names if pattern.fullmatch(folded(name))]
        for role, pattern in _OPTION_NAMES.items()
    }
    # A lone "A" is the answer to a "Q". Letters, not the columns' order, say which option is which.
    lettered = sorted(found["options"], key=lambda name: (len(folded(name)), folded(name)))
    return found | {"options": lettered if len(lettered) > 1 else []}


def _recognised(role: str, names: list[str], rows: Sequence[Row], path: Path) -> list[str]:
    for tier in _TIERS[role]:
        columns = [name for name in names if folded(name) in tier]
        columns = [name for name in columns if _can_serve(role, name, rows)]
        if len(columns) > 1 and any(_disagree(row, columns) for row in rows):
            raise InputError(
                f"More than one column of {path} could hold the {role}: {quoted(columns)}. "
                f"Choose with {_flag(role)}."
            )
        if columns:
            return columns
    return []


def _can_serve(role: str, name: str, rows: Sequence[Row]) -> bool:
    values = (row.cells[name] for row in rows if not is_blank(row.cells.get(name)))
    if folded(name) == "correct":
        return any(str(value).lower() not in _GRADES for value in values)
    if role == "context" and folded(name) not in _TIERS[role][0]:  # It may be a mere reference.
        return any(len(str(value).split()) >= _LEAST_PASSAGE_WORDS for value in values)
    # A "problem" column of numbers is an index.
    return any(role != "question" or not re.fullmatch(r"[\d. ]+", str(value)) for value in values)


def _disagree(row: Row, columns: list[str]) -> bool:
    values = (row.cells.get(name) for name in columns)
    return len({str(value).strip() for value in values if not is_blank(value)}) > 1


def _keep_answers_hidden(roles: Roles, path: Path) -> None:
    for role in _SHOWN_ROLES:
        for name in roles[role]:
            if name in roles["answer"] or folded(name) in {*_NEVER_SHOWN, *_TIERS["answer"][0]}:
                raise InputError(
                    f"Column {name!r} of {path} holds answers, which the model must not see. "
                    f"Give {_flag(role)} another column."
                )


def _flag(role: str) -> str:
    return f"--{role}-column" if role in _FLAGGED_ROLES else f"the setting columns.{role}"


def quoted(names: list[str]) -> str:
    return ", ".join(f"{name!r:.50}" for name in names[:40])
