from itertools import product
from statistics import fmean

import pandas as pd
import pytest

from forelens.scoring import positions as positions_module
from tests.scoring.naive_scores import NaiveRun
from tests.support.synthetic_runs import scorecard_of, write_synthetic_run

RUNS = {
    "samples, small kinds and unread traces": {
        "questions": 20,
        "kinds": ("large", "large", "small", "large", "large", "small", "large", "lone", *"xx"),
        "samples": 2,
        "positions": 4,
        "thought_tokens": (35, 130),
        "horizons": (1, 5, 48),
        "seed": 3,
    },
    "more than 16 donors, of any kind": {
        "questions": 38,
        "kinds": ("a", "b"),
        "positions": 3,
        "donors": "any",
        "horizons": (24,),
    },
    "repeated questions, other forms of words, a text baseline and short lists": {
        "questions": 14,
        "kinds": ("a",),
        "texts": ["Do baban babans fly?", "Is a dabanr big?", "Do baban babans fly?"] * 2,
        "lenses": ("logit", "jacobian", "future"),
        "positions": 4,
        "top_words": 30,
        "horizons": (24,),
    },
    "every position": {
        "questions": 6,
        "kinds": ("a",),
        "positions": "all",
        "thought_tokens": (60, 75),
        "horizons": (2,),
    },
}


@pytest.fixture(scope="module", params=RUNS)
def run(request, tmp_path_factory):
    folder = write_synthetic_run(tmp_path_factory.mktemp("run"), layers=2, **RUNS[request.param])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(positions_module, "BLOCK_POSITIONS", 25)
        return scorecard_of(folder), NaiveRun(folder)


def close(expected):
    return pytest.approx(expected, abs=1e-9, nan_ok=True)


def readout_of(row):
    return row.lens, None if pd.isna(row.layer) else row.layer


def lags_of(row):
    return range(4 if row.metric in ("foresight", "timing") else 1, row.horizon + 1)


def chosen(scorecard, lens, metric):
    family = metric if metric in ("foresight", "timing") else "published"
    fixed = {"output": 2, "text": None}
    return lens, fixed[lens] if lens in fixed else scorecard.chosen_layers[lens][family]


def test_scores(run):
    scorecard, naive = run
    assert scorecard.scores["lift"].gt(0).any()
    for row in scorecard.scores.itertuples():
        expected = naive.figures(row.split, row.kind, readout_of(row), row.metric, lags_of(row))
        assert {name: getattr(row, name) for name in expected} == close(expected), row


def test_lag_profile(run):
    scorecard, naive = run
    assert scorecard.lags["last_lag"].max() == naive.study.reach
    for row in scorecard.lags.itertuples():
        lags = range(row.first_lag, row.last_lag + 1)
        expected = naive.figures("report", "all", readout_of(row), "foresight", lags)
        assert {name: getattr(row, name) for name in expected} == close(expected), row


def test_paired_differences(run):
    scorecard, naive = run
    pairs = set(zip(scorecard.comparisons["lens"], scorecard.comparisons["against"], strict=True))
    assert pairs >= {("jacobian", "logit"), ("jacobian", "output"), ("logit", "output")}
    for row in scorecard.comparisons.itertuples():
        lens, against = (chosen(scorecard, name, row.metric) for name in (row.lens, row.against))
        expected = naive.figures("report", "all", lens, row.metric, lags_of(row), minus=against)
        assert (row.difference, row.low, row.high) == close(
            (expected["lift"], expected["low"], expected["high"])
        )


def test_each_question(run):
    scorecard, naive = run
    rows = scorecard.by_question.query("lens == 'jacobian'")
    assert set(rows["question_id"]) == set(naive.members("report"))
    for row in rows.dropna().itertuples():
        readout = chosen(scorecard, row.lens, row.metric)
        expected = naive.question(row.question_id, readout, row.metric, lags_of(row), None)
        assert (row.value, row.floor, row.donor_variance) == close(expected[:3])


def test_layers_are_the_best_on_the_select_half(run):
    scorecard, naive = run
    rules = [("raw", range(1, 25), "value")]
    rules += [(metric, range(4, 25), "lift") for metric in ("foresight", "timing")]
    for lens, (metric, lags, merit) in product(scorecard.chosen_layers, rules):
        merits = [naive.figures("select", "all", (lens, n), metric, lags)[merit] for n in (0, 1)]
        best = 1 if pd.isna(merits[0]) else merits.index(max(merits))
        assert chosen(scorecard, lens, metric) == (lens, best)


def test_agreement(run):
    scorecard, naive = run

    def tops(site, metric):
        lenses = ("logit", "jacobian")
        return (naive.top(site, chosen(scorecard, lens, metric), metric) for lens in lenses)

    same_top, shared, same_hits = [], [], []
    for question_id in naive.members("report"):
        own = naive.sites[question_id]
        same_top.append(fmean(a[0] == b[0] for a, b in (tops(site, "raw") for site in own)))
        lists = {site: list(tops(site, "foresight")) for site in own}
        shared.append(fmean(word in b[:10] for a, b in lists.values() for word in a[:10]))
        a, b = (
            {
                (site, word)
                for site in own
                for word in naive.targets(site, range(4, 25))
                if word in [naive.word[token] for token in lists[site][side]]
            }
            for side in (0, 1)
        )
        same_hits += [len(a & b) / len(a | b)] if a | b else []
    rows = scorecard.agreement.query("lens == 'logit' and other == 'jacobian'")
    assert dict(zip(rows["measure"], rows["value"], strict=True)) == close(
        {"top token": fmean(same_top), "top 10": fmean(shared), "hits": fmean(same_hits)}
    )
