"""The metrics. Each gives every question a value and a floor, for every readout.

`METRICS`, at the end, has a row for each. A row is all that the tables, verdicts and charts need.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from forelens.scoring.intervals import Interval, mean_intervals, question_mean, ratio
from forelens.scoring.positions import (
    DonorGroups,
    ReadPositions,
    Span,
    earlier_in_trace,
    other_questions,
    paired_keys,
)
from forelens.scoring.readouts import Readouts
from forelens.settings import FORESIGHT_LAGS, Study

# The word lists of this many positions stay in the cache.
LOOKED_UP_AT_ONCE = 64


class Measure(NamedTuple):
    """A metric at a horizon."""

    metric: str
    horizon: int

    @property
    def family(self) -> str:
        return METRICS[self.metric].family

    @property
    def phrase(self) -> str:
        """As a sentence names it."""
        at_one_horizon = METRICS[self.metric].verdict is not None
        return self.metric if at_one_horizon else f"{self.metric} at horizon {self.horizon}"

    def rows(self, table: pd.DataFrame) -> pd.DataFrame:
        """Its rows, of a table with `metric` and `horizon`."""
        return table[(table["metric"] == self.metric) & (table["horizon"] == self.horizon)]


FORESIGHT = Measure("foresight", FORESIGHT_LAGS[-1])
TIMING = Measure("timing", FORESIGHT_LAGS[-1])
RAW_AT_24 = Measure("raw", 24)


def margins(study: Study) -> dict[str, float]:
    """For each family of metrics, the size below which an effect is called small."""
    return {"published": study.published_margin, "foresight": study.margin, "timing": study.margin}


def headline_measures(horizons: Sequence[int]) -> list[Measure]:
    """The measures on which verdicts compare lenses."""
    nearest = min(horizons, key=lambda horizon: abs(horizon - RAW_AT_24.horizon))
    return [FORESIGHT, Measure("raw", nearest), Measure("skip_next", max(horizons))]


@dataclass(frozen=True)
class Outcomes:
    """One measure's result for each question: means over its positions, or NaN if it has none.

    Hits are sparse and skewed, so a few questions can look alike by luck, and a plain t interval is
    then too narrow. If a readout knew nothing, a question's own score would be one more draw like
    its k donors' scores, and its lift would have their variance times 1 + 1/k. That is its **donor
    variance**. The variance of the lifts is taken to be at least its mean over questions.
    """

    value: np.ndarray  # [question, readout]
    floor: np.ndarray  # [question, readout]
    deviations: np.ndarray  # [question, donor, readout]
    """Each donor's score minus the floor, times `deviation_scale`."""
    positions: np.ndarray  # [question]
    targets: np.ndarray  # [question]
    """The chances of a hit: target words, or positions for a metric that has no words."""

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    @property
    def lift(self) -> np.ndarray:
        return self.value - self.floor

    @property
    def donor_variance(self) -> np.ndarray:
        variance = np.einsum("qdr,qdr->qr", self.deviations, self.deviations)
        return np.where(np.isnan(self.floor), np.nan, variance)

    def lift_interval(self) -> Interval[np.ndarray]:
        return mean_intervals(self.lift, question_mean(self.donor_variance))

    def of_questions(self, chosen: np.ndarray) -> Self:
        return type(self)(*(column[chosen] for column in vars(self).values()))

    def minus(self, readout: int) -> Self:
        """Every readout's paired difference from one of them."""
        return replace(
            self,
            value=self.value - self.value[:, [readout]],
            floor=self.floor - self.floor[:, [readout]],
            deviations=self.deviations - self.deviations[:, :, [readout]],
        )

    def without_donors(self) -> Self:
        """These outcomes in far less memory. Their intervals are the same, but `minus` is wrong."""
        return replace(self, deviations=np.sqrt(self.donor_variance)[:, None])


def deviation_scale(donors: np.ndarray) -> np.ndarray:
    """The factor after which k deviations' squares sum to their variance times 1 + 1/k."""
    return np.sqrt(ratio(donors + 1, donors * (donors - 1), empty=0))


