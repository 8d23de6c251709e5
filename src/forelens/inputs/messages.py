"""Chat messages as (role, content) turns."""

import re
from typing import Any

from forelens.inputs.cells import CellError, as_text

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
