"""Train an affine map to rank a position's targets through the model's head.

The future lens and its `text` baseline are both such maps, and differ in their inputs alone.

One thought shows only one of the ways that the text might have gone on. So a position's label is
its **expected targets**: each token 4 to 24 ahead is replaced by the model's own distribution for
it, over the words that would be targets there. The loss is the cross-entropy against that. Its
gradient needs only the label's mean row of the head, so a label is one vector and its total mass.

Every constant here was chosen on held-out thoughts, to prompts unlike the training prompts.
"""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from forelens.model.device import has_bfloat16, linear, packed
from forelens.model.head import VOCABULARY_CHUNK
from forelens.model.model import Model
from forelens.scoring.words import words_of
from forelens.settings import FORESIGHT_LAGS

LIKELIEST_TOKENS = 32
LEAST_MASS = 0.05

BATCH = 512
PASSES, LEAST_STEPS, MOST_STEPS = 2, 200, 2000
LEARNING_RATE = 2e-4
LENS_DECAY, TEXT_DECAY = 50, 120
# As shares of the mean variance. Whitening any harder overfits.
INPUT_RIDGE, HEAD_RIDGE = 0.3, 3
WHITENED_ON = 40_000
# A step's softmax is over this many of the commonest targets, and as many others at random.
SAMPLED = 2048
# A word that is likely everywhere is in the floor's lists too, so this much of the bias is dropped.
FREQUENCY_DISCOUNT = 0.6


class Labels(NamedTuple):
    """The expected targets of some positions."""

    rows: Tensor
    """[position, width]: their mean row of the head, at the final norm's gain."""
    mass: Tensor
    """[position]: how many are expected."""


@torch.no_grad()
def expected_targets(
    model: Model, ids: Sequence[int], last_states: Tensor, positions: range
) -> Labels:
    """`last_states` are the last block's, from the first of `positions` to the end of `ids`."""
    head, words = model.head, words_of(model.chat.vocabulary)
    logits, tokens = head.top(last_states, LIKELIEST_TOKENS)
    at = np.arange(positions.start, len(ids))
    is_target = words.would_be_new(ids, at, tokens.cpu().numpy())
    chances = logits.softmax(-1) * torch.from_numpy(is_target).to(head.device)
    distinct, which = tokens.unique(return_inverse=True)
    rows = functional.embedding_bag(
        which, head.gained_rows(distinct), per_sample_weights=chances, mode="sum"
    )

    # The state at one index predicts the token at the next.
    first = torch.tensor(positions, device=head.device) - positions.start - 1
    ends = [(first + lag).clamp(max=len(at)) for lag in (FORESIGHT_LAGS.start, FORESIGHT_LAGS.stop)]
    running = functional.pad(torch.cat([rows, chances.sum(1, keepdim=True)], 1), (0, 0, 1, 0))
    running = running.cumsum(0)
    sums = running[ends[1]] - running[ends[0]]
    return Labels(sums[:, :-1] / sums[:, -1:].clamp(min=LEAST_MASS), sums[:, -1])


