"""Put together what the model is shown: context, question and options."""

from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from forelens.inputs.cells import CellError, as_list, as_text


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


def _passage(passage: Any) -> str:
    match passage:
        case [title, list(sentences)]:
            return f"{as_text(title)}: {_passage(sentences)}"
        case list(sentences):
            return " ".join(map(as_text, sentences))
    return as_text(passage)
