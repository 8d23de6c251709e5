"""Means over questions, with 95% Student t intervals.

    mean ± t(0.975, n - 1) * sqrt(max(sample variance, least variance) / n)

Questions are the unit because positions in one thought are far from independent. A question
whose value is NaN has no figure and is left out of n. One question gives a mean but no interval.
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from forelens.scoring.arrays import ratio

CONFIDENCE = 0.95

Figure = TypeVar("Figure", float, np.ndarray)


class Interval(NamedTuple, Generic[Figure]):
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
