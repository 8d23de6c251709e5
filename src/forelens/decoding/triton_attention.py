"""Paged attention on a GPU, as one Triton kernel that a CUDA graph can hold.

A program takes one token and one key head, with the query heads of its group as the rows of a
product. It goes through the token's pages, keeping a running softmax.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forelens.decoding.paged_attention import PAGE, PagedStep, Pool, Variant


class TritonStep(PagedStep):
    """A step whose attention is the Triton kernel."""

    def read(self, pool: Pool, queries: Tensor, scaling: float, variant: Variant) -> Tensor:
        return paged_attention(
            queries.contiguous(),
            *pool,
            self.positions,
            self.table,
            scaling,
            variant.window or 0,
            variant.softcap or 0.0,
            variant.sinks,
        )


@torch.library.custom_op("forelens::paged_attention", mutates_args=())
def paged_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    table: Tensor,
    scaling: float,
    window: int,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    """A `window` or `softcap` of 0 is none."""
    (tokens, heads, width), key_heads = queries.shape, keys.shape[1]
    output = torch.empty_like(queries)
    with torch.cuda.device(queries.get_device()):
        attention_kernel[tokens, key_heads](
            *(output, queries, keys, values, positions, table, sinks),
            *(table.stride(0), scaling),
            **kernel_constants(heads, key_heads, width, window, softcap),
        )
    return output


@paged_attention.register_fake
def _output_like_queries(queries: Tensor, *_: object) -> Tensor:
    return torch.empty_like(queries)


def kernel_constants(
    heads: int, key_heads: int, width: int, window: int, softcap: float
) -> dict[str, float]:
    def block(size: int) -> int:  # The sides of a product are powers of two, from 16.
        return max(16, triton.next_power_of_2(size))

    group = heads // key_heads
    sizes = {"KEY_HEADS": key_heads, "GROUP": group, "WIDTH": width, "PAGE": PAGE}
    blocks = {"GROUP_BLOCK": block(group), "WIDTH_BLOCK": block(width)}
    return sizes | blocks | {"WINDOW": window, "SOFTCAP": softcap}


@triton.jit
def attention_kernel(  # type: ignore[no-untyped-def]  # Triton gives annotations its own meaning.
    output,
    queries,
    keys,
    values,
    positions,
    table,
    sinks,
    columns,
    scaling,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
):
    token, key_head = tl.program_id(0), tl.program_id(1)
    member, feature, offset = (
        tl.arange(0, GROUP_BLOCK),
        tl.arange(0, WIDTH_BLOCK),
        tl.arange(0, PAGE),
    )
    head, real_feature = key_head * GROUP + member, feature < WIDTH
    own = (token * KEY_HEADS * GROUP + head[:, None]) * WIDTH + feature[None, :]
    real = (member < GROUP)[:, None] & real_feature[None, :]
    query = tl.load(queries + own, real, 0.0)

    last = tl.load(positions + token).to(tl.int32)
    first = 0
    if WINDOW > 0:
        first = tl.maximum(last - WINDOW + 1, 0)
    highest = tl.full([GROUP_BLOCK], -float("inf"), tl.float32)
    total = tl.zeros([GROUP_BLOCK], tl.float32)
    if sinks is not None:
        highest = tl.load(sinks + head, member < GROUP, 0.0).to(tl.float32)
        total += 1.0
    attended = tl.zeros([GROUP_BLOCK, WIDTH_BLOCK], tl.float32)

    for column in range(first // PAGE, last // PAGE + 1):
        start = (tl.load(table + token * columns + column) * KEY_HEADS + key_head) * WIDTH * PAGE
        key = tl.load(
            keys + start + feature[:, None] * PAGE + offset[None, :], real_feature[:, None], 0.0
        )
        scores = tl.dot(query, key, input_precision="ieee") * scaling
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)  # tanh
        position = column * PAGE + offset[None, :]
        scores = tl.where((position >= first) & (position <= last), scores, -float("inf"))

        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        value = tl.load(
            values + start + offset[:, None] * WIDTH + feature[None, :], real_feature[None, :], 0.0
        )
        found = tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        attended = attended * fading[:, None] + found
        total, highest = total * fading + tl.sum(weights, 1), higher

    tl.store(output + own, (attended / total[:, None]).to(query.dtype), real)
