"""One measure's result for each question, and the lift over many questions.

Hits are sparse and skewed, so a few questions can look alike by luck, and a plain t interval is
then too narrow. If a readout knew nothing, a question's own score would be one more draw like its
k donors' scores, and its lift would have their variance times 1 + 1/k. That is the question's
**donor variance**. The variance of the lifts is taken to be at least its mean over questions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from forelens.scoring.arrays import ratio
from forelens.scoring.intervals import Interval, mean_intervals, question_mean


@dataclass(frozen=True)
class Outcomes:
    """Means over each question's scored positions, and NaN where it has none."""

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
        """The same intervals in far less memory, but no longer fit for `minus`."""
        return replace(self, deviations=np.sqrt(self.donor_variance)[:, None])


def deviation_scale(donors: np.ndarray) -> np.ndarray:
    """The factor after which k deviations' squares sum to their variance times 1 + 1/k."""
    return np.sqrt(ratio(donors + 1, donors * (donors - 1), empty=0))
