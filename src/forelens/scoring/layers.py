"""The held-out choice of each lens's layers."""

from collections.abc import Mapping, Sequence

import numpy as np

from forelens.runs.manifest import Manifest
from forelens.scoring.intervals import question_mean
from forelens.scoring.measures import FORESIGHT, RAW_AT_24, Measure
from forelens.scoring.outcomes import Outcomes
from forelens.scoring.readouts import Readout

ChosenLayers = dict[str, dict[str, int]]


def shared_layers(manifest: Manifest) -> list[int]:
    """The layers that every lens has, without the last block, which is the `output` baseline."""
    inner = set(range(manifest.model.blocks - 1))
    return sorted(inner.intersection(*(lens.layers for lens in manifest.lenses)))


def choose_layers(
    manifest: Manifest, names: Sequence[Readout], select: Mapping[Measure, Outcomes]
) -> ChosenLayers:
    """Each lens's best layer for each family of metrics, judged on the `select` half."""
    merits = {
        RAW_AT_24.family: question_mean(select[RAW_AT_24].value),
        FORESIGHT.family: question_mean(select[FORESIGHT].lift),
    }
    chosen = {}
    for lens in manifest.lenses:
        inner = [layer for layer in lens.layers if layer < manifest.model.blocks - 1]
        layers = shared_layers(manifest) or sorted(inner or lens.layers)
        columns = [names.index(Readout(lens.name, layer)) for layer in layers]
        chosen[lens.name] = {
            family: _best(layers, merit[columns]) for family, merit in merits.items()
        }
    return chosen


def chosen_readouts(names: Sequence[Readout], chosen: ChosenLayers, family: str) -> list[Readout]:
    """Each lens at its chosen layer, and the baselines."""
    return [r for r in names if r.lens not in chosen or r.layer == chosen[r.lens][family]]


def _best(layers: list[int], merits: np.ndarray) -> int:
    if np.isnan(merits).all():
        return layers[-1]
    # Ties go to the earliest layer, and not to whichever rounding favours.
    return layers[np.argmax(merits.round(12))]
