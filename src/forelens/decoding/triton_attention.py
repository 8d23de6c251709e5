"""Paged attention on a GPU, as one Triton kernel that a CUDA graph can hold.

A program takes one token and one key head, with the query heads of its group as the rows of a
product. It goes through the token's pages, keeping a running softmax. In a small step there
would be too few programs, so each token's pages are dealt among several, whose parts are joined.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forelens.decoding.paged_attention import PAGE, PagedStep, Pool, Variant

# Triton gives annotations its own meaning, so its kernels have none.
# mypy: allow-untyped-defs

# A step of up to this many tokens is small.
FEW_TOKENS, PARTS = 64, 8


class TritonStep(PagedStep):
    """A step whose attention is the Triton kernel."""

    def read(self, pool: Pool, queries: Tensor, scaling: float, variant: Variant) -> Tensor:
        return paged_attention(
            queries if queries[0].is_contiguous() else queries.contiguous(),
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
    parts, output = PARTS if tokens <= FEW_TOKENS else 1, queries.new_empty(queries.shape)
    attended, log_totals = output, None
    if parts > 1:
        attended = queries.new_empty(tokens, heads, parts, width, dtype=torch.float32)
        log_totals = attended.new_empty(tokens, heads, parts)
    constants = kernel_constants(heads, key_heads, width, window, softcap, parts)
    with torch.cuda.device(queries.get_device()):
        attention_kernel[tokens, key_heads, parts](
            *(attended, log_totals, queries, keys, values, positions, table, sinks),
            *(queries.stride(0), table.stride(0), scaling),
            **constants,
        )
        if parts > 1:
            _joining_kernel[(tokens * heads,)](
                output, attended, log_totals, width, constants["WIDTH_BLOCK"], parts
            )
    return output


@paged_attention.register_fake
def _output_like_queries(queries: Tensor, *_: object) -> Tensor:
    return queries.new_empty(queries.shape)


def kernel_constants(
    heads: int, key_heads: int, width: int, window: int, softcap: float, parts: int
) -> dict[str, float]:
    def block(size: int) -> int:  # The sides of a product are powers of two, from 16.
        return max(16, triton.next_power_of_2(size))

    group = heads // key_heads
    sizes = {"KEY_HEADS": key_heads, "GROUP": group, "WIDTH": width, "PAGE": PAGE}
    blocks = {"GROUP_BLOCK": block(group), "WIDTH_BLOCK": block(width)}
    return sizes | blocks | {"WINDOW": window, "SOFTCAP": softcap, "PARTS": parts}


@triton.jit
def attention_kernel(
    output,
    log_totals,
    queries,
    keys,
    values,
    positions,
    table,
    sinks,
    query_stride,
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
    PARTS: tl.constexpr,
):
    token, key_head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    member, feature, offset = (
        tl.arange(0, GROUP_BLOCK),
        tl.arange(0, WIDTH_BLOCK),
        tl.arange(0, PAGE),
    )
    head, real_feature = key_head * GROUP + member, feature < WIDTH
    real = (member < GROUP)[:, None] & real_feature[None, :]
    query = tl.load(
        queries + token * query_stride + head[:, None] * WIDTH + feature[None, :], real, 0.0
    )

    last = tl.load(positions + token).to(tl.int32)
    first = 0
    if WINDOW > 0:
        first = tl.maximum(last - WINDOW + 1, 0)
    highest = tl.full([GROUP_BLOCK], -float("inf"), tl.float32)
    total = tl.zeros([GROUP_BLOCK], tl.float32)
    if sinks is not None:
        highest = tl.load(sinks + head, member < GROUP, 0.0).to(tl.float32)
        total += tl.where(part == 0, 1.0, 0.0)
    attended = tl.zeros([GROUP_BLOCK, WIDTH_BLOCK], tl.float32)

    for column in range(first // PAGE + part, last // PAGE + 1, PARTS):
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

    own = (token * KEY_HEADS * GROUP + head) * PARTS + part
    total = tl.maximum(total, 1e-30)  # A part may have no page.
    tl.store(output + own[:, None] * WIDTH + feature[None, :], attended / total[:, None], real)
    if PARTS > 1:
        tl.store(log_totals + own, highest + tl.log(total), member < GROUP)


@triton.jit
def _joining_kernel(
    output,
    attended,
    log_totals,
    WIDTH: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
):
    head, feature = tl.program_id(0), tl.arange(0, WIDTH_BLOCK)
    part = head * PARTS + tl.arange(0, PARTS)
    log_total = tl.load(log_totals + part)
    shares = tl.exp(log_total - tl.max(log_total, 0))
    parts = tl.load(attended + part[:, None] * WIDTH + feature[None, :], feature[None, :] < WIDTH)
    joined = tl.sum(parts * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(output + head * WIDTH + feature, joined, feature < WIDTH)
