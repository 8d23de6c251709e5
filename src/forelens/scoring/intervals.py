"""Means over questions with 95% Student t intervals, and the answers that an interval gives.

    mean ± t(0.975, n - 1) * sqrt(max(sample variance, least variance) / n)

Questions are the unit because positions in one thought are far from independent. A question
whose value is NaN has no figure and is left out of n. One question gives a mean but no interval.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

CONFIDENCE = 0.95

Figure = TypeVar("Figure", float, np.ndarray)

LEAST_QUESTIONS = 12
# Seeing nothing is evidence only if an effect the size of the margin would have given this many.
LEAST_HITS = 10

TOO_FEW = "too few questions"
INCONCLUSIVE = "inconclusive"


class Interval(NamedTuple, Generic[Figure]):
    """A mean with its 95% interval, or arrays of them."""

    mean: Figure
    low: Figure
    high: Figure


def mean_interval(values: ArrayLike, least_variance: float = 0.0) -> Interval[float]:
    """The mean of one value a question, with its interval."""
    return Interval(*map(float, mean_intervals(np.asarray(values, float), least_variance)))


def mean_intervals(values: np.ndarray, least_variance: ArrayLike = 0.0) -> Interval[np.ndarray]:
    """`mean_interval` of each column of `values[question, ...]`."""
    questions = np.count_nonzero(~np.isnan(values), axis=0)
    mean = question_mean(values)
    variance = ratio(np.nansum((values - mean) ** 2, axis=0), questions - 1)
    error = np.sqrt(ratio(np.maximum(variance, least_variance), questions))
    half_width = stdtrit(np.maximum(questions - 1, 1), (1 + CONFIDENCE) / 2) * error
    return Interval(mean, mean - half_width, mean + half_width)


def question_mean(values: np.ndarray) -> np.ndarray:
    """The mean of each column of `values[question, ...]`, or NaN if no question has a figure."""
    return ratio(np.nansum(values, axis=0), np.count_nonzero(~np.isnan(values), axis=0))


@dataclass(frozen=True)
class Effect:
    """A lift, or a difference between two lifts, with the evidence behind it."""

    mean: float
    low: float
    high: float
    questions: int
    targets: int
    margin: float
    unit: str = "target"
    """What `targets` counts."""

    @property
    def inside_margin(self) -> bool:
        return -self.margin < self.low and self.high < self.margin

    @property
    def enough_targets(self) -> bool:
        return self.targets * self.margin >= LEAST_HITS

    @property
    def beats_zero(self) -> bool:
        return self.low > 0

    def __neg__(self) -> Self:
        return replace(self, mean=-self.mean, low=-self.high, high=-self.low)

    def among(self, verdicts: int) -> Self:
        """With an interval that holds for this many at once, by Bonferroni's correction."""
        freedom, tail = max(self.questions - 1, 1), (1 - CONFIDENCE) / 2
        factor = stdtrit(freedom, 1 - tail / verdicts) / stdtrit(freedom, 1 - tail)
        half_width = (self.high - self.mean) * factor
        return replace(self, low=self.mean - half_width, high=self.mean + half_width)

    def judge_lift(self) -> str:
        if self.questions < LEAST_QUESTIONS:
            return TOO_FEW
        if self.beats_zero:
            return "yes"
        if (self.inside_margin or self.high < 0) and self.enough_targets:
            return "no"
        return INCONCLUSIVE

    def judge_difference(self, lifts: Collection[str] = ("yes",)) -> str:
        """`lifts` has the answers of `judge_lift` for the two sides."""
        if self.questions < LEAST_QUESTIONS:
            return TOO_FEW
        if "yes" not in lifts:
            return "neither beats its floor" if set(lifts) == {"no"} else INCONCLUSIVE
        if self.beats_zero:
            return "better"
        if self.high < 0:
            return "worse"
        return "equivalent" if self.inside_margin and self.enough_targets else INCONCLUSIVE


def ratio(numerator: Any, denominator: Any, empty: float = np.nan) -> np.ndarray:
    """The quotient, and `empty` where there is nothing to divide by."""
    result = np.full(np.broadcast(numerator, denominator).shape, empty, float)
    return np.divide(numerator, denominator, out=result, where=np.greater(denominator, 0))
