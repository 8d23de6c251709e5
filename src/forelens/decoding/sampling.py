"""Choose the next tokens: sample them, and guess those after them.

Sampling inverts the distribution at a random number that is fixed beforehand for each token.

Guessing is speculative decoding by lookup: a row may go on as it did where it last ended alike. A
step costs the reading of the weights plus a little for each token, so a small batch checks guesses
cheaply. A guess is kept only if it is the very token that is drawn, so the text is the same
with or without them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from forelens.model.head import Head, require_finite
from forelens.model.ranking import largest, ranked
from forelens.settings import Sampling

# These nearly always hold the top-p mass, and spare a sort of the whole vocabulary.
NUCLEUS_GUESSES = (64, 2048)
# On a CPU, logits that stay in the cache matter more than a long product.
CPU_ROWS = 60
MOST_SCREENED = 64

# The lengths of ending that are looked up, longest first.
ENDINGS = (8, 5, 3, 2, 1)
MOST_GUESSES = 8
# The first estimate of a guess's chance weighs as much as this many tries.
PRIOR_TRIES = 20
# How many guesses cost as much as a step's fixed part, which is mostly reading the weights.
FREE_TOKENS = {"cpu": 4, "cuda": 128}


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


class Guess(NamedTuple):
    """A token that may come next."""

    token: int
    matched: int
    """The length of the ending that it followed before."""


class Guesser:
    """Learns how often a guess is right, by the length of its match, and offers those that pay."""

    def __init__(self, device_type: str) -> None:
        self._free = FREE_TOKENS.get(device_type, FREE_TOKENS["cpu"])
        self._right = {matched: PRIOR_TRIES * matched / (matched + 4) for matched in ENDINGS}
        self._tried = dict.fromkeys(ENDINGS, PRIOR_TRIES)

    def guesses(self, texts: Sequence[Callable[[], str]], rows: int) -> list[list[Guess]]:
        """For each text, those likely enough to be worth their place in a step of `rows` rows.

        A text has one character for each token, and is made only if a guess could pay.
        """
        # A guess costs one token, and a right one saves a token's share of a step.
        least_chance = rows / (rows + self._free)
        paying = [size for size in ENDINGS if self._chance(size) > least_chance]
        if not paying:
            return [[] for _ in texts]
        sizes = [size for size in ENDINGS if size >= min(paying)]
        return [self._following(text(), sizes, least_chance) for text in texts]

    def learn(self, guesses: Sequence[Guess], right: int) -> None:
        for number, guess in enumerate(guesses[: right + 1]):
            self._tried[guess.matched] += 1
            self._right[guess.matched] += number < right

    def _chance(self, matched: int) -> float:
        return self._right[matched] / self._tried[matched]

    def _following(self, text: str, sizes: Sequence[int], least_chance: float) -> list[Guess]:
        chance = 1.0
        found: list[Guess] = []
        while len(found) < MOST_GUESSES:
            matched, place = _earlier_ending(text, sizes)
            if not matched or (chance := chance * self._chance(matched)) <= least_chance:
                break
            text += text[place + matched]
            found.append(Guess(ord(text[-1]), matched))
        return found


def _earlier_ending(text: str, sizes: Sequence[int]) -> tuple[int, int]:
    """The first size of ending that came earlier in the text too, and where it last did; or 0."""
    for size in sizes:
        if (place := text.rfind(text[-size:], 0, -1)) >= 0:
            return size, place
    return 0, 0
