"""What the decoding loop needs of a KV cache. Rows are known by their slot numbers."""

from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple, Protocol

from torch import Tensor


class Hooks(Enum):
    """What is hooked into the blocks during a step. Live hooks can't be replayed."""

    NONE, FIXED, LIVE = range(3)


class Prefix(NamedTuple):
    """Unedited tokens that are computed once, for every row that starts with them."""

    ids: tuple[int, ...]
    slots: Sequence[int]


class Demand(NamedTuple):
    """The room that a job's rows ask for, in tokens."""

    rows: int
    prefix: int
    now: int
    """What each row is known to need, the prefix included."""
    most: int


class Feed(NamedTuple):
    """The tokens that one row takes in one step."""

    slot: int
    start: int
    tokens: Sequence[int]


class Cache(Protocol):
    def has_room(self, demands: Sequence[Demand]) -> bool:
        """Whether these jobs can join those that it holds."""

    def add(self, prefixes: Sequence[Prefix]) -> Iterator[None]:
        """Prefill new rows, yielding after each pass."""

    def remove(self, slots: Sequence[int]) -> None: ...

    def longest_feed(self, wanted: Sequence[int]) -> int:
        """The most tokens that a row may take in the next step, given what each would like."""

    def can_step(self, feeds: Sequence[Feed]) -> bool: ...

    def step(self, feeds: Sequence[Feed], hooks: Hooks) -> Tensor:
        """Feed every row that it holds. Gives the final norm's output [token, width].

        A feed may start before the end of the row's last one, whose rest is then forgotten.
        """
