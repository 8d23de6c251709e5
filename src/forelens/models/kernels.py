"""The quickest exact matrix products on each device, and every private name of torch that we use.

On x86, torch sends fp32 products to MKL, which is half as fast as the oneDNN that it also ships,
on AMD processors. oneDNN gains again from weights laid out ahead of time.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional


@cache
def cpu_has_onednn() -> bool:
    """Whether oneDNN suits this processor, and torch still offers it under the names we know."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    square = torch.arange(4.0, dtype=torch.float32, device="cpu").view(2, 2)
    try:
        weight = _onednn_packed(square)
        product = _onednn_linear(square, weight, None)
        return torch.equal(product, square @ square.T) and torch.equal(weight.to_dense(), square)
    except (AttributeError, RuntimeError, TypeError):
        return False


@cache
def cpu_has_bfloat16() -> bool:
    features = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return cpu_has_onednn() and any(getattr(torch.cpu, name, bool)() for name in features)


def has_bfloat16(device: torch.device) -> bool:
    """Whether its products are quick there. Older GPUs only emulate them."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and cpu_has_bfloat16()


def suits_onednn(weight: Tensor) -> bool:
    if weight.dtype == torch.bfloat16:
        return weight.is_cpu and cpu_has_bfloat16()
    return weight.is_cpu and weight.dtype == torch.float32 and cpu_has_onednn()


def packed(weight: Tensor) -> Tensor:
    """`weight` [out, in] in the layout that `linear` takes fastest. `to_dense()` undoes it."""
    return _onednn_packed(weight.contiguous()) if suits_onednn(weight) else weight


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias`. Only a weight that is not packed passes gradients."""
    if weight.is_mkldnn or (
        suits_onednn(weight) and not (inputs.requires_grad or weight.requires_grad)
    ):
        return _onednn_linear(inputs, weight, bias)
    return functional.linear(inputs, weight, bias)


def widens_products(weight: Tensor) -> bool:
    """Whether `torch.mm` can give fp32 results from half-precision operands such as `weight`."""
    if not weight.is_cuda:
        return False
    return weight.dtype == torch.float16 or (
        weight.dtype == torch.bfloat16 and has_bfloat16(weight.device)
    )


def _onednn_packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, 64)


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
