"""Token ids of an imported reply: its own, once checked, or else made from its text."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from forelens.errors import InputError
from forelens.inputs.notes import Notes
from forelens.models.chat import Chat
from forelens.records import Question, Trace
from forelens.traces.imported.formats import Reply, Request

# Servers trim spaces, and a character that was cut in two decodes in several ways.
_UNRELIABLE = re.compile(r"[\s\ufffd]+")


def check_ids(reply: Reply, chat: Chat, notes: Notes) -> None:
    """Refuse ids that are not this tokenizer's spelling of the text that came with them."""
    request, tokens = reply.request, len(chat.vocabulary)
    if not (ids := request.ids + reply.ids):
        return
    if not 0 <= min(ids) <= max(ids) < tokens:
        raise _foreign(reply, f"the ids span {min(ids)} to {max(ids)}, not 0 to {tokens - 1}")
    texts = [request.text, *(text for _, text in request.turns[-1:])] if request.ids else []
    texts += [reply.thought, _without_echo(reply)] if reply.ids else []
    unmatched = list(filter(None, map(_comparable, texts)))
    if not unmatched:
        notes.count("Traces whose ids came with no text to check them against", reply.place)
    for skipping in (False, True):
        if unmatched:
            spelled = _comparable(
                chat.tokenizer.decode(
                    ids, skip_special_tokens=skipping, clean_up_tokenization_spaces=False
                )
            )
            unmatched = [text for text in unmatched if text not in spelled]
    if unmatched:
        raise _foreign(reply, "the ids don't spell the text that came with them")


def prompt_ids(request: Request, chat: Chat, place: str) -> Sequence[int]:
    if request.ids:
        return request.ids
    if request.text:
        # A server adds what the tokenizer puts first, unless a template has written it.
        has_start = request.text.startswith(chat.tokenizer.bos_token or ())
        return chat.tokenizer.encode(request.text, add_special_tokens=not has_start, verbose=False)
    *history, (_, text) = request.turns
    return chat.turn_ids(Question(f"at {place}", text, history=tuple(history)), request.thinking)


def trace_of(
    reply: Reply, prompt: Sequence[int], question: Question, chat: Chat, notes: Notes
) -> Trace:
    output = reply.ids or chat.encode(_as_written(reply, prompt, chat, notes))
    cut = reply.finish_reason == "length"
    trace = chat.trace(question, 0, prompt, output, "length" if cut else "stop")
    if not reply.finish_reason and trace.answer_start is None:
        trace = replace(trace, ending="length")
    if not chat.vocabulary.text(trace.ids[trace.thought_start : trace.thought_end]).strip():
        notes.count("Replies with no thought, or whose markers were dropped", reply.place)
    return replace(trace, retokenised=not (reply.request.ids and reply.ids))


def _as_written(reply: Reply, prompt: Sequence[int], chat: Chat, notes: Notes) -> str:
    """The reply's text, with its thought back between the markers that the prompt lacks."""
    convention, text = chat.convention, _without_echo(reply)
    if chat.reasoning == "prompted":
        if reply.thought or convention.closing in text:
            notes.count("Thoughts read with their answers, as no --markers are set", reply.place)
        return "\n\n".join(filter(None, (reply.thought, text)))
    opened = chat.opens_thought(prompt)
    if reply.thought:
        cut = not text and reply.finish_reason != "stop"
        text = convention.written(reply.thought.strip("\n"), None if cut else text.lstrip("\n"))
    elif reply.is_message and convention.opening not in text:
        thought, closed, answer = text.partition("</think>")
        answer_alone = reply.finish_reason != "length" and convention.closing not in text
        if closed:
            thought = thought.lstrip().removeprefix("<think>")
            text = convention.written(thought.strip("\n"), answer.lstrip("\n"))
        elif answer_alone and (opened or convention.before_answer not in text):
            text = convention.written("", text)
    if opened and text.lstrip().startswith(convention.opening):
        text = text.lstrip().removeprefix(convention.opening)
        return text.removeprefix("\n") if chat.vocabulary.text(prompt[-1:]).endswith("\n") else text
    return text


def _without_echo(reply: Reply) -> str:
    return reply.text.removeprefix(reply.request.text)


def _comparable(text: str) -> str:
    return unicodedata.normalize("NFKD", _UNRELIABLE.sub("", text))


def _foreign(reply: Reply, reason: str) -> InputError:
    return InputError(
        f"{reply.place} was not written with this model's tokenizer: {reason}. Pass the --model "
        "that wrote it, or remove the ids to have the text re-tokenised."
    )