def top_token_outcomes(
    metrics: Sequence[str],
    positions: ReadPositions,
    readouts: Readouts,
    donors: np.ndarray,
    block: Span,
    horizons: Sequence[int],
) -> dict[Measure, Outcomes]:
    """Metrics that ask whether, and when, a readout's top token is written.

    All of them, at all horizons, follow from the token's **hit class**: whether it is x[t+1], and
    the shortest horizon within which it comes after that. So each top token is looked up once, and
    only the classes are counted. The floor puts each donor's top token in its place.
    """
    measures = [Measure(metric, horizon) for metric in metrics for horizon in horizons]
    is_hit = _hit_table(metrics, horizons)  # [measure, hit class]
    questions, slots = len(block.questions), donors.shape[1]
    # [question, source, measure, readout], where the question itself comes before its donors.
    hits = np.zeros((questions, 1 + slots, len(measures), len(readouts.names)))
    counted, givers = np.zeros((2, questions), int)
    for row, question in enumerate(block.questions):
        own = positions.span(range(question, question + 1)).indices
        counted[row], givers[row] = len(own), np.count_nonzero(donors[own[0]] >= 0)
        sources = np.column_stack([own, donors[own, : givers[row]]])
        hit_classes = _hit_classes(positions, own, readouts.top_token[sources], horizons)
        hits[row, : 1 + givers[row]] = is_hit @ _count(hit_classes, is_hit.shape[1])

    # Dividing whole counts once keeps the lift of a constant readout at exactly 0.
    value = hits[:, 0] / counted[:, None, None]
    floor = ratio(hits[:, 1:].sum(axis=1), (counted * givers)[:, None, None])
    scale = (np.arange(slots) < givers[:, None]) * (deviation_scale(givers) / counted)[:, None]
    deviations = hits[:, 1:]
    deviations -= (floor * counted[:, None, None])[:, None]
    deviations *= scale[:, :, None, None]
    return {
        measure: Outcomes(value[:, m], floor[:, m], deviations[:, :, m], counted, counted)
        for m, measure in enumerate(measures)
    }


def _hit_table(metrics: Sequence[str], horizons: Sequence[int]) -> np.ndarray:
    """Which classes count as hits. A class is 2 * (its shortest horizon's index) + (is x[t+1])."""
    shortest, is_next = np.divmod(np.arange(2 * (len(horizons) + 1)), 2)
    later = shortest <= np.arange(len(horizons))[:, None]
    rules = filter(None, (METRICS[metric].is_hit for metric in metrics))
    return np.concatenate([rule(is_next == 1, later) for rule in rules]).astype(float)


def _hit_classes(
    positions: ReadPositions, own: np.ndarray, top: np.ndarray, horizons: Sequence[int]
) -> np.ndarray:
    """The hit class of each token of `top[position, source, readout]`, at its position."""
    lags = range(1, horizons[-1] + 1)
    tokens, future = np.unique(positions.future(own, lags), return_inverse=True)
    # Column 0 stands for every token that is in none of these futures.
    column = np.zeros(len(positions.words.of_token), np.int32)
    column[tokens] = np.arange(1, len(tokens) + 1)
    row = np.arange(len(own))[:, None] * (len(tokens) + 1)
    cells = row + future.reshape(len(own), -1) + 1

    table = np.full(len(own) * (len(tokens) + 1), 2 * len(horizons))
    later = 2 * np.searchsorted(horizons, np.arange(2, lags.stop))
    np.minimum.at(table, cells[:, 1:].ravel(), np.tile(later, len(own)))
    table[cells[:, 0]] += 1
    return table.take(row[:, :, None] + column.take(top))


