"""Small operations whose cost is the memory that they touch. On a GPU, each is a Triton kernel."""

from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any, ParamSpec

import torch
from torch import Tensor
from torch.nn import functional

Arguments = ParamSpec("Arguments")

TRITON_KERNELS = "forelens.model.triton_kernels"
# What stays in one core's cache.
CPU_CHUNK_ELEMENTS = 2**18


@cache
def has_triton(device: torch.device) -> bool:
    """Whether Triton runs there. It needs Linux, a C compiler and a GPU that it knows."""
    if device.type != "cuda":
        return False
    try:
        return not import_module(TRITON_KERNELS).gated(torch.zeros(1, 1, 2, device=device)).any()
    except Exception:  # Triton's compiler raises classes of its own.
        return False


def _fused(formula: Callable[Arguments, Tensor]) -> Callable[Arguments, Tensor]:
    """Where Triton runs, call the kernel of the same name in place of the formula."""

    @wraps(formula)
    def call(first: Tensor, *rest: Any) -> Tensor:
        chosen: Any = formula
        if first.is_cuda and has_triton(first.device):
            chosen = getattr(import_module(TRITON_KERNELS), formula.__name__)
        return chosen(first, *rest)

    return call  # type: ignore[return-value]


def signed(rotation: tuple[Tensor, Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """RoPE's factors for a head, and for that head with its halves exchanged."""
    cosine, (first, second) = rotation[0], rotation[1].chunk(2, -1)
    return cosine.to(dtype).contiguous(), torch.cat([-first, second], -1).to(dtype)


@_fused
def rotate_heads(
    heads: Tensor,
    cosine: Tensor,
    sine: Tensor,
    gains: list[Tensor],
    query_heads: int,
    epsilon: float,
) -> Tensor:
    """Queries and then keys [token, head, head width], turned by `signed` factors.

    With `gains`, for queries and for keys, each head is normed first. `heads` may be overwritten.
    """
    if gains:
        parts = zip(heads.tensor_split([query_heads], 1), gains, strict=True)
        heads = torch.cat([torch.rms_norm(part, g.shape, g, epsilon) for part, g in parts], 1)
    heads = heads.to(cosine.dtype)
    return heads.roll(heads.shape[2] // 2, 2).mul_(sine).addcmul_(heads, cosine)


@_fused
def gated(gate_and_up: Tensor) -> Tensor:
    """silu(gate) · up, from the two side by side [token, 1, 2 · width]."""
    gate, up = gate_and_up.chunk(2, -1)
    return functional.silu(gate).mul_(up)


@_fused
def chosen_products(inputs: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    """The entries `ids` [row, chosen] of `inputs @ weight.T`, in fp32."""
    most = CPU_CHUNK_ELEMENTS * torch.get_num_threads() if inputs.is_cpu else 2**26
    size = max(1, most // (ids.shape[1] * weight.shape[1]))
    products = []
    for some, chosen in zip(inputs.split(size), ids.split(size), strict=True):
        rows = weight.index_select(0, chosen.flatten()).float().view(*chosen.shape, -1)
        products.append(torch.bmm(some[:, None], rows.mT)[:, 0])
    return torch.cat(products)


@_fused
def mixtures(first: Tensor, second: Tensor, of_first: Tensor, of_second: Tensor) -> Tensor:
    """[mixture, row, column]: two matrices, added with each mixture's weights on their columns."""
    return (first * of_first[:, None]).addcmul_(second, of_second[:, None])
