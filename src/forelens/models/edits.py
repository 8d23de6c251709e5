"""Edits of the residual stream, as values.

Adding, removing and swapping are one formula. At each of its layers and positions, an edit makes

    h += (offset + (clean · readᵀ) · clamp − h · readᵀ) · write

where `clean` is the unedited state at the same place, and `read` and `write` are [rank, width].
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

Vectors = Mapping[int, Tensor]
"""By layer: one vector [width], or several [rank, width]."""


class LayerEdit(NamedTuple):
    read: Tensor
    write: Tensor
    offset: Tensor
    clamp: Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Edit:
    layers: Mapping[int, LayerEdit]
    positions: Sequence[int]
    """Indices into the prompt followed by the generated tokens."""
    as_large_as: int | None = None
    """Take, place by place, the norm of the change made by the job's edit with this index."""

    @classmethod
    def add(cls, vectors: Vectors, positions: Sequence[int]) -> Self:
        def adding(write: Tensor) -> LayerEdit:
            blank = _blank(write)
            return blank._replace(write=write, offset=blank.offset + 1)

        return cls({layer: adding(_rows(v)) for layer, v in vectors.items()}, positions)

    @classmethod
    def remove(cls, directions: Vectors, positions: Sequence[int], dose: float = 1.0) -> Self:
        """Project out a `dose` share of whatever lies in the span of `directions`."""

        def removing(span: Tensor) -> LayerEdit:
            return _blank(span)._replace(read=_coordinates(span), write=dose * span)

        return cls({layer: removing(_rows(v)) for layer, v in directions.items()}, positions)

    @classmethod
    def swap(
        cls, first: Vectors, second: Vectors, positions: Sequence[int], dose: float = 1.0
    ) -> Self:
        """Exchange the coordinates along two directions.

        They are set from the unedited run, or each layer would undo the one before it.
        """
        clamp = torch.tensor([[1.0 - dose, dose], [dose, 1.0 - dose]])

        def swapping(pair: Tensor) -> LayerEdit:
            return LayerEdit(_coordinates(pair), pair * (dose != 0), torch.zeros(2), clamp)

        pairs = {layer: torch.cat([_rows(first[layer]), _rows(second[layer])]) for layer in first}
        return cls({layer: swapping(pair) for layer, pair in pairs.items()}, positions)

    @classmethod
    def matching(cls, index: int, directions: Vectors, positions: Sequence[int]) -> Self:
        """Move along `directions` exactly as far as the job's edit number `index` moves."""
        units = {layer: vector / vector.norm() for layer, vector in directions.items()}
        return replace(cls.add(units, positions), as_large_as=index)

    @property
    def rank(self) -> int:
        return max(len(part.write) for part in self.layers.values())

    @property
    def clamps(self) -> bool:
        return any(part.clamp.any() for part in self.layers.values())

    @property
    def first_change(self) -> int | None:
        """The first position whose state it can change."""
        if not self.positions or not any(part.write.any() for part in self.layers.values()):
            return None
        ascending = isinstance(self.positions, range) and self.positions.step > 0
        return self.positions[0] if ascending else min(self.positions)


def _rows(vectors: Tensor) -> Tensor:
    return torch.atleast_2d(vectors.detach()).to("cpu", torch.float32)


def _blank(span: Tensor) -> LayerEdit:
    rank, zeros = len(span), torch.zeros_like(span)
    return LayerEdit(zeros, zeros, torch.zeros(rank), torch.zeros(rank, rank))


def _coordinates(span: Tensor) -> Tensor:
    """Rows that read a state's least-squares coordinates along the rows of `span`."""
    return torch.linalg.pinv(span.double(), rtol=1e-6).T.float()
