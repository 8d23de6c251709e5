"""A prompt's Jacobians by formula, for pre-norm blocks with gated MLPs.

The gradient G [position, row, width] is carried back block by block.
With as many rows as the model is wide, it is cheaper to form the MLP's Jacobian at each position,

    A = W_down · (diag(act(gate)) · W_up + diag(up · act'(gate)) · W_gate) · N,    G += G · A,

than to push G through its three matrices: 8d³ operations a position in place of 18d³. N is the RMS
norm's Jacobian, diag(gain) · (I − n nᵀ / d) / rms for the normalised input n. Attention's backward
pass is four batched products over the model's own attention weights, so its mask is the model's.
Positions before 16 pass no gradient to later ones, and are dropped.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forelens.model.anatomy import Anatomy
from forelens.model.device import linear, packed, rows_that_fit
from forelens.model.kernels import mixtures
from forelens.settings import FIRST_POSITION

KEPT = slice(FIRST_POSITION, None)
# On a CPU, temporaries that outgrow the cache cost more than the arithmetic.
CPU_CHUNK_BYTES = 16 * 2**20


class Activations(NamedTuple):
    """What one block computed, at every position."""

    entering: Tensor
    midway: Tensor
    attention: Tensor  # [head, target, source]
    attended: Tensor  # [position, head · head width]
    rotation: tuple[Tensor, Tensor]


@torch.no_grad()
def fast_route(
    anatomy: Anatomy, ids: Tensor, cotangents: Tensor, lowest: int
) -> Iterator[tuple[int, Tensor]]:
    with _recording(anatomy) as recorded:
        anatomy.decoder(input_ids=ids, use_cache=False)
    gradient = cotangents.repeat(ids.shape[1] - FIRST_POSITION, 1, 1)
    for layer in range(len(anatomy.blocks) - 1, lowest, -1):
        block, seen = anatomy.blocks[layer], Activations(**recorded[layer])
        gradient = gradient.to(seen.entering.device)
        _through_mlp(gradient, block, seen.midway[KEPT])
        _through_attention(gradient, block, seen)
        yield layer - 1, _mean(gradient)


def _mean(gradient: Tensor) -> Tensor:
    if gradient.is_cpu:  # There, one mean in fp32 would first copy the whole gradient.
        return reduce(torch.add, (rows.float() for rows in gradient)) / len(gradient)
    return gradient.mean(0, dtype=torch.float32)


@contextmanager
def _recording(anatomy: Anatomy) -> Iterator[list[dict[str, Any]]]:
    def on_input(seen: dict[str, Any], name: str, _module: Any, inputs: Any) -> None:
        seen[name] = inputs[0][0]

    def on_attention(seen: dict[str, Any], _module: Any, _args: Any, named: Any, out: Any) -> None:
        seen["attention"] = out[1][0]
        seen["rotation"] = tuple(part[0] for part in named["position_embeddings"])

    recorded: list[dict[str, Any]] = [{} for _ in anatomy.blocks]
    with ExitStack() as hooks:
        block: Any
        for block, seen in zip(anatomy.blocks, recorded, strict=True):
            for name, module in (
                ("entering", block.input_layernorm),
                ("midway", block.post_attention_layernorm),
                ("attended", block.self_attn.o_proj),
            ):
                hooks.enter_context(module.register_forward_pre_hook(partial(on_input, seen, name)))
            hook = partial(on_attention, seen)
            hooks.enter_context(block.self_attn.register_forward_hook(hook, with_kwargs=True))
        yield recorded


def _through_mlp(gradient: Tensor, block: Any, inputs: Tensor) -> None:
    mlp, norm = block.mlp, block.post_attention_layernorm
    normed = norm(inputs)
    gate, up = mlp.gate_proj(normed).float(), mlp.up_proj(normed).float()
    with torch.enable_grad():
        activated = mlp.act_fn(gate.requires_grad_())
        (slope,) = torch.autograd.grad(activated.sum(), gate)
    unit, inverse_rms = _normalised(norm, inputs)
    of_up, of_gate = ((part * inverse_rms).to(inputs.dtype) for part in (activated, up * slope))
    up_weight, gate_weight = (
        (projection.weight * norm.weight).T.contiguous()
        for projection in (mlp.up_proj, mlp.gate_proj)
    )
    down_weight = packed(mlp.down_proj.weight)
    unit = unit.to(inputs.dtype)
    # A · n for every position at once, so that N's rank-one part costs no pass of its own.
    along = linear(of_up * (unit @ up_weight) + of_gate * (unit @ gate_weight), down_weight)
    at_once = 1 if gradient.is_cpu else rows_that_fit(gradient.device, 3 * up_weight.nbytes, 8)
    for first in range(0, len(gradient), at_once):
        some = slice(first, first + at_once)
        mixed = mixtures(up_weight, gate_weight, of_up[some], of_gate[some])
        transposed = linear(mixed, down_weight)
        transposed.addcmul_(unit[some, :, None], along[some, None], value=-1 / unit.shape[1])
        for rows, matrix in zip(gradient[some], transposed, strict=True):
            rows += linear(rows, matrix)


def _through_attention(gradient: Tensor, block: Any, seen: Activations) -> None:
    """Carry the gradient back through a block's attention, in place.

    Subscripts: t target, s source, k key head, g head in its group, c row of G, e head width.
    """
    attention, norm = block.self_attn, block.input_layernorm
    dtype, (positions, _, width) = gradient.dtype, gradient.shape
    normed, size = norm(seen.entering), attention.head_dim
    queries, query_jacobian = _rotated(attention, "q", normed, seen.rotation)
    keys, key_jacobian = _rotated(attention, "k", normed, seen.rotation)
    values = attention.v_proj(normed).float().unflatten(1, (-1, size)).transpose(0, 1)
    heads, key_heads = len(queries), len(keys)
    weights = seen.attention[:, KEPT].unflatten(0, (key_heads, -1))  # [k, g, t, s]

    # How the score of (t, s) moves the head's output at t: weight · (value − output).
    attended = seen.attended[KEPT].float().view(positions, key_heads, -1, size).permute(1, 2, 0, 3)
    pull = values[:, None, None] - attended[:, :, :, None]  # [k, g, t, s, e]
    pull *= weights[..., None] * attention.scaling
    # A query meets every earlier key, those of the dropped positions too.
    to_query = (pull.mT @ keys[:, None, None]).flatten(0, 1) @ query_jacobian[:, KEPT]
    to_query, pull = to_query.flatten(0, 1).to(dtype), pull[:, :, :, KEPT].flatten(0, 2).to(dtype)
    queries = queries[:, KEPT].reshape(key_heads, -1, size).to(dtype)  # [k, (g t), e]
    weights = weights[..., KEPT].flatten(1, 2).mT  # [k, s, (g t)]
    key_jacobian = key_jacobian[:, KEPT].flatten(0, 1).to(dtype)

    unit, inverse_rms = (part.to(dtype)[KEPT, None] for part in _normalised(norm, seen.entering))
    projections = (attention.q_proj, attention.k_proj, attention.v_proj)
    in_weight = packed((torch.cat([each.weight for each in projections]) * norm.weight).T)
    out_weight = packed(attention.o_proj.weight.T)
    for rows in gradient.split(_rows_at_once(gradient, heads), dim=1):
        count = rows.shape[1]
        outputs = linear(rows.contiguous(), out_weight).view(positions, count, heads, size)
        outputs = outputs.permute(2, 0, 1, 3).reshape(-1, count, size)  # [(k g t), c, e]
        scores = pull @ (outputs.mT.contiguous() if outputs.is_cpu else outputs.mT)
        scores = scores.view(key_heads, -1, positions * count)  # [k, (g t), (s c)]
        by_head = (
            outputs @ to_query,
            (scores.mT @ queries).view(-1, count, size) @ key_jacobian,
            weights @ outputs.view(key_heads, -1, count * size),
        )
        joined = [part.view(-1, positions, count, size).permute(1, 2, 0, 3) for part in by_head]
        change = linear(torch.cat(joined, 2).flatten(2), in_weight)
        change.addcmul_(change @ unit.mT, unit, value=-1 / width)
        rows.addcmul_(change, inverse_rms)


def _rotated(
    attention: Any, role: str, normed: Tensor, rotation: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    """Queries or keys [head, position, e], and their Jacobian [head, position, e, e].

    The Jacobian is with respect to the projection's output: through the head's norm, if there is
    one, and the rotation.
    """
    size = attention.head_dim
    projected = getattr(attention, f"{role}_proj")(normed)
    vectors = projected.float().unflatten(1, (-1, size)).transpose(0, 1)
    identity = torch.eye(size, device=vectors.device)
    jacobian = identity.expand(*vectors.shape, size)
    if (norm := getattr(attention, f"{role}_norm", None)) is not None:
        unit, inverse_rms = _normalised(norm, vectors)
        tangent = identity - unit[..., :, None] * unit[..., None, :] / size
        jacobian = norm.weight[:, None] * tangent * inverse_rms[..., None]
        vectors = norm.weight * unit
    if not getattr(attention, "use_rope", True):
        return vectors, jacobian
    cosine, sine = (part.float()[:, :, None] for part in rotation)
    quarter_turn = torch.cat([-identity[size // 2 :], identity[: size // 2]])
    turn = cosine * identity + sine * quarter_turn
    return (turn @ vectors[..., None]).squeeze(-1), turn @ jacobian


def _normalised(norm: Any, inputs: Tensor) -> tuple[Tensor, Tensor]:
    inputs = inputs.float()
    inverse_rms = torch.rsqrt(inputs.square().mean(-1, keepdim=True) + norm.variance_epsilon)
    return inputs * inverse_rms, inverse_rms


def _rows_at_once(gradient: Tensor, heads: int) -> int:
    positions, _, width = gradient.shape
    bytes_each = positions * max(heads * positions, width) * gradient.itemsize
    if gradient.is_cpu:
        rows = CPU_CHUNK_BYTES // bytes_each
    else:
        rows = rows_that_fit(gradient.device, 8 * bytes_each, most=1024, share=0.5)
    # The quickest kernels on every device need rows that are aligned in memory.
    return max(16, rows // 16 * 16)
