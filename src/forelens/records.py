"""The values that pass from one stage to the next."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Ending = Literal["stop", "length"]
TraceKey = tuple[str, int]


@dataclass(frozen=True)
class Question:
    """One question. Only `text` ever reaches the model."""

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
        return self.question_id, self.sample

    @property
    def ids(self) -> tuple[int, ...]:
        return self.prompt_ids + self.output_ids

    @property
    def cut_off(self) -> bool:
        """The budget ended the thought."""
        return self.ending == "length" and self.answer_start is None


class Written(NamedTuple):
    """What the model has written so far, of one text."""

    ids: tuple[int, ...]
    ended: bool


@dataclass(frozen=True)
class Verdict:
    """One answer of the study, as a word for programs and a sentence for people."""

    topic: str
    """foresight, timing, special lens, kinds, agreement, remove, plant, swap or thinking."""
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
