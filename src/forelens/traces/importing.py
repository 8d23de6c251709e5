"""Import traces that were generated elsewhere: find each one's question and its token ids."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from forelens.errors import InputError
from forelens.hub import local_path
from forelens.model.chat import Chat
from forelens.questions.question_set import QuestionSet
from forelens.records import Question, Trace
from forelens.store.folder import RunFolder
from forelens.textfiles import Notes
from forelens.traces.server_formats import Reply, Request, TraceFiles

# Any other reason, such as "length" or "repetition", means that the server cut the reply off.
_STOPS = ("stop", "eos", "eos_token", "stop_sequence", "end_turn", "tool_calls", "function_call")

_WORD = re.compile(r"\S+")

# Servers trim spaces, and a character that was cut in two decodes in several ways.
_UNRELIABLE = re.compile(r"[\s\ufffd]+")


@dataclass(frozen=True)
class Imported:
    """Imported traces, with their questions."""

    questions: list[Question]
    traces: list[Trace]
    notes: list[str]
    """Every assumption, and a count of everything left out."""


def import_traces(sources: Sequence[str], chat: Chat, file: QuestionSet | None = None) -> Imported:
    """Read files, hf:// paths and run folders. A question `file` supplies kinds and answers."""
    notes = Notes()
    files, gathered = TraceFiles(notes), _Gathering(chat, file or QuestionSet([], {}, []), notes)
    for path in dict.fromkeys(local_path(source, InputError).absolute() for source in sources):
        if path.is_dir():
            gathered.add_run(path)
        else:
            files.read(path)
    for reply in files.joined_replies():
        gathered.add_reply(reply)
    if not gathered.traces:
        raise InputError(
            " ".join([f"Found no usable trace in {', '.join(sources)}.", *notes.sentences()])
            + " A batch needs its output file, and its prompts from `return_token_ids`, from its "
            "input file as another --traces, or from a question file whose ids are the custom_ids."
        )
    return Imported(gathered.ordered_questions(), gathered.traces, notes.sentences())


