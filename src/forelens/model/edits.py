"""Edits of the residual stream as values, and the hook that applies them to a batch.

Adding, removing and swapping are one formula. At each of its layers and positions, an edit makes

    h += (offset + (clean · readᵀ) · clamp − h · readᵀ) · write

where `clean` is the unedited state at the same place, and `read` and `write` are [rank, width].
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from forelens.errors import SettingsError
from forelens.model.model import Model

Vectors = Mapping[int, Tensor]
"""By layer: one vector [width], or several [rank, width]."""


class LayerEdit(NamedTuple):
    """The terms of the module's formula, at one layer."""

    read: Tensor
    write: Tensor
    offset: Tensor
    clamp: Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Edit:
    """A change to the residual stream, at some layers and positions."""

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


class RowEdit(NamedTuple):
    """What one token of a step does. `clean` and `leader` are other tokens of the same step."""

    slot: int = 0
    active: bool = False
    clean: int = 0
    leader: int = -1


class Editor:
    """A `StateHook` over `layers`. Edits are loaded into slots, and rows are aimed at them."""

    def __init__(self, model: Model, edits: Iterable[Edit], slots: int) -> None:
        edits = list(edits)
        self.layers = sorted({layer for edit in edits for layer in edit.layers})
        _check(model, edits, self.layers)
        rank = max((edit.rank for edit in edits), default=0)
        self._clamps = any(edit.clamps for edit in edits)
        self._matches = any(edit.as_large_as is not None for edit in edits)
        shapes = (rank, model.width), (rank, model.width), (rank,), (rank, rank)
        self._bank = {
            layer: LayerEdit(
                *(torch.zeros(slots, *s, device=model.anatomy.block_devices[layer]) for s in shapes)
            )
            for layer in self.layers
        }
        self._device = model.device
        self._buffers: dict[int, Tensor] = {}

    def load(self, slots: Sequence[int], edits: Sequence[Edit | None]) -> None:
        for layer, buffers in self._bank.items():
            staged = [torch.zeros(len(slots), *buffer.shape[1:]) for buffer in buffers]
            for row, edit in enumerate(edits):
                if edit is not None and layer in edit.layers:
                    for stage, part in zip(staged, edit.layers[layer], strict=True):
                        stage[row][tuple(map(slice, part.shape))] = part
            for buffer, stage in zip(buffers, staged, strict=True):
                buffer[list(slots)] = stage.to(buffer.device)

    def assign(self, row_edits: Sequence[RowEdit], padded: int) -> None:
        """Say what each token of the next step does. There is one buffer for each `padded` size."""
        rows = torch.tensor([*row_edits, *[RowEdit()] * (padded - len(row_edits))])
        if padded not in self._buffers:
            self._buffers[padded] = torch.empty_like(rows, device=self._device)
        self._row_edits = self._buffers[padded].copy_(rows)

    def __call__(self, layer: int, states: Tensor) -> Tensor:
        """Edit `states`, where each position of each sequence is one row."""
        rows = states.flatten(0, 1).float()
        slot, active, clean, leader = self._row_edits[: len(rows)].to(rows.device).unbind(1)
        bank = self._bank[layer]
        read = bank.read[slot]
        amounts = bank.offset[slot] - (read * rows[:, None]).sum(-1)
        if self._clamps:
            unedited = (read * rows[clean, None]).sum(-1)
            amounts += (unedited[:, :, None] * bank.clamp[slot]).sum(1)
        change = ((amounts * active[:, None])[:, :, None] * bank.write[slot]).sum(1)
        if self._matches:
            change *= torch.where(leader >= 0, change.norm(dim=-1)[leader], 1.0)[:, None]
        return (rows + change).to(states.dtype).view_as(states)


def _check(model: Model, edits: Sequence[Edit], layers: Sequence[int]) -> None:
    if outside := [layer for layer in layers if not 0 <= layer < model.blocks]:
        raise SettingsError(f"{model.name} has layers 0 to {model.blocks - 1}, not {outside[0]}.")
    widths = {part.write.shape[1] for edit in edits for part in edit.layers.values()}
    if wrong := widths - {model.width}:
        raise SettingsError(f"An edit has width {wrong.pop()}, and the model {model.width}.")
