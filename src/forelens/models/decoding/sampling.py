"""Draw tokens by inverting the distribution at one given random number for each row."""

import torch
from torch import Tensor

from forelens.models.head import largest, require_finite
from forelens.study import Sampling

# Nearly always holds the top-p mass, and spares a sort of the whole vocabulary.
NUCLEUS_GUESS = 512


def sample(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> Tensor:
    """Token ids [row], after temperature, then top-k, then top-p."""
    if sampling.temperature == 0:
        best, ids = logits.max(-1)
        require_finite(best)
        return ids
    weights, ids = _candidates(logits, sampling)
    mass = weights.cumsum(-1)
    require_finite(mass[:, -1])
    # The token that takes the mass to top_p is the last one kept.
    last = (mass < sampling.top_p).sum(-1, keepdim=True).clamp(max=mass.shape[1] - 1)
    chosen = (mass <= uniforms[:, None] * mass.gather(1, last)).sum(-1, keepdim=True)
    return ids.gather(1, torch.minimum(chosen, last)).squeeze(1)


def _candidates(logits: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Probabilities and ids, from the likeliest down wherever top-k or top-p applies."""
    if sampling.top_k:
        best, ids = largest(logits, sampling.top_k)
        return (best / sampling.temperature).softmax(-1), ids
    weights = (logits / sampling.temperature).softmax(-1)
    if sampling.top_p == 1:
        return weights, torch.arange(logits.shape[1], device=logits.device).expand_as(weights)
    best, ids = largest(weights, NUCLEUS_GUESS)
    if (best.sum(-1) > sampling.top_p).all():
        return best, ids
    return weights.sort(dim=-1, descending=True, stable=True)
