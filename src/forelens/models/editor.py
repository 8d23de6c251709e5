"""Apply a different edit to each row of a batch, from buffers that a CUDA graph can replay."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from forelens.errors import SettingsError
from forelens.models.edits import Edit, LayerEdit
from forelens.models.model import Model


class Aim(NamedTuple):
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

    def aim(self, aims: Sequence[Aim], padded: int) -> None:
        """Say what each token of the next step does. There is one buffer for each `padded` size."""
        rows = torch.tensor([*aims, *[Aim()] * (padded - len(aims))])
        if padded not in self._buffers:
            self._buffers[padded] = torch.empty_like(rows, device=self._device)
        self._aims = self._buffers[padded].copy_(rows)

    def __call__(self, layer: int, states: Tensor) -> Tensor:
        """Edit `states`, where each position of each sequence is one row."""
        rows = states.flatten(0, 1).float()
        slot, active, clean, leader = self._aims[: len(rows)].to(rows.device).unbind(1)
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
