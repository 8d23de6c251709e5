"""Find the answer that a reply ends up giving, among all that it mentions."""

import re
from dataclasses import dataclass
from typing import Literal

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
# Models also write "####" before headings, so it must precede a bare number or end the reply.
_MARKER = re.compile(
    r"\banswer(?: to [^.?!\n]{1,200}?)? (?:is|would be|should be|must be)\b:?"
    r"(?! (?:correct|incorrect|wrong|not)\b)"
    r"|\banswer\s*[:=]|^#* *(?:final )?answer *$"
    r"|####(?= *[-$]*\d[\d,.]* *$|[^\n#]{1,200}\Z)",
    re.IGNORECASE | re.MULTILINE,
)
_SENTENCE_BREAK = re.compile(
    r"\n|(?<=[。！？])|(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:Mr|Dr|St|Mt)\.)\s+"
)
_COURTESY = re.compile(r"\b(?:hope (?:this|that)|let me know|feel free)\b", re.IGNORECASE)
_REASON = re.compile(r",? (?:because|since) |, (?:as|which) ")
_LAYOUT = re.compile(r"\*\*|`|\\[\[\]()]|\$\$")


@dataclass(frozen=True)
class Statement:
    text: str
    form: Literal["boxed", "announced", "sentence"]
    """In a box, after words such as "the answer is", or neither."""


def announced_answer(reply: str) -> Statement | None:
    """The last answer that `reply` boxes or announces."""
    reply = _LAYOUT.sub("", reply).strip()
    box_start, box = last_box(reply) or (-1, "")
    for marker in reversed(list(_MARKER.finditer(reply, box_start + 1))):
        sentence = _first_sentence(reply[marker.end() :])
        if sentence and not sentence.endswith(":"):
            return Statement(sentence, "announced")
    return Statement(box, "boxed") if box else None


def assertions(reply: str) -> list[str]:
    """The sentences of `reply`, without questions and closing courtesies."""
    sentences = (part.strip() for part in _SENTENCE_BREAK.split(_LAYOUT.sub("", reply)))
    return [
        sentence
        for sentence in sentences
        if re.search(r"\w", sentence)
        and not sentence.endswith(("?", "？"))
        and not _COURTESY.search(sentence)
    ]


def last_box(text: str) -> tuple[int, str] | None:
    r"""Where the last `\boxed{}` starts, and what it holds. None if it is absent or unclosed."""
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    box, depth = boxes[-1], 1
    for brace in _BRACE.finditer(text, box.end()):
        depth += {"{": 1, "}": -1}.get(brace.group(), 0)
        if depth == 0:
            return box.start(), text[box.end() : brace.start()].strip()
    return None


def _first_sentence(text: str) -> str:
    """The first sentence of `text`, without any reason that it goes on to give."""
    sentence = _SENTENCE_BREAK.split(text.lstrip(), maxsplit=1)[0]
    return _REASON.split(sentence, maxsplit=1)[0].strip()
