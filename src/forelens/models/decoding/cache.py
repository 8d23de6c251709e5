"""What the decoding loop needs of a key-value cache. Rows are known by their slot numbers."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple, Protocol

from torch import Tensor


class Hooks(Enum):
    """What is hooked into the blocks during a step. Live hooks can't be replayed."""

    NONE, FIXED, LIVE = range(3)


class Prefix(NamedTuple):
    """Tokens that are computed once, for every row that starts with them."""

    ids: Sequence[int]
    slots: Sequence[int]


class Demand(NamedTuple):
    """The tokens that a new row is known to need, and the most that it may come to."""

    now: int
    most: int


class Cache(Protocol):
    def has_room(self, rows: Sequence[Demand]) -> bool:
        """Whether these rows can join those that it holds."""

    def add(self, prefixes: Sequence[Prefix]) -> None: ...

    def remove(self, slots: Sequence[int]) -> None: ...

    def can_step(self, slots: Sequence[int], positions: Sequence[int]) -> bool: ...

    def step(
        self, slots: Sequence[int], tokens: Sequence[int], positions: Sequence[int], hooks: Hooks
    ) -> Tensor:
        """Feed one token to every row that it holds; give the final norm's output [row, width]."""
