"""The published metrics, which follow one top token by its id.

    raw        the top token is in x[t+1..t+H]
    skip_next  it is in x[t+2..t+H]
    not_next   it is in x[t+2..t+H], and is not x[t+1]

The floor puts each donor's top token in its place. All metrics at all horizons follow from a
token's **fate**: whether it is x[t+1], and the shortest horizon within which it comes after that.
So each top token is looked up once, and only the fates are counted.
"""

from collections.abc import Sequence

import numpy as np

from forelens.scoring.arrays import ratio
from forelens.scoring.material.readouts import Readouts
from forelens.scoring.material.sites import Sites, Span
from forelens.scoring.measures import PUBLISHED_METRICS, Measure
from forelens.scoring.metrics.outcomes import Outcomes, deviation_scale


def published_outcomes(
    sites: Sites, readouts: Readouts, donors: np.ndarray, block: Span, horizons: Sequence[int]
) -> dict[Measure, Outcomes]:
    measures = [Measure(metric, horizon) for metric in PUBLISHED_METRICS for horizon in horizons]
    is_hit = _hit_table(horizons)  # [measure, fate]
    questions, slots = len(block.questions), donors.shape[1]
    # [question, source, measure, readout], where the question itself comes before its donors.
    hits = np.zeros((questions, 1 + slots, len(measures), len(readouts.names)))
    positions, lenders = np.zeros((2, questions), int)
    for row, question in enumerate(block.questions):
        own = sites.span(range(question, question + 1)).sites
        positions[row], lenders[row] = len(own), np.count_nonzero(donors[own[0]] >= 0)
        sources = np.column_stack([own, donors[own, : lenders[row]]])
        fates = _fates(sites, own, readouts.top_token[sources], horizons)
        hits[row, : 1 + lenders[row]] = is_hit @ _count(fates, is_hit.shape[1])

    # Dividing whole counts once keeps the lift of a constant readout at exactly 0.
    value = hits[:, 0] / positions[:, None, None]
    floor = ratio(hits[:, 1:].sum(axis=1), (positions * lenders)[:, None, None])
    scale = (np.arange(slots) < lenders[:, None]) * (deviation_scale(lenders) / positions)[:, None]
    deviations = hits[:, 1:]
    deviations -= (floor * positions[:, None, None])[:, None]
    deviations *= scale[:, :, None, None]
    return {
        measure: Outcomes(value[:, m], floor[:, m], deviations[:, :, m], positions, positions)
        for m, measure in enumerate(measures)
    }


def _hit_table(horizons: Sequence[int]) -> np.ndarray:
    """A fate is 2 * (the index of that shortest horizon, or one past the last) + (is x[t+1])."""
    shortest, is_next = np.divmod(np.arange(2 * (len(horizons) + 1)), 2)
    later = shortest <= np.arange(len(horizons))[:, None]
    return np.concatenate([later | (is_next == 1), later, later & (is_next == 0)]).astype(float)


def _fates(sites: Sites, own: np.ndarray, top: np.ndarray, horizons: Sequence[int]) -> np.ndarray:
    """The fate of each of `top[site, source, readout]` in the future of its site."""
    lags = range(1, horizons[-1] + 1)
    tokens, future = np.unique(sites.future(own, lags), return_inverse=True)
    # Column 0 stands for every token that is in none of these futures.
    column = np.zeros(len(sites.words.of_token), np.int32)
    column[tokens] = np.arange(1, len(tokens) + 1)
    row = np.arange(len(own))[:, None] * (len(tokens) + 1)
    cells = row + future.reshape(len(own), -1) + 1

    table = np.full(len(own) * (len(tokens) + 1), 2 * len(horizons))
    later = 2 * np.searchsorted(horizons, np.arange(2, lags.stop))
    np.minimum.at(table, cells[:, 1:].ravel(), np.tile(later, len(own)))
    table[cells[:, 0]] += 1
    return table.take(row[:, :, None] + column.take(top))


def _count(fates: np.ndarray, possible: int) -> np.ndarray:
    """[source, fate, readout]: how often each fate occurs in `fates[site, source, readout]`."""
    _, sources, readouts = fates.shape
    first_bin = np.arange(sources)[:, None] * possible * readouts + np.arange(readouts)
    bins = (fates * readouts + first_bin).ravel()
    counts = np.bincount(bins, minlength=sources * possible * readouts)
    return counts.reshape(sources, possible, readouts).astype(float)