class _Gathering:
    """Traces as they are read, each numbered as a sample of its question."""

    def __init__(self, chat: Chat, file: QuestionSet, notes: Notes) -> None:
        self.traces: list[Trace] = []
        # Row numbers never outweigh a trace's own prompt.
        self._has_ids = "id" in file.mapping
        self._chat, self._notes, self._given = chat, notes, QuestionIndex(file.questions)
        self._of_runs: dict[str, Question] = {}
        self._used: dict[str, Question] = {}
        self._by_prompt: dict[tuple, Question] = {}
        self._samples: Counter[str] = Counter()
        self._repeats: Counter[str] = Counter()

    def ordered_questions(self) -> list[Question]:
        """The order decides the halves, so a run's comes first, then the question file's."""
        for name in self._given.by_id:
            if name not in self._used:
                self._notes.count("Questions with no trace left out", name)
        given = {name: each for name, each in self._given.by_id.items() if name in self._used}
        return list((self._of_runs | given | self._used).values())

    def add_run(self, path: Path) -> None:
        folder = RunFolder(path)
        manifest = folder.read_manifest()
        if folder.read_vocabulary().pieces != self._chat.vocabulary.pieces:
            raise InputError(
                f"The run {path} was made with another tokenizer. Pass the model that wrote it: "
                f"--model {manifest.model.name}."
            )
        self._notes.add(
            f"Traces were written by the model {manifest.model.name} in the run {path.name}, whose "
            f"halves and positions are those of --seed {manifest.study.seed}."
        )
        asked = {}
        for stored in folder.read_questions():
            question = self._given.asked_in(stored.text, stored.id) or self._named(stored)
            asked[stored.id] = self._of_runs[question.id] = self._used[question.id] = question
        for trace in folder.read_traces():
            self._add(trace, asked[trace.question_id], f"Question {trace.question_id} of {path}")

    def add_reply(self, reply: Reply) -> None:
        request, named = reply.request, self._given.by_id.get(reply.key)
        if (
            len(self._chat.vocabulary)
            <= max(request.ids + reply.ids, default=0)
            < self._chat.head_rows
        ):
            self._notes.count(
                "Traces left out for an id that is a padding row of the head", reply.place
            )
            return
        check_ids(reply, self._chat, self._notes)
        if not request.known:
            if named is None and reply.key == "0" and "1" in self._given.by_id:
                raise InputError(
                    f"{reply.place} counts questions from 0, and the question file from 1. Give "
                    "the file an id column, or add the batch's input file as another --traces."
                )
            if named is None:
                self._notes.count("Replies left out as their prompt is unknown", reply.place)
                return
            self._notes.count("Prompts rebuilt from the question file", reply.place)
            request = Request(turns=(*named.history, ("user", named.text)))
        prompt = tuple(prompt_ids(request, self._chat, reply.place))
        question = self._question(reply, request, prompt)
        self._add(trace_of(reply, prompt, question, self._chat, self._notes), question, reply.place)

    def _question(self, reply: Reply, request: Request, prompt: tuple[int, ...]) -> Question:
        *history, (_, text) = request.turns or [("user", self._chat.user_turn(prompt))]
        if question := self._given.asked_in(text, reply.key):
            return question
        if self._has_ids and (question := self._given.by_id.get(reply.key)):
            self._notes.count("Traces matched by id to a question of other wording", reply.place)
            return question
        if self._given.by_id:
            self._notes.count("Traces of no question in the question file, ungraded", reply.place)
        identity = request.turns or prompt
        if identity not in self._by_prompt:
            name = reply.key or str(len(self._used) + 1)
            self._by_prompt[identity] = self._named(Question(name, text, history=tuple(history)))
        return self._by_prompt[identity]

    def _named(self, question: Question) -> Question:
        """`question`, with a suffix if its id is another's."""
        name, taken = question.id, (self._used, self._given.by_id)
        while any(ids.get(question.id, question) != question for ids in taken):
            self._repeats[name] += 1
            question = replace(question, id=f"{name}#{self._repeats[name] + 1}")
        if question.id != name:
            self._notes.count("Repeated ids given a suffix such as #2", name)
        return question

    def _add(self, trace: Trace, question: Question, place: str) -> None:
        context = self._chat.context
        if context is not None and len(trace.ids) > context:
            raise InputError(
                f"{place} takes {len(trace.ids):,} tokens, and the model's context holds "
                f"{context:,}. Remove it, or use the model and context length that wrote it."
            )
        self._used[question.id] = question
        sample = max(trace.sample, self._samples[question.id])
        self._samples[question.id] = sample + 1
        self.traces.append(
            replace(trace, question_id=question.id, sample=sample, kind=question.kind)
        )


class QuestionIndex:
    """Finds the row of a question file that an imported prompt asks."""

    def __init__(self, questions: Sequence[Question]) -> None:
        self.by_id = {question.id: question for question in questions}
        self._by_text = {_spaced(question.text): question for question in reversed(questions)}
        self._texts = sorted(self._by_text)
        self._longest = max(map(len, self._texts), default=0)

    def asked_in(self, turn: str, key: str) -> Question | None:
        """The question that a user's turn holds, perhaps among instructions.

        The text decides before the `key`, as a file may count from 0 where the other counts from 1.
        """
        turn, named = _spaced(turn), self.by_id.get(key)
        held = {turn} if turn in self._by_text else set(self._held_by(turn))
        if named is not None and _spaced(named.text) in held:
            return named
        return self._by_text[held.pop()] if len(held) == 1 else None

    def _held_by(self, turn: str) -> Iterator[str]:
        for word in _WORD.finditer(turn if self._texts else ""):
            rest = turn[word.start() : word.start() + self._longest + 1]
            # A text sorts just before whatever starts with it.
            text = self._texts[bisect_right(self._texts, rest) - 1]
            if rest.startswith(text) and not rest[len(text) : len(text) + 1].isalnum():
                yield text


def _spaced(text: str) -> str:
    return " ".join(text.split())


