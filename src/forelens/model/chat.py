"""The tokenizer and chat template: from a question to prompt ids, and from a reply to a trace.

`CONVENTIONS` has a row for each family of models: how it marks its thought, and how it is sampled.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import accumulate
from typing import Any

from jinja2 import TemplateError

from forelens.errors import InputError
from forelens.records import Ending, Question, Trace, Vocabulary
from forelens.seeds import digest
from forelens.settings import Sampling

_QWEN_STOPS = ("<|im_end|>", "<|endoftext|>")

STEP_BY_STEP = "Think step by step, then give the answer."
ANSWER_ALONE = "Give the answer alone, with no explanation."
TOKEN_BUDGETS = {"native": 4096, "prompted": 256}
# Some templates write today's date into the prompt, which would change a resumed run.
PROMPT_DATE = datetime(2026, 1, 1)

_PROBE = Question("probe", "Why?")
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(?P<format>.*?)\1\s*\)""")
_TAGS_AROUND_PROBE = re.compile(r"(<[^<>]+>[^<>]*)Why\?([^<>]*<[^<>]+>)")

# Byte-level BPE spells each byte as a character: printable ones as themselves, the rest from 256.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


@dataclass(frozen=True)
class Convention:
    """How a family of models marks its thought, and how it should be sampled."""

    family: str
    template_signs: tuple[str, ...]
    """Texts that the family's chat template holds."""
    sampling: Sampling
    opening: str = "<think>"
    closing: str = "</think>"
    before_answer: str = ""
    """What stands between the closing marker and the answer."""
    after_opening: str = "\n"
    after_thought: str = "\n{closing}\n\n"
    """With `after_opening`, how the model lays out a thought."""
    always_thinks: bool = False
    """It thinks even if its template neither opens a thought nor has a switch."""
    stops: tuple[str, ...] = ()

    def with_markers(self, opening: str, closing: str) -> "Convention":
        return Convention(
            self.family, (), self.sampling, opening, closing, always_thinks=True, stops=self.stops
        )

    def written(self, thought: str, answer: str | None) -> str:
        """A reply as the model would write it. With no answer, the thought stays open."""
        ending = "" if answer is None else self.after_thought.format(closing=self.closing) + answer
        return f"{self.opening}{self.after_opening}{thought}{ending}"


# The first row whose signs all appear in the template applies.
CONVENTIONS = (
    Convention(
        "gpt-oss",
        ("<|channel|>", "analysis"),
        Sampling(1.0),
        opening="<|channel|>analysis<|message|>",
        closing="<|end|>",
        before_answer="<|channel|>final<|message|>",
        after_opening="",
        after_thought="{closing}<|start|>assistant<|channel|>final<|message|>",
        always_thinks=True,
        stops=("<|return|>", "<|call|>"),
    ),
    Convention(
        "Gemma 4",
        ("<|channel>", "<|think|>"),
        Sampling(1.0, 0.95, 64),
        opening="<|channel>thought",
        closing="<channel|>",
        after_thought="\n{closing}",
        stops=("<turn|>",),
    ),
    Convention("Gemma", ("<start_of_turn>",), Sampling(1.0, 0.95, 64), stops=("<end_of_turn>",)),
    Convention("R1", ("<｜Assistant｜>", "</think>"), Sampling(0.6, 0.95), always_thinks=True),
    Convention("SmolLM3", ("SmolLM", "/no_think"), Sampling(0.6, 0.95), stops=("<|im_end|>",)),
    Convention(
        "Qwen3.5", ("<|vision_start|>", "<think>"), Sampling(1.0, 0.95, 20), stops=_QWEN_STOPS
    ),
    Convention(
        "Qwen3 and QwQ", ("<|im_start|>", "<think>"), Sampling(0.6, 0.95, 20), stops=_QWEN_STOPS
    ),
    Convention("other", (), Sampling(0.6, 0.95, 20)),
)


def convention_for(template: str) -> Convention:
    return next(row for row in CONVENTIONS if all(sign in template for sign in row.template_signs))


