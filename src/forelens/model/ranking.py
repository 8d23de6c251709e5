"""The best entries of each row of scores: the best tokens, or the best words."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# numpy selects five times as fast as torch does on one thread, but never uses another.
MOST_THREADS_FOR_NUMPY = 4


class Ranking(NamedTuple):
    """Both are [row, rank], best first."""

    scores: Tensor
    ids: Tensor


def largest(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `k` largest scores and their ids, in no order.

    Only the groups of tokens that have the `k` largest maxima are searched.
    """
    rows, tokens = scores.shape
    # Both searches are then about as long. A group is strided, so that maxima are vectorised.
    size = 2 ** int(math.log2(max(1, tokens / k)) / 2 + 0.2)
    if size < 4:
        ids = _indices_of_largest(scores, min(k, tokens))
        return scores.gather(1, ids), ids
    groups = tokens // size
    whole = groups * size
    maxima = scores[:, :whole].unflatten(1, (size, groups)).amax(1)
    members = torch.arange(0, whole, groups, device=scores.device)
    ids = (_indices_of_largest(maxima, k)[:, None] + members[:, None]).flatten(1)
    if whole < tokens:
        rest = torch.arange(whole, tokens, device=scores.device)
        ids = torch.cat([ids, rest.expand(rows, -1)], 1)
    searched = scores.gather(1, ids)
    best = _indices_of_largest(searched, k)
    return searched.gather(1, best), ids.gather(1, best)


def _indices_of_largest(scores: Tensor, k: int) -> Tensor:
    if scores.is_cpu and torch.get_num_threads() <= MOST_THREADS_FOR_NUMPY:
        return torch.from_numpy(np.argpartition(scores.detach().float().numpy(), -k, 1)[:, -k:])
    return scores.topk(k, sorted=False).indices


def ranked(scores: Tensor, ids: Tensor, k: int) -> Ranking:
    """The best `k` of these candidates, with ties going to the lower id."""
    ids, by_id = ids.sort(-1)
    return _by_score(scores.gather(1, by_id), ids, k)


def ranked_distinct(scores: Tensor, ids: Tensor, k: int) -> Ranking:
    """`ranked` where an id may repeat, and counts at its best. Missing ranks score −∞."""
    ids, by_id = ids.sort(-1)
    place = (ids.diff(dim=1, prepend=ids[:, :1]) > 0).cumsum(1)
    best = torch.full_like(scores, -torch.inf)
    best.scatter_reduce_(1, place, scores.gather(1, by_id), "amax")
    return _by_score(best, torch.zeros_like(ids).scatter_(1, place, ids), k)


def _by_score(scores: Tensor, ids: Tensor, k: int) -> Ranking:
    scores, order = scores.sort(dim=-1, descending=True, stable=True)
    return Ranking(scores[:, :k], ids.gather(1, order[:, :k]))
