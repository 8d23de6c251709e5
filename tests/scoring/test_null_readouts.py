"""Readouts that know nothing of later words must get no credit for them."""

import numpy as np
import pytest

from forelens.seeds import stream
from tests.support.synthetic_runs import scorecard_of, write_synthetic_run

THE = 3


def from_lags(lags):
    def read(trace, positions, _):
        return np.array(trace.ids)[positions[:, None, None] + np.resize(lags, 100)]

    return read


def topic(trace, *_):
    """Words from all over the thought, the same at every position."""
    return stream(trace.key).choice(trace.ids[trace.thought_start : trace.thought_end], 100)


READOUTS = {
    "the": lambda *_: THE,
    "constant": lambda *_: np.arange(30, 130),
    "echo": from_lags(range(-15, 1)),
    "next three": from_lags([1, 2, 3]),
    "topic": topic,
    "seer": from_lags(range(4, 14)),
}


@pytest.fixture(scope="module")
def scores(tmp_path_factory):
    path = tmp_path_factory.mktemp("run")
    folder = write_synthetic_run(path, layers=1, samples=2, readouts=READOUTS)
    return scorecard_of(folder).scores.set_index(["lens", "metric"]).sort_index()


@pytest.mark.parametrize("lens", ["constant", "echo", "next three", "next-token", "frequent"])
def test_foresight_lift_is_exactly_zero(scores, lens):
    assert scores.loc[(lens, "foresight"), "lift"].tolist() == [0] * 10


def test_a_constant_readout_hits_targets_but_so_does_its_floor(scores):
    assert scores.loc[("constant", "foresight"), "value"].max() > 0.02


def test_knowing_the_topic_shows_in_foresight_but_not_in_timing(scores):
    assert scores.loc[("topic", "foresight"), "lift"].min() > 0
    assert scores.loc[("topic", "timing"), "lift"].tolist() == [0] * 10


def test_the_commonest_token_scores_high_on_the_published_metrics_with_no_lift(scores):
    assert scores.loc["the", "raw"].query("horizon == 48")["value"].min() > 0.9
    assert (scores.loc["the", "lift"] == 0).all()


def test_a_readout_of_later_words_is_found(scores):
    assert scores.loc[("seer", "foresight"), "low"].min() > 0.3
    assert scores.loc[("seer", "timing"), "low"].min() > 0.3