def _count(hit_classes: np.ndarray, possible: int) -> np.ndarray:
    """[source, hit class, readout]: at how many positions each class occurs."""
    _, sources, readouts = hit_classes.shape
    first_bin = np.arange(sources)[:, None] * possible * readouts + np.arange(readouts)
    bins = (hit_classes * readouts + first_bin).ravel()
    counts = np.bincount(bins, minlength=sources * possible * readouts)
    return counts.reshape(sources, possible, readouts).astype(float)


def target_word_outcomes(
    metrics: Sequence[str],
    positions: ReadPositions,
    readouts: Readouts,
    donors: np.ndarray,
    block: Span,
    _horizons: Sequence[int],
) -> dict[Measure, Outcomes]:
    """Metrics that ask how many of a position's targets a readout holds. They differ in donors."""
    outcomes = outcomes_at_lags(positions, readouts, donors, block, FORESIGHT_LAGS)
    return {Measure(metric, FORESIGHT_LAGS[-1]): outcomes for metric in metrics}


def outcomes_at_lags(
    positions: ReadPositions,
    readouts: Readouts,
    donors: np.ndarray,
    block: Span,
    lags: range,
) -> Outcomes:
    """The share of the targets at these lags that are in a readout's word list.

    For position p and donor d, let T[p, d] be p's targets without the words that d has seen. Then

        value[p] = mean over d of |T[p, d] ∩ top(p)| / |T[p, d]|
        floor[p] = mean over d of |T[p, d] ∩ top(d)| / |T[p, d]|

    over the donors that leave a target. A **trial** is one word of one T[p, d]. Hits are a
    [trial, readout] matrix, and each mean is a sparse matrix's product with it.
    """
    targets = positions.targets(block.indices, lags)
    givers = donors[block.indices[targets.row]]  # [target, donor]
    usable = givers >= 0
    usable[usable] = ~positions.has_seen(
        givers[usable], targets.word[usable.nonzero()[0]], before_lag=lags.start
    )
    target, slot = usable.nonzero()  # [trial]
    row = targets.row[target]
    hits = holds_words(
        readouts,
        np.concatenate([block.indices[targets.row], givers[usable]]),
        np.concatenate([targets.word, targets.word[target]]),
    )
    own_hits, donor_hits = hits[target], hits[len(givers) :]

    rows, slots, questions = len(block.indices), donors.shape[1], len(block.questions)
    left = np.bincount(row * slots + slot, minlength=rows * slots).reshape(rows, slots)
    usable_donors = np.count_nonzero(left, axis=1)
    question = positions.question[block.indices] - block.questions.start
    counted = np.bincount(question[usable_donors > 0], minlength=questions)

    # Both sums take the same route, so that equal hits give a lift of exactly 0.
    trial, share = np.arange(len(row)), 1 / left[row, slot]
    over_donors = weighted_sums(row, trial, share / usable_donors[row], (rows, len(trial)))
    value, floor = over_donors @ own_hits, over_donors @ donor_hits
    over_positions = weighted_sums(question, np.arange(rows), np.ones(rows), (questions, rows))

    scale = ratio(deviation_scale(usable_donors), counted[question], empty=0)  # [position]
    pair = question[:, None] * slots + np.arange(slots)  # [position, donor]
    scores = weighted_sums(
        pair[row, slot], trial, scale[row] * share, (questions * slots, len(trial))
    )
    given = left.nonzero()[0]
    floors = weighted_sums(pair[left > 0], given, scale[given], (questions * slots, rows))
    deviations = scores @ donor_hits - floors @ floor

    return Outcomes(
        value=ratio(over_positions @ value, counted[:, None]),
        floor=ratio(over_positions @ floor, counted[:, None]),
        deviations=deviations.reshape(questions, slots, len(readouts.names)),
        positions=counted,
        targets=np.bincount(question[targets.row[usable.any(axis=1)]], minlength=questions),
    )


