"""Which tokens count as a position's future."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forelens.records import Question, Trace, Vocabulary
from forelens.scoring.metrics import RECALL_METRICS, Measure, top_token_outcomes
from forelens.scoring.positions import ReadPositions
from forelens.scoring.readouts import Readout, Readouts
from forelens.scoring.score import LAG_WINDOWS
from forelens.scoring.words import Words
from forelens.settings import FORESIGHT_LAGS

PIECES = (b"\xe4", b"\xe5", b"\n", b" ", b" the", b" cat", b"Cat", b" dog", b" hen", b"hen")
WORDS = Words(Vocabulary(PIECES + tuple(b" %cord" % c for c in b"bcfklmnptw"), frozenset()))
tokens = st.integers(0, len(WORDS.of_token) - 1)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


def one_site(ids, position):
    trace = Trace("q", 0, "general", (), tuple(ids), 0, len(ids), None, "length")
    return ReadPositions([Question("q", "?")], [trace], {trace.key: [position]}, WORDS, {"q": "q"})


def hits(ids, position, top_token, horizons):
    sites = one_site(ids, position)
    readouts = Readouts([Readout("lens", 0)], np.full((1, 1), top_token), None, None)
    no_donors = np.full((1, 16), -1)
    outcomes = top_token_outcomes(
        RECALL_METRICS, sites, readouts, no_donors, sites.span(range(1)), horizons
    )
    return {measure: outcome.value.item() for measure, outcome in outcomes.items()}


@pytest.mark.parametrize(
    ("top_token", "raw", "skip_next"), [(6, 0, 0), (7, 1, 0), (8, 1, 1), (9, 0, 0)]
)
def test_the_future_starts_after_the_position_and_ends_at_the_horizon(top_token, raw, skip_next):
    found = hits([5, 6, 7, 8, 9], 1, top_token, [2])
    assert (found["raw", 2], found["skip_next", 2]) == (raw, skip_next)


@pytest.mark.parametrize(
    ("read", "written"), [(b"\xe4", b"\xe5"), (b"\n", b" "), (b" cat", b"Cat")]
)
def test_published_metrics_match_ids_not_text(read, written):
    assert hits([4, PIECES.index(written)], 0, PIECES.index(read), [1])["raw", 1] == 0


@seeded
@given(
    st.lists(tokens, min_size=20, max_size=20),
    st.integers(0, 7),
    tokens,
    st.sets(st.integers(1, 12), min_size=1),
)
def test_published_windows(ids, t, top, horizons):
    expected = {}
    for horizon in horizons:
        later = top in ids[t + 2 : t + horizon + 1]
        expected[Measure("raw", horizon)] = top in ids[t + 1 : t + horizon + 1]
        expected[Measure("skip_next", horizon)] = later
        expected[Measure("not_next", horizon)] = later and top != ids[t + 1]
    assert hits(ids, t, top, sorted(horizons)) == {m: float(hit) for m, hit in expected.items()}


@seeded
@given(
    st.lists(tokens, min_size=55, max_size=55),
    st.integers(0, 6),
    st.sampled_from([FORESIGHT_LAGS, *LAG_WINDOWS]),
)
def test_target_windows(ids, t, lags):
    words, content = WORDS.of_token[ids].tolist(), WORDS.content_mask(ids)
    word, seen_at, _ = WORDS.first_occurrences(ids)
    seen, expected = {*words[: t + lags[0]], *word[seen_at < t + lags[0]]}, {}
    for lag in lags:
        if content[t + lag] and words[t + lag] not in seen:
            expected.setdefault(words[t + lag], lag)
    assert WORDS.targets(ids, t, lags) == expected
    assert one_site(ids, t).targets(np.array([0]), lags).word.tolist() == list(expected)
