"""Each token's bytes, stored so that a run can be scored and shown without its tokenizer."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import pyarrow as pa


@dataclass(frozen=True, repr=False)
class Vocabulary:
    pieces: tuple[bytes, ...]
    """By id, as written mid-text: a token that starts a word keeps its leading space."""
    special: frozenset[int]
    """Control tokens, such as a stop token or a thinking marker."""

    def __len__(self) -> int:
        return len(self.pieces)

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
