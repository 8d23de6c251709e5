"""Paged attention by its formula. On a CPU, it stands in for the Triton kernel."""

import pytest
import torch

pytest.importorskip("triton", reason="needs Triton, which is built for Linux only")

from forelens.decoding.triton_attention import TritonStep, paged_attention

__all__ = ["TritonStep", "plain_attention"]


def plain_attention(queries, keys, values, positions, table, scaling, window, softcap, sinks):
    group = queries.shape[1] // keys.shape[1]
    keys, values = (
        pages[table].transpose(1, 2).flatten(2, 3).repeat_interleave(group, 1).float()
        for pages in (keys.mT, values)
    )
    scores = torch.einsum("thw,thkw->thk", queries.float(), keys) * scaling
    scores = torch.tanh(scores / softcap) * softcap if softcap else scores
    distance = positions[:, None, None] - torch.arange(keys.shape[2], device=keys.device)
    scores = scores.masked_fill((distance < 0) | (distance >= (window or 2**30)), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None].expand(len(scores), -1, 1)], -1)
    weights = scores.softmax(-1)[..., : keys.shape[2]]
    return torch.einsum("thk,thkw->thw", weights, values).to(queries.dtype)


paged_attention.register_kernel("cpu", plain_attention)
