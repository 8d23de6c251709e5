"""The quickest exact matrix products on each device.

On x86, torch sends fp32 products to MKL, which is half as fast as the oneDNN that it also ships,
on AMD processors. oneDNN gains again from weights laid out ahead of time.
"""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional


@cache
def cpu_has_onednn() -> bool:
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return x86 and torch.backends.mkldnn.is_available()


@cache
def cpu_has_bfloat16() -> bool:
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return cpu_has_onednn() and native


def has_bfloat16(device: torch.device) -> bool:
    """Whether its products are quick there. Older GPUs only emulate them."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and cpu_has_bfloat16()


def suits_onednn(weight: Tensor) -> bool:
    supported = {torch.float32: cpu_has_onednn(), torch.bfloat16: cpu_has_bfloat16()}
    return weight.is_cpu and supported.get(weight.dtype, False)


def packed(weight: Tensor) -> Tensor:
    """`weight` [out, in] in the layout that `linear` takes fastest."""
    if not suits_onednn(weight):
        return weight
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 64)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias`. Only a weight that is not packed passes gradients."""
    if suits_onednn(weight) and not (inputs.requires_grad or weight.requires_grad):
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return functional.linear(inputs, weight, bias)


def product_in_float32(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` (both matrices, or both batches), never rounded to half precision."""
    multiply = torch.mm if left.ndim == 2 else torch.bmm
    if left.is_cuda and left.dtype != torch.float32:
        return multiply(left, right, out_dtype=torch.float32)
    return multiply(left.float(), right.float())


class PackedLinear(nn.Module):
    """Stands in for an `nn.Linear` where no gradient is needed."""

    def __init__(self, original: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = original.weight, original.bias
        self.packed_weight = packed(original.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.packed_weight, self.bias)
