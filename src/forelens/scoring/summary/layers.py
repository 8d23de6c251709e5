"""The held-out choice of each lens's layers."""

from collections.abc import Sequence

import pandas as pd

from forelens.names import ALL_KINDS, SELECT
from forelens.runs.manifest import Manifest
from forelens.scoring.material.readouts import Readout
from forelens.scoring.measures import FAMILY_OF, FORESIGHT, RAW_AT_24

_MERITS = {RAW_AT_24: "value", FORESIGHT: "lift"}

ChosenLayers = dict[str, dict[str, int]]


def shared_layers(manifest: Manifest) -> list[int]:
    """The layers that every lens has, without the last block, which is the `output` baseline."""
    inner = set(range(manifest.model.blocks - 1))
    return sorted(inner.intersection(*(lens.layers for lens in manifest.lenses)))


def choose_layers(manifest: Manifest, scores: pd.DataFrame) -> ChosenLayers:
    """Each lens's best layer for each family of metrics, judged on the `select` half."""
    select = scores[(scores["split"] == SELECT) & (scores["kind"] == ALL_KINDS)]
    chosen = {}
    for lens in manifest.lenses:
        inner = [layer for layer in lens.layers if layer < manifest.model.blocks - 1]
        layers = shared_layers(manifest) or inner or lens.layers
        rows = select[(select["lens"] == lens.name) & select["layer"].isin(layers)]
        chosen[lens.name] = {
            measure.family: _best(measure.rows(rows).set_index("layer")[merit])
            for measure, merit in _MERITS.items()
        }
    return chosen


def is_chosen(scores: pd.DataFrame, chosen: ChosenLayers) -> pd.Series:
    """Which rows are a baseline's, or at the layer chosen for their lens and metric."""
    marked = ~scores["lens"].isin(chosen)
    family = scores["metric"].map(FAMILY_OF)
    for lens, layers in chosen.items():
        marked |= (scores["lens"] == lens) & (scores["layer"] == family.map(layers))
    return marked.astype(bool)


def chosen_readouts(names: Sequence[Readout], chosen: ChosenLayers, family: str) -> list[Readout]:
    """Each lens at its chosen layer, and the baselines."""
    return [r for r in names if r.lens not in chosen or r.layer == chosen[r.lens][family]]


def _best(merit_by_layer: pd.Series) -> int:
    if merit_by_layer.isna().all():
        return int(merit_by_layer.index.max())
    # Ties go to the earliest layer, and not to whichever rounding favours.
    return int(merit_by_layer.round(12).idxmax())
