"""Draw tokens by inverting the distribution at one given random number for each row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from forelens.models.head import Head, largest, ranked, require_finite
from forelens.study import Sampling

# These nearly always hold the top-p mass, and spare a sort of the whole vocabulary.
NUCLEUS_GUESSES = (64, 2048)
# On a CPU, logits that stay in the cache matter more than a long product.
CPU_ROWS = 60
MOST_SCREENED = 64


def draw(head: Head, normed: Tensor, uniforms: Sequence[float], sampling: Sampling) -> list[int]:
    """The next token of each row, from the output of the model's final norm."""
    numbers = torch.tensor(uniforms, device=head.device)
    kept = sampling.top_k if sampling.temperature else 1
    if head.device.type == "cpu" and 0 < kept <= MOST_SCREENED:
        logits, ids = head.best(normed, kept)
        return ids.gather(1, sample(logits, numbers, sampling)[:, None])[:, 0].tolist()
    parts = -(-len(normed) // CPU_ROWS) if head.device.type == "cpu" else 1
    chunks = zip(normed.chunk(parts), numbers.chunk(parts), strict=True)
    drawn = [sample(head.next_token_logits(rows), some, sampling) for rows, some in chunks]
    return torch.cat(drawn).tolist()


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
        best, ids = ranked(*largest(logits, sampling.top_k), sampling.top_k)
        return (best / sampling.temperature).softmax(-1), ids
    if sampling.top_p < 1:
        shift = logits.amax(-1, keepdim=True) / -sampling.temperature

        def unnormalised(some: Tensor) -> Tensor:
            return torch.add(shift, some, alpha=1 / sampling.temperature).exp_()

        total = unnormalised(logits).sum(-1, keepdim=True)
        for size in NUCLEUS_GUESSES:
            best, ids = ranked(*largest(logits, size), size)
            weights = unnormalised(best) / total
            if (weights.sum(-1) > sampling.top_p).all():
                return weights, ids
    weights = (logits / sampling.temperature).softmax(-1)
    if sampling.top_p == 1:
        return weights, torch.arange(logits.shape[1], device=logits.device).expand_as(weights)
    return weights.sort(dim=-1, descending=True, stable=True)
