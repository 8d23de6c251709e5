import math

import numpy as np
import pytest
from scipy import stats

from forelens.scoring.intervals import mean_interval, mean_intervals
from forelens.scoring.metrics import Outcomes, deviation_scale
from forelens.seeds import stream

STUDIES = 1000


def test_it_is_students_interval_over_the_questions_with_a_figure():
    values = [0.1, 0.4, 0.2, 0.9]
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert mean_interval([*values, math.nan]) == pytest.approx((0.4, *expected))


def test_the_least_variance_widens_and_never_narrows():
    assert mean_interval([0, 1, 2], least_variance=0.5) == mean_interval([0, 1, 2])
    assert mean_interval([1, 1, 1], least_variance=1) == pytest.approx(mean_interval([0, 1, 2]))


@pytest.mark.parametrize(("values", "mean"), [([], math.nan), ([math.nan], math.nan), ([2], 2)])
def test_too_few_values_give_nan_not_zero(values, mean):
    assert mean_interval(values) == pytest.approx((mean, math.nan, math.nan), nan_ok=True)


def null_studies(questions, hit_rate, effect=0.0):
    """Sparse studies of four kinds, one a column, in which each question lends to its neighbours.

    Readouts differ in how often they hit, and futures in how often they are hit. Hits come in
    runs, as one word stays a target for several positions.
    """
    random = stream("calibration", questions, hit_rate)
    pool = questions // 4
    k = min(16, pool - 1)
    own = np.arange(questions)[:, None]
    sources = own // pool * pool + (own + np.arange(k + 1)) % pool
    readout, future = random.gamma(2, 1 / 2, (2, questions, STUDIES))
    rate = hit_rate * readout[sources] * future[:, None]
    rate[:, 0] += effect
    scores = random.poisson(rate * 16) * random.geometric(1 / 3, rate.shape) / 48
    floor = scores[:, 1:].mean(axis=1)
    deviations = (scores[:, 1:] - floor[:, None]) * deviation_scale(np.array(k))
    return Outcomes(scores[:, 0], floor, deviations, *np.full((2, questions), 16))


def share_excluding_zero(interval):
    return np.mean((interval.low > 0) | (interval.high < 0))


@pytest.mark.parametrize("hit_rate", [0.002, 0.01, 0.05])
@pytest.mark.parametrize("questions", [24, 100])
def test_at_most_six_percent_of_null_intervals_exclude_zero(questions, hit_rate):
    assert share_excluding_zero(null_studies(questions, hit_rate).lift_interval()) <= 0.06


def test_plain_t_intervals_would_fail_that():
    assert share_excluding_zero(mean_intervals(null_studies(24, 0.005).lift)) > 0.06


def test_the_bound_keeps_the_power_of_plain_t():
    studies = null_studies(24, 0.01, effect=0.04)
    plain, bounded = mean_intervals(studies.lift), studies.lift_interval()
    assert np.mean(bounded.low > 0) > np.mean(plain.low > 0) - 0.02 > 0.5
