"""What a lens is, and the lenses that forelens knows.

A lens carries a layer's states to the last block's space. The model's own final norm and head
then turn them into tokens.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from forelens.errors import LensError
from forelens.models.kernels import linear


class Lens(Protocol):
    """Any object with these three members is a lens."""

    @property
    def name(self) -> str: ...

    @property
    def layers(self) -> Iterable[int]:
        """Layer l is the output of block l, from 0."""

    def transport(self, states: Tensor, layer: int) -> Tensor:
        """From fp32 states [position, width], before any norm, to states of the same shape."""


@dataclass(frozen=True)
class LogitLens:
    """Reads each state as it is."""

    layers: Iterable[int]
    name: str = "logit"
    kind: ClassVar[str] = "logit"

    def transport(self, states: Tensor, layer: int) -> Tensor:
        return states


@dataclass(eq=False)
class FittedLens:
    """A matrix for each layer, kept in its file's precision and applied in fp32."""

    matrices: dict[int, Tensor] = field(repr=False)
    provenance: dict[str, Any] = field(default_factory=dict, repr=False)
    name: str = ""
    source: str | None = None
    kind: ClassVar[str]

    def __post_init__(self) -> None:
        self.name = self.name or self.kind

    @property
    def layers(self) -> list[int]:
        return sorted(self.matrices)

    @property
    def width(self) -> int:
        return len(next(iter(self.matrices.values())))

    def transport(self, states: Tensor, layer: int) -> Tensor:
        """h · Mᵀ. The matrix stays on the states' device for the next call."""
        matrix = self.matrices[layer] = self.matrices[layer].to(states.device)
        return linear(states.float(), matrix.float())


class JacobianLens(FittedLens):
    """h · Jᵀ, where J is the mean effect of a layer's state on the last block's, now and later."""

    kind = "jacobian"


@dataclass(eq=False)
class TunedLens(FittedLens):
    """h + h · Wᵀ + b, trained to give the model's own next-token distribution."""

    biases: Mapping[int, Tensor] = field(default_factory=dict, repr=False)
    kind = "tuned"

    def transport(self, states: Tensor, layer: int) -> Tensor:
        return states + super().transport(states, layer) + self.biases[layer].to(states)


def transported(lens: Lens, states: Tensor, layer: int) -> Tensor:
    """`lens.transport`, on a copy that it may overwrite, with its result checked."""
    result = lens.transport(states.to(torch.float32, copy=True), layer)
    if not isinstance(result, Tensor) or result.shape != states.shape:
        given = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise LensError(
            f"The lens {lens.name} gave {given} at layer {layer}. Its transport must return a "
            f"tensor of the shape that it is given, {tuple(states.shape)}."
        )
    return result.to(states.device, torch.float32)