def holds_words(readouts: Readouts, at: np.ndarray, words: np.ndarray) -> np.ndarray:
    """[i, readout]: whether `words[i]` is in the word list at position `at[i]`."""
    asked, which = np.unique(paired_keys(at, words), return_inverse=True)
    involved, firsts, row = np.unique(asked >> 32, return_index=True, return_inverse=True)
    held = np.zeros((len(asked), len(readouts.names)), bool)
    for start in range(0, len(involved), LOOKED_UP_AT_ONCE):
        top = readouts.top_words(involved[start : start + LOOKED_UP_AT_ONCE])
        stop = start + len(top)
        pairs = np.arange(firsts[start], firsts[stop] if stop < len(firsts) else len(asked))
        distinct, word = np.unique(asked[pairs].astype(np.int32), return_inverse=True)
        # Column 0 stands for every word that is not asked about here.
        column = np.zeros(readouts.lists.padding + 1, np.int32)
        column[distinct] = np.arange(1, len(distinct) + 1)
        listed = np.zeros((*top.shape[:2], len(distinct) + 1), bool)
        np.put_along_axis(listed, column.take(top), True, 2)
        held[pairs] = listed[row[pairs] - start, :, word + 1]
    return held[which]


def weighted_sums(
    rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, shape: tuple[int, int]
) -> sparse.csr_array:
    """The matrix M for which `(M @ table)[row]` sums `weight * table[column]`."""
    return sparse.csr_array((weights, (rows, columns)), shape=shape)


class LiftVerdict(NamedTuple):
    """How a metric's lift is put into words. `{lens}` and `{thought}` are filled in."""

    question: str
    yes: str
    no: str
    whether: str
    floor: str
    """Whose readings make the floor."""


class Metric(NamedTuple):
    """A row of `METRICS`."""

    title: str
    family: Literal["published", "foresight", "timing"]
    """The metrics of a family share a chosen layer and a margin."""
    outcomes: Callable[..., dict[Measure, Outcomes]]
    """Scores a block of questions, on all the metrics that share this, the family and `donors`."""
    donors: Callable[[ReadPositions, DonorGroups], np.ndarray] = other_questions
    is_hit: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    """For `top_token_outcomes`: from whether the token is next, and whether it comes later."""
    verdict: LiftVerdict | None = None
    """For a metric of one horizon, that of `FORESIGHT`. It then gets a verdict for each lens, and
    charts of its lift. A metric with none must be scored at all the study's horizons."""


METRICS = {
    "raw": Metric(
        "Raw recall", "published", top_token_outcomes, is_hit=lambda is_next, later: is_next | later
    ),
    "skip_next": Metric(
        "Recall, next token excluded",
        "published",
        top_token_outcomes,
        is_hit=lambda _, later: later,
    ),
    "not_next": Metric(
        "Recall, and not the next token at all",
        "published",
        top_token_outcomes,
        is_hit=lambda is_next, later: later & ~is_next,
    ),
    "foresight": Metric(
        "Foresight",
        "foresight",
        target_word_outcomes,
        verdict=LiftVerdict(
            question="Does the state hold words before they are written?",
            yes="{lens} reads words of the {thought} before they are written",
            no="{lens} reads words of the {thought} ahead no better than its floor",
            whether="whether {lens} reads words of the {thought} before they are written",
            floor="other questions’ readings",
        ),
    ),
    "timing": Metric(
        "Timing",
        "timing",
        target_word_outcomes,
        donors=earlier_in_trace,
        verdict=LiftVerdict(
            question="Is that more than knowing the topic?",
            yes="what {lens} reads ahead in the {thought} is more than its topic",
            no="{lens} reads no more of the next words than it did earlier in the same {thought}",
            whether="whether {lens} reads more of the {thought} than its topic",
            floor="the same thought’s earlier readings",
        ),
    ),
}
FAMILIES: tuple[str, ...] = tuple(dict.fromkeys(metric.family for metric in METRICS.values()))
RECALL_METRICS = tuple(name for name, metric in METRICS.items() if metric.verdict is None)
"""Those that are scored at every horizon."""
LIFT_VERDICTS = {
    Measure(name, FORESIGHT_LAGS[-1]): metric.verdict
    for name, metric in METRICS.items()
    if metric.verdict is not None
}
