"""A trial's edit and its controls, at each dose: the branches of one job.

| Direction | remove                         | plant               | swap                          |
|-----------|--------------------------------|---------------------|-------------------------------|
| jacobian  | project the word out           | add it              | exchange the two entities     |
| logit     | the same, with the logit lens's directions                                           |
| unrelated | subtract another word as far   | add another word    | exchange with another word    |
| random    | move as far as `jacobian` does, at each layer and position, in a random direction    |

Projecting out a word that isn't there would change next to nothing, and so be no control. The
random direction is the same in all layers, as a word's own directions are much alike.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from forelens.experiments.design import random_direction
from forelens.experiments.trials import Trial
from forelens.lenses.directions import directions
from forelens.lenses.interface import Lens
from forelens.models.edits import Edit, Vectors
from forelens.models.model import Model
from forelens.scoring.experiments.estimates import JACOBIAN, LOGIT, NONE, RANDOM, UNRELATED
from forelens.scoring.experiments.trials import PLANT, REMOVE, SWAP

DOSES = {REMOVE: [0.5, 1.0], PLANT: [0.5, 1.0, 2.0], SWAP: [0.5, 1.0, 2.0]}
"""The share that is removed or swapped; what is planted, in median norms over the whole band."""


class Arm(NamedTuple):
    direction: str
    dose: float


def arms_of(experiment: str) -> list[Arm]:
    """No edit, an edit of dose 0, and then each direction at each dose."""
    order = (JACOBIAN, LOGIT, UNRELATED, RANDOM)
    dosed = [Arm(direction, dose) for direction in order for dose in DOSES[experiment]]
    return [Arm(NONE, 0.0), Arm(JACOBIAN, 0.0), *dosed]


def word_vectors(
    model: Model, lens: Lens, tokens: Sequence[int], layers: Sequence[int]
) -> dict[int, dict[int, Tensor]]:
    """Each token's direction at each layer."""
    found = {layer: directions(model, lens, torch.tensor(tokens), layer).cpu() for layer in layers}
    return {t: {layer: found[layer][row] for layer in layers} for row, t in enumerate(tokens)}


def dosed_vectors(vectors: Vectors, norms: Mapping[int, float], dose: float) -> Vectors:
    """What to add. Additions build up from layer to layer, so the layers share the dose."""
    return {layer: dose / len(norms) * norm * vectors[layer] for layer, norm in norms.items()}


class Arms:
    """Makes the edits of `trials`. `norms` has each layer of the band, with its median norm."""

    def __init__(
        self,
        model: Model,
        lenses: Mapping[str, Lens],
        norms: Mapping[int, float],
        trials: Sequence[Trial],
    ) -> None:
        words = {word for t in trials for word in (t.token, t.unrelated, t.middle)}
        tokens = sorted(word for word in words if word is not None)
        self._width, self._norms = model.width, norms
        self._vectors = {
            name: word_vectors(model, lenses[name], tokens, list(norms))
            for name in (JACOBIAN, LOGIT)
        }

    def edits(self, trial: Trial) -> list[Edit | None]:
        """In the order of `arms_of`."""
        return [self._edit(trial, *arm) for arm in arms_of(trial.experiment)]

    def _edit(self, trial: Trial, direction: str, dose: float) -> Edit | None:
        if direction == NONE:
            return None
        at, leader = trial.positions, arms_of(trial.experiment).index(Arm(JACOBIAN, dose))
        if direction == RANDOM:
            vector = random_direction(trial.seed, self._width)
            return Edit.matching(leader, dict.fromkeys(self._norms, vector), at)
        vectors = self._vectors[LOGIT if direction == LOGIT else JACOBIAN]
        word = vectors[trial.unrelated if direction == UNRELATED else trial.token]
        if trial.middle is not None:
            return Edit.swap(vectors[trial.middle], word, at, dose)
        if trial.experiment == PLANT:
            return Edit.add(dosed_vectors(word, self._norms, dose), at)
        if direction == UNRELATED:
            return Edit.matching(leader, {layer: -each for layer, each in word.items()}, at)
        return Edit.remove(word, at, dose)