class MapTrainer:
    """Trains maps for one model's head, which it whitens once."""

    def __init__(self, model: Model) -> None:
        self._head = head = model.head
        self._parts = parts = torch.arange(head.tokens, device=head.device).split(VOCABULARY_CHUNK)
        self._mean_row = _total(head.gained_rows(ids).sum(0) for ids in parts) / head.tokens
        self._covariance = _total(map(_second_moment, map(self._centred, parts))) / head.tokens
        self._whitening = _whitening(self._covariance, HEAD_RIDGE)
        self._dtype = torch.bfloat16 if has_bfloat16(head.device) else torch.float32
        whiten = self._whitening.T.contiguous()
        self._rows = torch.cat([linear(self._centred(i), whiten).to(self._dtype) for i in parts])

    @torch.no_grad()
    def train(
        self, inputs: Tensor, labels: Labels, counts: Tensor, decay: float
    ) -> tuple[Tensor, Tensor]:
        """The matrix and the bias. `counts` [token] says how often each was written as a word.

        `inputs` and `labels` may be on the CPU, and go to the head's device a batch at a time.
        """
        device, random = self._head.device, torch.Generator().manual_seed(0)
        sample = inputs[:: -(-len(inputs) // WHITENED_ON)].to(device, torch.float32)
        centre = sample.mean(0)
        whitening = _whitening(_second_moment(sample - centre) / len(sample), INPUT_RIDGE)
        whiten, whiten_label = packed(whitening.T), packed(self._whitening.T)

        counts = counts.to(device)
        by_count = counts.argsort(descending=True, stable=True)
        weight, bias = (
            torch.zeros(self._head.width, len(centre), device=device),
            self._prior(counts),
        )
        groups: list[dict] = [{"params": [weight]}, {"params": [bias], "weight_decay": 0}]
        optimiser = torch.optim.AdamW(groups, LEARNING_RATE, weight_decay=decay, fused=True)
        batches = _batches((labels.mass >= LEAST_MASS).nonzero()[:, 0], random)
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, len(batches))
        for batch in batches:
            some = linear(inputs[batch].to(centre) - centre, whiten)
            wanted = linear(labels.rows[batch].to(centre) - self._mean_row, whiten_label)
            slope = self._mean_predicted(linear(some, weight, bias), by_count, random) - wanted
            slope *= labels.mass[batch, None].to(centre).clamp(max=1) / len(batch)
            weight.grad, bias.grad = linear(slope.T.contiguous(), some.T), slope.sum(0)
            optimiser.step()
            schedule.step()

        matrix = self._whitening @ weight @ whitening.T
        return matrix, self._whitening @ bias * (1 - FREQUENCY_DISCOUNT) - matrix @ centre

    def _centred(self, ids: Tensor) -> Tensor:
        return self._head.gained_rows(ids) - self._mean_row

    def _prior(self, counts: Tensor) -> Tensor:
        """The whitened state whose logits are nearest to the words' log frequencies."""
        logits = (counts + 0.5).log()
        crossed = _total(logits[ids] @ self._centred(ids) for ids in self._parts) / len(logits)
        covariance = self._whitening.T @ self._covariance @ self._whitening
        # Whitening has made it diagonal.
        return crossed @ self._whitening / covariance.diagonal().clamp(min=1e-6)

    def _mean_predicted(self, states: Tensor, by_count: Tensor, random: torch.Generator) -> Tensor:
        """The head's mean row under a sampled softmax."""
        common, rest = by_count[:SAMPLED], by_count[SAMPLED:]
        drawn = rest[torch.randperm(len(rest), generator=random)[:SAMPLED].to(rest.device)]
        rows = self._rows[torch.cat([common, drawn])]
        offsets = rows.new_zeros(len(rows))
        offsets[SAMPLED:] = math.log(max(1, len(rest) / SAMPLED))
        chances = linear(states.to(self._dtype), rows, offsets).softmax(-1)
        return linear(chances, rows.T.contiguous()).float()


def _batches(usable: Tensor, random: torch.Generator) -> list[Tensor]:
    steps = min(max(PASSES * len(usable) // BATCH, LEAST_STEPS), MOST_STEPS)
    steps = max(steps, len(usable) // BATCH)
    passes = range(-(-steps * BATCH // len(usable)))
    order = torch.cat([usable[torch.randperm(len(usable), generator=random)] for _ in passes])
    return list(order[: steps * BATCH].split(BATCH))


def _total(parts: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, parts)


def _second_moment(rows: Tensor) -> Tensor:
    columns = rows.T.contiguous()
    return linear(columns, columns)


def _whitening(covariance: Tensor, ridge: float) -> Tensor:
    """Axes that are scaled towards equal variances, which then have a mean of 1."""
    variances, axes = torch.linalg.eigh(covariance.cpu().double())
    variances = variances.clamp(min=1e-30)
    scales = (variances + ridge * variances.mean()).rsqrt()
    return (axes * scales * (variances * scales**2).mean().rsqrt()).to(covariance)
