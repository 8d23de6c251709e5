"""The plain values that pass from one stage to the next, and the names stored with them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

import pyarrow as pa

SELECT, REPORT = "select", "report"
"""The halves of a study: layers are chosen on the first, and results come from the second."""

ALL_KINDS = "all"
"""In a table by kind, the rows for every kind together."""

LOGIT, OUTPUT = "logit", "output"
"""The lens that every run has, and the baseline that is the model's own next-token ranking."""

JACOBIAN = "jacobian"
"""The kind of lens that the published study used, and whose directions the experiments edit."""

FUTURE, TEXT = "future", "text"
"""The lens that is trained to foresee, and the baseline that is trained with it on text alone."""
TEXT_LAYER = -1
"""The layer under which that baseline's readings are stored: it reads the input embeddings."""

RAW = "raw"
"""In place of a kind of reasoning: a text that is read as it stands."""

Ending = Literal["stop", "length"]
TraceKey = tuple[str, int]


def text_names(future_lenses: Iterable[str]) -> dict[str, str]:
    """The name of each one's baseline. The first is plain `text`, whatever is added later."""
    return {lens: f"{TEXT} ({lens})" if n else TEXT for n, lens in enumerate(future_lenses)}


@dataclass(frozen=True)
class Question:
    """One question. Only `history` and `text` ever reach the model."""

    id: str
    text: str
    """The user's turn, with any context and lettered options."""
    kind: str = "general"
    answer: str | None = None
    """For multiple choice, the letter."""
    aliases: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()
    """The options' texts, in the order in which `text` letters them."""
    history: tuple[tuple[str, str], ...] = ()
    """The (role, content) turns that come before `text`, such as a system message."""
    middle: str | None = None
    """The unspoken middle entity of a multi-hop question."""
    swap_to: str | None = None
    """A replacement for `middle`."""
    swap_answer: str | None = None
    """The answer that follows from `swap_to`."""
    extras: tuple[tuple[str, str], ...] = ()
    """The (name, value) of each of its file's other columns."""

    @property
    def turns(self) -> list[tuple[str, str]]:
        """The (role, content) of all that the model is given."""
        return [*self.history, ("user", self.text)]


@dataclass(frozen=True)
class Trace:
    """A prompt and what the model wrote. All bounds index `ids`."""

    question_id: str
    sample: int
    kind: str
    prompt_ids: tuple[int, ...]
    output_ids: tuple[int, ...]
    thought_start: int
    thought_end: int
    """The thought is `ids[thought_start:thought_end]`, without its markers."""
    answer_start: int | None
    """None if no answer was reached. In prompted reasoning, the thought holds the answer."""
    ending: Ending
    """Whether the model stopped, or ran into the token budget."""
    retokenised: bool = False
    """The ids were made from imported text, and may not be those that the model wrote."""

    @property
    def key(self) -> TraceKey:
        """Its question's id and its sample number."""
        return self.question_id, self.sample

    @property
    def ids(self) -> tuple[int, ...]:
        """The prompt, and then what the model wrote."""
        return self.prompt_ids + self.output_ids

    @property
    def cut_off(self) -> bool:
        """Whether the token budget ended the thought."""
        return self.ending == "length" and self.answer_start is None


class Written(NamedTuple):
    """What the model has written so far, of one text."""

    ids: tuple[int, ...]
    ended: bool


@dataclass(frozen=True)
class Verdict:
    """One answer of the study, as a word for programs and a sentence for people."""

    topic: str
    """Which question it answers, such as foresight, timing, special lens or remove."""
    answer: str
    sentence: str
    lens: str | None = None
    against: str | None = None
    metric: str | None = None
    value: float | None = None
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        return self.sentence


@dataclass(frozen=True, repr=False)
class Vocabulary:
    """Each token's bytes, stored so that a run can be scored and shown without its tokenizer."""

    pieces: tuple[bytes, ...]
    """By id, as written mid-text: a token that starts a word keeps its leading space."""
    special: frozenset[int]
    """Control tokens, such as a stop token or a thinking marker."""

    def __len__(self) -> int:
        return len(self.pieces)

    @cached_property
    def token_of(self) -> dict[bytes, int]:
        """By piece. A token goes before any byte token of the same piece, which has a lower id."""
        return {piece: token for token, piece in enumerate(self.pieces)}

    def label(self, token: int) -> str:
        """One token as text. Bytes that are only part of a character show as `\\xe4`."""
        return self.pieces[token].decode(errors="backslashreplace")

    def text(self, ids: Iterable[int], *, keep_special: bool = True) -> str:
        kept = (token for token in ids if keep_special or token not in self.special)
        return b"".join(self.pieces[token] for token in kept).decode(errors="backslashreplace")

    def to_table(self) -> pa.Table:
        special = [token in self.special for token in range(len(self))]
        return pa.table({"piece": pa.array(self.pieces, pa.binary()), "special": special})

    @classmethod
    def from_table(cls, table: pa.Table) -> Self:
        special = table["special"].to_numpy().nonzero()[0].tolist()
        return cls(tuple(table["piece"].to_pylist()), frozenset(special))