def check_ids(reply: Reply, chat: Chat, notes: Notes) -> None:
    """Refuse ids that are not this tokenizer's spelling of the text that came with them."""
    request, tokens = reply.request, len(chat.vocabulary)
    if not (ids := request.ids + reply.ids):
        return
    if not 0 <= min(ids) <= max(ids) < tokens:
        raise _other_tokenizer(
            reply, f"the ids span {min(ids)} to {max(ids)}, not 0 to {tokens - 1}"
        )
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
        raise _other_tokenizer(reply, "the ids don't spell the text that came with them")


def prompt_ids(request: Request, chat: Chat, place: str) -> Sequence[int]:
    if request.ids:
        return request.ids
    if request.text:
        # A server adds what the tokenizer puts first, unless a template has written it.
        has_start = request.text.startswith(chat.tokenizer.bos_token or ())
        return chat.tokenizer.encode(request.text, add_special_tokens=not has_start, verbose=False)
    *history, (_, text) = request.turns
    question = Question(f"at {place}", text, history=tuple(history))
    return chat.turn_ids(question, request.thinking, request.template_options, request.begun)


def trace_of(
    reply: Reply, prompt: Sequence[int], question: Question, chat: Chat, notes: Notes
) -> Trace:
    output = _up_to_text(reply, chat, notes) or chat.encode(_as_written(reply, prompt, chat, notes))
    cut = reply.finish_reason not in ("", *_STOPS)
    trace = chat.trace(question, 0, prompt, output, "length" if cut else "stop")
    if not reply.finish_reason and trace.answer_start is None:
        trace = replace(trace, ending="length")
    if not chat.vocabulary.text(trace.ids[trace.thought_start : trace.thought_end]).strip():
        notes.count("Replies with no thought, or whose markers were dropped", reply.place)
    return replace(trace, retokenised=not (reply.request.ids and reply.ids))


def _up_to_text(reply: Reply, chat: Chat, notes: Notes) -> Sequence[int]:
    """The reply's ids, without any that run past a stop string at which its text ends."""
    text, thought, ids = _comparable(_without_echo(reply)), _comparable(reply.thought), reply.ids

    def spelled(count: int, keep_special: bool) -> str:
        kept = (t for t in ids[:count] if keep_special or t not in chat.vocabulary.special)
        return _comparable(
            b"".join(chat.vocabulary.pieces[t] for t in kept).decode(errors="replace")
        )

    for keep_special in (False, True):
        whole = spelled(len(ids), keep_special)
        # The thought may be a field of its own, and hold the same words.
        start = whole.find(text, max(whole.find(thought), 0) + len(thought))
        if text and start >= 0:
            if start + len(text) == len(whole):
                break
            so_far = partial(spelled, keep_special=keep_special)
            end = bisect_left(range(len(ids) + 1), whole[: start + len(text)], key=so_far)
            if _comparable(chat.vocabulary.text(ids[end:], keep_special=False)):
                notes.count("Traces whose ids were cut where their text ends", reply.place)
                return ids[:end]
            break
    return ids


def _as_written(reply: Reply, prompt: Sequence[int], chat: Chat, notes: Notes) -> str:
    """The reply's text, with its thought back between the markers that the prompt lacks."""
    convention, text = chat.convention, _without_echo(reply)
    if chat.reasoning == "prompted":
        if reply.thought or convention.closing in text:
            notes.count("Thoughts read with their answers, as no --markers are set", reply.place)
        return "\n\n".join(filter(None, (reply.thought, text)))
    opened = chat.opens_thought(prompt)
    if reply.thought and reply.request.begun and opened:
        ending = convention.after_thought.format(closing=convention.closing) + text.lstrip("\n")
        return reply.thought + (ending if text or reply.finish_reason in _STOPS else "")
    if reply.request.begun:
        return text
    if reply.thought:
        cut = not text and reply.finish_reason not in _STOPS
        text = convention.written(reply.thought.strip("\n"), None if cut else text.lstrip("\n"))
    elif reply.is_message and convention.opening not in text:
        thought, closed, answer = text.partition("</think>")
        answer_alone = reply.finish_reason in ("", *_STOPS) and convention.closing not in text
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


def _other_tokenizer(reply: Reply, reason: str) -> InputError:
    return InputError(
        f"{reply.place} was not written with this model's tokenizer: {reason}. Pass the --model "
        "that wrote it, or remove the ids to have the text re-tokenised."
    )
