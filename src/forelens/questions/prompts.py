"""Put together what the model is shown: earlier turns, context, question and options."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from forelens.questions.cells import CellError, as_list, as_text

Turn = tuple[str, str]

_PRINTED_TURNS = re.compile(r"""\[\s*\{\s*['"](?:role|content)['"]""")


def read_turns(question: Any) -> list[Turn]:
    """A question cell as (role, content) turns. Plain text is one turn of the user's."""
    if isinstance(question, list):
        return list(map(_turn, question))
    text = as_text(question)
    if _PRINTED_TURNS.match(text):
        raise CellError("chat messages are written as one text. Save them as JSON Lines.")
    return [("user", text)]


def context_text(context: Any, titles: Any) -> str:
    """Text, a list of passages, [title, sentences] pairs, or sentences beside their titles."""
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


def _turn(message: Any) -> Turn:
    if not (isinstance(message, dict) and {"role", "content"} <= message.keys()):
        raise CellError(
            "the question is a list, but not of messages with a role and content. "
            "Name another column with --question-column."
        )
    content = message["content"]
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") or part if isinstance(part, dict) else part for part in parts)
    return as_text(message["role"]).lower(), "\n".join(map(as_text, texts))


def _passage(passage: Any) -> str:
    match passage:
        case [title, list(sentences)]:
            return f"{as_text(title)}: {_passage(sentences)}"
        case list(sentences):
            return " ".join(map(as_text, sentences))
    return as_text(passage)
