"""The GPU's side of `kernels`, where each function is explained."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Triton gives annotations its own meaning, so its kernels have none.
# mypy: allow-untyped-defs


def rotate_heads(
    heads: Tensor,
    cosine: Tensor,
    sine: Tensor,
    gains: list[Tensor],
    query_heads: int,
    epsilon: float,
) -> Tensor:
    tokens, count, width = heads.shape
    with torch.cuda.device(heads.get_device()):
        _rotate_heads[tokens, triton.cdiv(count, 8)](
            *(heads, heads.stride(0), cosine, sine, *(gains or (None, None)), epsilon),
            QUERY_HEADS=query_heads,
            HEADS=count,
            HALF=width // 2,
            HEAD_BLOCK=8,
            HALF_BLOCK=triton.next_power_of_2(width // 2),
        )
    return heads


@triton.jit
def _rotate_heads(
    heads,
    stride,
    cosine,
    sine,
    query_gain,
    key_gain,
    epsilon,
    QUERY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    feature = tl.arange(0, HALF_BLOCK)[None, :]
    real = (head < HEADS) & (feature < HALF)
    own = heads + token * stride + head * 2 * HALF + feature
    first = tl.load(own, real, 0.0).to(tl.float32)
    second = tl.load(own + HALF, real, 0.0).to(tl.float32)
    if query_gain is not None:
        squares = tl.sum(first * first + second * second, 1)[:, None]
        scale = tl.rsqrt(squares / (2 * HALF) + epsilon)
        first *= scale * _gain(query_gain, key_gain, feature, feature < HALF, head < QUERY_HEADS)
        second *= scale * _gain(
            query_gain, key_gain, feature + HALF, feature < HALF, head < QUERY_HEADS
        )
    # Both halves turn by the same angles. The second half of `sine` is the one that isn't negated.
    angle = token * 2 * HALF + HALF + feature
    cos = tl.load(cosine + angle, feature < HALF).to(tl.float32)
    sin = tl.load(sine + angle, feature < HALF).to(tl.float32)
    tl.store(own, first * cos - second * sin, real)
    tl.store(own + HALF, second * cos + first * sin, real)


@triton.jit
def _gain(query_gain, key_gain, feature, real, is_query):
    gains = tl.load(query_gain + feature, real), tl.load(key_gain + feature, real)
    return tl.where(is_query, gains[0], gains[1]).to(tl.float32)


def gated(gate_and_up: Tensor) -> Tensor:
    tokens, width = len(gate_and_up), gate_and_up.shape[-1] // 2
    output = gate_and_up.new_empty(tokens, 1, width)
    with torch.cuda.device(output.get_device()):
        _gated[tokens, triton.cdiv(width, 2048)](output, gate_and_up, WIDTH=width, BLOCK=2048)
    return output


@triton.jit
def _gated(output, gate_and_up, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token, feature = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own, real = gate_and_up + token * 2 * WIDTH + feature, feature < WIDTH
    gate, up = tl.load(own, real).to(tl.float32), tl.load(own + WIDTH, real).to(tl.float32)
    tl.store(output + token * WIDTH + feature, gate * tl.sigmoid(gate) * up, real)


def chosen_products(inputs: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    output, (rows, count) = inputs.new_empty(ids.shape), ids.shape
    with torch.cuda.device(output.get_device()):
        _chosen_products[rows, triton.cdiv(count, 8)](
            *(output, inputs.contiguous(), weight, weight.stride(0), ids.contiguous(), count),
            WIDTH=inputs.shape[1],
            ID_BLOCK=8,
            WIDTH_BLOCK=1024,
        )
    return output


@triton.jit(do_not_specialize=["count"])
def _chosen_products(
    output,
    inputs,
    weight,
    stride,
    ids,
    count,
    WIDTH: tl.constexpr,
    ID_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
):
    row, chosen = (
        tl.program_id(0).to(tl.int64),
        tl.program_id(1) * ID_BLOCK + tl.arange(0, ID_BLOCK),
    )
    rows = weight + tl.load(ids + row * count + chosen, chosen < count, 0)[:, None] * stride
    total = tl.zeros([ID_BLOCK, WIDTH_BLOCK], tl.float32)
    for start in range(0, WIDTH, WIDTH_BLOCK):
        feature = start + tl.arange(0, WIDTH_BLOCK)[None, :]
        own = tl.load(inputs + row * WIDTH + feature, feature < WIDTH, 0.0)
        total += own * tl.load(rows + feature, feature < WIDTH, 0.0).to(tl.float32)
    tl.store(output + row * count + chosen, tl.sum(total, 1), chosen < count)


def mixtures(first: Tensor, second: Tensor, of_first: Tensor, of_second: Tensor) -> Tensor:
    (rows, columns), count = first.shape, len(of_first)
    output = first.new_empty(count, rows, columns)
    with torch.cuda.device(output.get_device()):
        _mixtures[triton.cdiv(columns, 512), triton.cdiv(rows, 8)](
            *(output, first, second, of_first.contiguous(), of_second.contiguous(), count),
            ROWS=rows,
            COLUMNS=columns,
            ROW_BLOCK=8,
            COLUMN_BLOCK=512,
        )
    return output


@triton.jit(do_not_specialize=["count"])
def _mixtures(
    output,
    first,
    second,
    of_first,
    of_second,
    count,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
):
    column = tl.program_id(0) * COLUMN_BLOCK + tl.arange(0, COLUMN_BLOCK)[None, :]
    row = tl.program_id(1) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)[:, None]
    cell, real = row * COLUMNS + column, (row < ROWS) & (column < COLUMNS)
    one, other = tl.load(first + cell, real), tl.load(second + cell, real)
    for number in range(count):
        shares = number * COLUMNS + column
        mixed = one.to(tl.float32) * tl.load(of_first + shares, column < COLUMNS).to(tl.float32)
        mixed += other.to(tl.float32) * tl.load(of_second + shares, column < COLUMNS).to(tl.float32)
        tl.store(output + cell, mixed, real)
        output += ROWS * COLUMNS
