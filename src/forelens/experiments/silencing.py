"""Remove, at every step, the words that the state holds but is not about to write.

At each layer, a row's state is read through its lens, and the span of its top 10 tokens' directions
is projected out. Words among the unedited twin's top 10 next tokens are spared, in every spelling.
A `random` row works out what the Jacobian lens would remove from it, and moves as far in a random
direction of its own instead.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from forelens.experiments.design import random_direction
from forelens.lenses.directions import directions
from forelens.lenses.interface import Lens, transported
from forelens.models.anatomy import StateHook
from forelens.models.model import Model
from forelens.scoring.experiments.estimates import JACOBIAN, LOGIT, RANDOM
from forelens.study import TOP_K

# Keeps the projection defined where directions are spared, or are copies of one another.
RIDGE = 1e-5


class Silencer:
    """A `LiveEdit`. Each job has its label in `labels`, and its seed in `seeds`."""

    def __init__(
        self,
        model: Model,
        lenses: Mapping[str, Lens],
        layers: Sequence[int],
        word_of: np.ndarray,
        labels: Sequence[str],
        seeds: Sequence[int],
    ) -> None:
        self.layers = layers
        self._model, self._lenses, self._labels = model, lenses, labels
        device = model.head.device
        self._word_of = torch.tensor(word_of, device=device)
        self._random = torch.stack([random_direction(s, model.width) for s in seeds]).to(device)
        self._is_random = torch.tensor([label == RANDOM for label in labels], device=device)

    def label(self, job: int) -> str:
        return f"{self._labels[job]} at {list(self.layers)}"

    def step(self, jobs: Sequence[int], twin: Tensor) -> StateHook:
        spared = self._word_of[self._model.head.best(twin, TOP_K)[1]]
        random, is_random = self._random[list(jobs)], self._is_random[list(jobs), None]
        rows_of: dict[str, list[int]] = {}
        for row, job in enumerate(jobs):
            rows_of.setdefault(LOGIT if self._labels[job] == LOGIT else JACOBIAN, []).append(row)

        def hook(layer: int, states: Tensor) -> Tensor:
            held = states.flatten(0, 1).to(random.device, torch.float32)
            silent = torch.empty_like(held)
            for name, rows in rows_of.items():
                silent[rows] = self._silent(self._lenses[name], layer, held[rows], spared[rows])
            silent = torch.where(is_random, silent.norm(dim=-1, keepdim=True) * random, silent)
            return (held - silent).to(states).view_as(states)

        return hook

    def _silent(self, lens: Lens, layer: int, states: Tensor, spared: Tensor) -> Tensor:
        _, tokens = self._model.head.top(transported(lens, states, layer), TOP_K)
        unspoken = (self._word_of[tokens][:, :, None] != spared[:, None]).all(-1)
        return projection(
            states, directions(self._model, lens, tokens, layer) * unspoken[..., None]
        )


def projection(states: Tensor, spans: Tensor) -> Tensor:
    """The part of each state [row, width] in its own span [row, rank, width] of unit or 0 rows."""
    gram = spans @ spans.mT + RIDGE * torch.eye(spans.shape[1], device=spans.device)
    return (torch.linalg.solve(gram, spans @ states[:, :, None]) * spans).sum(1)
