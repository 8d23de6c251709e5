"""Swap the modules of a private copy for quicker ones that compute the same thing."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from forelens.models.anatomy import Anatomy
from forelens.models.kernels import PackedLinear, suits_onednn
from forelens.models.memory import free_bytes

_PLAIN_RMS_NORMS = {f"{family}RMSNorm" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")}


class FusedNorm(nn.Module):
    """One kernel in place of eight."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.weight, self.epsilon = original.weight, original.variance_epsilon

    def forward(self, states: Tensor) -> Tensor:
        return functional.rms_norm(states, self.weight.shape, self.weight, self.epsilon)


def rewire_for_inference(anatomy: Anatomy) -> None:
    """Modules that carry hooks, the user's or those that move tensors between devices, stay."""
    weight_bytes = sum(weight.nbytes for weight in anatomy.blocks.parameters())
    room_to_pack = 2 * weight_bytes < free_bytes(torch.device("cpu"))
    for parent in list(anatomy.blocks.modules()):
        for name, child in parent.named_children():
            if child._forward_hooks or child._forward_pre_hooks or "forward" in vars(child):
                continue
            if type(child) is nn.Linear and room_to_pack and suits_onednn(child.weight):
                setattr(parent, name, PackedLinear(child))
            elif type(child).__name__ in _PLAIN_RMS_NORMS:
                setattr(parent, name, FusedNorm(child))