class Chat:
    """A model's tokenizer with its thinking convention. It needs no weights."""

    def __init__(
        self,
        tokenizer: Any,
        context: int | None,
        eos_ids: Iterable[int] = (),
        markers: Sequence[str] | None = None,
        head_rows: int = 0,
    ) -> None:
        """`head_rows` may be more than the tokens, where the model's head is padded."""
        self.tokenizer, self.context, self.head_rows = tokenizer, context, head_rows
        self.markers = tuple(markers) if markers else None
        template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        self._template = _TODAY.sub(lambda at: repr(PROMPT_DATE.strftime(at["format"])), template)
        self.convention = convention_for(template)
        if markers:
            self.convention = self.convention.with_markers(*markers)
        on, off = (self._render(_PROBE, thinking) for thinking in (True, False))
        self._has_switch = on != off and self.convention.closing in template
        opens = on.rstrip().endswith(self.convention.opening)
        native = self._has_switch or opens or self.convention.always_thinks
        self.reasoning = "native" if native else "prompted"
        self.token_budget = TOKEN_BUDGETS[self.reasoning]
        named = (tokenizer.get_added_vocab().get(stop) for stop in self.convention.stops)
        self.stop_ids = frozenset({*eos_ids, tokenizer.eos_token_id, *named} - {None})

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return vocabulary_of(self.tokenizer)

    @cached_property
    def fingerprint(self) -> str:
        pieces = b"\0".join(self.vocabulary.pieces).hex()
        return digest(pieces, self.prompt_ids(_PROBE), sorted(self.stop_ids))

    def encode(self, text: str) -> list[int]:
        """Ids of exactly this text, with nothing added."""
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def encode_document(self, text: str) -> list[int]:
        """Ids of raw text, after the tokenizer's BOS if it has one."""
        start = self.tokenizer.bos_token_id
        return ([] if start is None else [start]) + self.encode(text)

    def encode_continuation(self, text: str) -> list[int]:
        """Ids of text that follows other text. Some tokenizers put a space before a first word."""
        ids = self.encode(text)
        if self.vocabulary.text(ids) == text:
            return ids
        return self.encode(f"§{text}")[len(self.encode("§")) :]

    def encode_raw(self, text: str) -> list[int]:
        """Ids of a text as it stands, after a BOS only if the tokenizer itself would add one."""
        ids = self.encode(text)
        return self._own_start + ids if ids and ids[:1] != self._own_start else ids

    def prompt_ids(self, question: Question, thinking: bool = True) -> list[int]:
        if self.reasoning == "prompted":
            instruction = STEP_BY_STEP if thinking else ANSWER_ALONE
            question = replace(question, text=f"{question.text}\n\n{instruction}")
        ids = self.turn_ids(question, thinking)
        if self.context is not None and len(ids) >= self.context:
            raise InputError(
                f"Question {question.id} takes {len(ids):,} tokens, and the model's context holds "
                f"{self.context:,}, its reply included. Shorten or remove the question."
            )
        return ids

    def turn_ids(
        self,
        question: Question,
        thinking: bool = True,
        options: Mapping[str, Any] | None = None,
        begun: str = "",
    ) -> list[int]:
        """Ids of the question's turns as they stand, with no instruction added.

        `options` go to the template. `begun` is the start of the reply, which is to be continued.
        """
        prompt = self._render(question, thinking, options or {}, begun)
        if self.reasoning == "native" and not (thinking or self._has_switch or begun):
            prompt += self._empty_thought(prompt)
        return self.encode(prompt) if self._template else self.encode_document(prompt)

    def user_turn(self, prompt_ids: Sequence[int]) -> str:
        """What the user last said in a rendered prompt; all of it, if it has another layout."""
        prompt = self.vocabulary.text(prompt_ids)
        header, footer = self._user_tags
        _, found, turn = prompt.rpartition(footer)[0].rpartition(header)
        return (turn if found else prompt).strip()

    def trace(
        self,
        question: Question,
        sample: int,
        prompt_ids: Sequence[int],
        output_ids: Sequence[int],
        ending: Ending,
        thinking: bool = True,
    ) -> Trace:
        """Find the thought and the answer in what the model wrote."""
        stopped = bool(output_ids) and output_ids[-1] in self.stop_ids
        written = output_ids[:-1] if stopped else output_ids
        start, end, answer = 0, 0, None
        if not thinking:
            answer = 0
        elif self.reasoning == "prompted":
            end, answer = len(written), 0 if ending == "stop" else None
        else:
            start, end, answer = self._marked_thought(prompt_ids, written)
        offset = len(prompt_ids)
        return Trace(
            question.id,
            sample,
            question.kind,
            tuple(prompt_ids),
            tuple(output_ids),
            thought_start=offset + start,
            thought_end=offset + end,
            answer_start=None if answer is None else offset + answer,
            ending=ending,
        )

    def opens_thought(self, prompt_ids: Sequence[int]) -> bool:
        """Whether the prompt ends inside a thought, which it may have begun to write."""
        opening, closing = self.convention.opening, self.convention.closing
        _, found, rest = self.vocabulary.text(prompt_ids).rpartition(opening)
        # A control token after the marker means that it stood in an earlier turn.
        controls = {token for token in prompt_ids if token in self.vocabulary.special}
        ends = (closing, "\nAnswer:" * (not self._template), *map(self.vocabulary.label, controls))
        return bool(found) and not any(end in rest for end in filter(None, ends))

    @cached_property
    def _own_start(self) -> list[int]:
        return [t for t in self.tokenizer.encode("a")[:1] if t == self.tokenizer.bos_token_id]

    @cached_property
    def _user_tags(self) -> tuple[str, str]:
        tags = _TAGS_AROUND_PROBE.search(self._render(_PROBE, True))
        return (tags[1], tags[2]) if tags else ("Question: ", "\nAnswer:")

    def _marked_thought(
        self, prompt_ids: Sequence[int], written: Sequence[int]
    ) -> tuple[int, int, int | None]:
        # Markers are sought in bytes, as they may span several tokens.
        pieces = [self.vocabulary.pieces[token] for token in written]
        text, edges = b"".join(pieces), [0, *accumulate(map(len, pieces))]
        convention = self.convention
        opening, closing = convention.opening.encode(), convention.closing.encode()

        def token_after(marker: bytes, at: int) -> int:
            return bisect_left(edges, at + len(marker))

        closed = text.find(closing)
        prefilled = self.opens_thought(prompt_ids)
        opened = -1 if prefilled else text.find(opening, 0, closed if closed >= 0 else None)
        start = token_after(opening, opened) if opened >= 0 else 0
        if closed >= 0:
            end = max(start, bisect_right(edges, closed) - 1)
        elif prefilled or opened >= 0:
            return start, len(written), None
        else:
            end = 0
        marker = convention.before_answer.encode() or (closing if closed >= 0 else b"")
        # A model may close its thought, think on, and close it again.
        answered = text.rfind(marker, max(closed, 0)) if marker else 0
        return start, end, token_after(marker, answered) if answered >= 0 else None

    def _empty_thought(self, prompt: str) -> str:
        """What makes a model answer at once where its template has no switch."""
        convention = self.convention
        opened = prompt.rstrip().endswith(convention.opening)
        opening = "" if opened else f"{convention.opening}\n"
        return convention.before_answer or f"{opening}\n{convention.closing}\n\n"

    def _render(
        self, question: Question, thinking: bool, options: Mapping[str, Any] = {}, begun: str = ""
    ) -> str:
        turns = question.turns
        if not self._template:
            *earlier, last = (content for _, content in turns)
            return "\n\n".join([*earlier, f"Question: {last}\nAnswer:{begun}"])
        turns += [("assistant", begun)] if begun else []
        # DeepSeek's name for the switch is `thinking`.
        switches = {"enable_thinking": thinking, "thinking": thinking}
        fixed = {"chat_template": self._template, "tokenize": False}
        fixed |= {"add_generation_prompt": not begun, "continue_final_message": bool(begun)}
        try:
            return self.tokenizer.apply_chat_template(
                [{"role": role, "content": content} for role, content in turns],
                **switches | dict(options) | fixed,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(
                f"The model's chat template refuses question {question.id}: {error}. "
                "Change its turns to suit the model."
            ) from error


def vocabulary_of(tokenizer: Any) -> Vocabulary:
    # Decoding after another token keeps the leading space that some decoders strip.
    anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
    pairs = [anchor, *([*anchor, token] for token in range(len(tokenizer)))]
    decode = (
        tokenizer.backend_tokenizer.decode_batch if tokenizer.is_fast else tokenizer.batch_decode
    )
    before, *texts = decode(pairs, skip_special_tokens=False)
    pieces = tuple(
        _fragment(tokenizer.convert_ids_to_tokens(token))
        if "\ufffd" in text
        else text.removeprefix(before).encode()
        for token, text in enumerate(texts)
    )
    markers = {
        token
        for token, added in tokenizer.added_tokens_decoder.items()
        if added.special or re.fullmatch(r"<.+>", added.content)
    }
    return Vocabulary(pieces, frozenset(markers))


def _fragment(spelling: str) -> bytes:
    """The bytes of a token that is not whole characters."""
    if match := _BYTE_TOKEN.fullmatch(spelling):
        return bytes.fromhex(match[1])
    if all(character in _BYTE_OF for character in spelling):
        return bytes(_BYTE_OF[character] for character in spelling)
    return spelling.encode()
