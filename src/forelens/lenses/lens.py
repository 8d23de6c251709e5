"""What a lens is, and what follows for any lens.

A lens carries a layer's states to the last block's space. The model's own final norm and head
then turn them into tokens.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from forelens.errors import LensError
from forelens.model.device import float32_linear
from forelens.model.model import Model

if TYPE_CHECKING:
    from forelens.lenses.text_baseline import TextBaseline
    from forelens.pipeline.fit import Fit


class Lens(Protocol):
    """Any object with these three members is a lens.

    One that was trained on questions should also have `trained_on`, a collection of their texts.
    A run then refuses to report any of them.
    """

    @property
    def name(self) -> str:
        """What it is called in tables and reports."""

    @property
    def layers(self) -> Iterable[int]:
        """The layers that it can read. Layer l is the output of block l, from 0."""

    def transport(self, states: Tensor, layer: int) -> Tensor:
        """Carry fp32 states [position, width], before any norm, to the last block's space."""


LensSource: TypeAlias = str | Path | Lens
"""A lens, or what `--lens` takes: `[NAME=]` and then a kind, a file, a folder or an hf:// path."""


@dataclass(frozen=True)
class LogitLens:
    """Reads each state as it is."""

    layers: Iterable[int]
    name: str = "logit"
    kind: ClassVar[str] = "logit"

    def transport(self, states: Tensor, layer: int) -> Tensor:
        return states


@dataclass(frozen=True)
class SomeLayers:
    """Another lens, read at these of its layers alone."""

    name: str
    layers: list[int]
    transport: Callable[[Tensor, int], Tensor]


@dataclass(eq=False)
class FittedLens:
    """A lens with a matrix for each layer, kept in its file's precision and applied in fp32.

    Each kind is a subclass, in the module of this package that has the kind's name.
    """

    matrices: dict[int, Tensor] = field(repr=False)
    provenance: dict[str, Any] = field(default_factory=dict, repr=False)
    name: str = ""
    source: str | None = None
    """Where it was loaded from, or saved."""
    baseline: "TextBaseline | None" = field(default=None, repr=False, kw_only=True)
    """A control that was trained with it, and is read wherever it is."""
    kind: ClassVar[str]
    stored_dtype: ClassVar[torch.dtype] = torch.float32

    def __post_init__(self) -> None:
        self.name = self.name or self.kind

    @classmethod
    def fit(cls, fit: "Fit", **options: Any) -> Self:
        """Make a lens of this kind. `options` are those of its call in `api`.

        Check them, call `fit.start()` to load the workers, and do the work with `fit.pool`. To
        resume, begin from `fit.checkpoint.stored`, and call its `save` as you go, the last time
        with `now=True`. Give the lens `fit.provenance`, with whatever you have added to it.
        """
        raise NotImplementedError

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], provenance: dict[str, Any]) -> Self:
        """The lens that `to_tensors` gave these for."""
        return cls(by_layer(tensors, "matrix"), provenance)

    def to_tensors(self) -> dict[str, Tensor]:
        """What its file holds, by name."""
        return {f"matrix.{at}": self.matrices[at].to(self.stored_dtype) for at in self.layers}

    def summary(self) -> list[str]:
        """A few lines on how its fit went."""
        return []

    @property
    def layers(self) -> list[int]:
        """The layers that it has a matrix for, in order."""
        return sorted(self.matrices)

    @property
    def width(self) -> int:
        """The width of its model's residual stream."""
        return len(next(iter(self.matrices.values())))

    def transport(self, states: Tensor, layer: int) -> Tensor:
        """h · Mᵀ. The matrix stays on the states' device for the next call."""
        matrix = self.matrices[layer] = self.matrices[layer].to(states.device)
        return float32_linear(states.float(), matrix)


def lens_kind(kind: str) -> type[FittedLens] | None:
    """The class of this kind of fitted lens, if there is such a kind."""
    module = f"{__package__}.{kind}"
    if not (kind.isidentifier() and find_spec(module)):
        return None
    found = vars(import_module(module)).values()
    classes = (each for each in found if isinstance(each, type) and issubclass(each, FittedLens))
    return next((each for each in classes if vars(each).get("kind") == kind), None)


def by_layer(tensors: Mapping[str, Tensor], prefix: str) -> dict[int, Tensor]:
    """The tensors that are named `prefix.LAYER`."""
    parts = {name: name.partition(".") for name in tensors}
    return {int(at): tensors[name] for name, (first, _, at) in parts.items() if first == prefix}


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


def directions(model: Model, lens: Lens, tokens: Tensor, layer: int) -> Tensor:
    """For each token [...], the way to move a state that most raises it: unit vectors [..., width].

    That is the transpose of the lens's map, applied to the token's head row times the final norm's
    gain. It is a vector-Jacobian product of `transport`, so any differentiable lens has one.
    """
    if layer not in lens.layers:
        raise LensError(f"The lens {lens.name} has no layer {layer}. Choose one of its layers.")
    rows = model.head.gained_rows(tokens.flatten())
    with torch.enable_grad():
        # Where the product is taken makes no difference to a linear lens.
        states = torch.ones_like(rows, requires_grad=True)
        moved = transported(lens, states, layer)
    if not moved.requires_grad:
        raise LensError(f"The lens {lens.name} has no directions: write its transport in torch.")
    (gradient,) = torch.autograd.grad(moved, states, rows)
    return functional.normalize(gradient, dim=-1).view(*tokens.shape, model.width)
