from itertools import product
from types import SimpleNamespace

import pandas as pd
import pytest

from forelens.scoring.conclusions import study_conclusions
from forelens.scoring.intervals import Effect
from forelens.scoring.verdicts import Evidence, caveat
from forelens.settings import Study
from forelens.store.manifest import LensRecord, Manifest
from forelens.wording import effect_phrase
from tests.support.synthetic_runs import best_layer, scorecard_of, write_synthetic_run

YES, NO, UNSURE = (0.02, 0.06), (-0.004, 0.006), (-0.01, 0.03)


def effect(low, high, questions=24, targets=1000):
    return Effect((low + high) / 2, low, high, questions, targets, margin=0.01)


@pytest.mark.parametrize(
    ("lift", "answer", "said"),
    [
        (effect(*YES), "yes", ""),
        (effect(*YES, questions=12, targets=50), "yes", ""),
        (effect(0.001, 0.009), "yes", "small"),
        (effect(*NO), "no", "inside the margin of 0.01"),
        (effect(-0.05, -0.02), "no", ""),
        (effect(*NO, targets=250), "inconclusive", "only 250 targets"),
        (effect(*UNSURE), "inconclusive", ""),
        (effect(*YES, questions=11), "too few questions", "11 reported questions"),
    ],
)
def test_lifts(lift, answer, said):
    assert lift.judge_lift() == answer
    added = caveat(lift, answer)
    assert said in added if said else not added


@pytest.mark.parametrize(
    ("difference", "lifts", "answer"),
    [
        (effect(*YES, questions=11), ["no", "no"], "too few questions"),
        (effect(*YES), ["no", "no"], "neither beats its floor"),
        (effect(*YES), ["no", "yes"], "better"),
        (effect(0.001, 0.009), ["no", "yes"], "better"),
        (effect(-0.009, -0.001), ["no", "yes"], "worse"),
        (effect(*NO), ["no", "yes"], "equivalent"),
        (effect(*NO, targets=999), ["no", "yes"], "inconclusive"),
        (effect(*UNSURE), ["no", "yes"], "inconclusive"),
        (effect(*YES), ["inconclusive", "inconclusive"], "inconclusive"),
    ],
)
def test_differences(difference, lifts, answer):
    assert difference.judge_difference(lifts) == answer


def test_a_bound_near_zero_shows_its_side():
    assert effect_phrase(0.01, 0.0003, 0.02) == "+0.0100 (95% interval +0.0003 to +0.0200)"


def evidence(kinds, overall=YES, difference=YES, overlap=(0.6, 0.8), lenses=("jacobian",), **given):
    """Tables in which every lens has these intervals, but for those `given` by metric or rival."""

    def row(figures, **cells):
        found = effect(*figures)
        means = dict.fromkeys(["lift", "difference", "value"], found.mean)
        return vars(found) | means | {"horizon": 24, "layer": 3, "chosen": True} | cells

    names, rivals = ("logit", *lenses), ("logit", "output", "text")
    metrics = ("foresight", "timing", "raw", "skip_next")
    scores = [
        row(given.get(metric, figures), lens=lens, kind=kind, metric=metric, split=half)
        for lens, metric, half in product((*names, *rivals[1:]), metrics, ("select", "report"))
        for kind, figures in ({"all": overall} | kinds).items()
    ]
    comparisons = [
        row(given.get(against, difference), lens=lens, against=against, metric=metric)
        for lens, against, metric in product(names, rivals, metrics)
    ]
    agreement = [
        row(overlap, lens=lens, other=other, measure=measure)
        for lens, other, measure in product(names, (*names, "output"), ("top token", "hits"))
    ]
    records = [LensRecord(name, name, None, [3], [0], "weights") for name in names]
    manifest = Manifest(Study(), SimpleNamespace(reasoning="native", blocks=5), records, {})
    tables = map(pd.DataFrame, (scores, comparisons, agreement))
    return Evidence(manifest, Study(horizons=[24]), *tables)


def judged(*arguments, **named):
    """The Jacobian lens's verdicts by topic, and against the logit lens by metric."""
    return {
        (v.topic, v.metric) if v.topic == "special lens" else v.topic: v
        for v in evidence(*arguments, **named).verdicts()
        if v.against != "output"
    }


WITH_FUTURE, BELOW = ("jacobian", "future"), (-0.06, -0.02)


@pytest.mark.parametrize(
    ("given", "answers"),
    [
        ({}, ["yes", "yes", "yes", "yes"]),
        ({"timing": NO}, ["yes", "no", "yes", "yes"]),
        ({"text": BELOW}, ["yes", "no", "yes", "yes"]),
        ({"text": UNSURE}, ["yes", "inconclusive", "yes", "yes"]),
        ({"text": UNSURE, "timing": NO}, ["yes", "no", "yes", "yes"]),
        ({"output": (-0.03, 0.005)}, ["yes", "yes", "no", "yes"]),
        ({"logit": UNSURE}, ["yes", "yes", "inconclusive", "yes"]),
        ({"foresight": NO}, ["no", "yes", "yes", "no"]),
        ({"lenses": ["jacobian"]}, ["yes", "inconclusive", "yes", "yes"]),
        ({"lenses": ["future"]}, ["yes", "yes", "not tested", "yes"]),
    ],
)
def test_the_four_answers(given, answers):
    found = study_conclusions(evidence({"a": YES, "b": YES}, **{"lenses": WITH_FUTURE} | given))
    assert [each.answer for each in found] == answers
    assert ("no text baseline" in found[1].sentence) == (given.get("lenses") == ["jacobian"])


def test_an_answers_lens_is_chosen_on_select_and_future_never_decides_the_third():
    tables = evidence({"a": YES}, lenses=WITH_FUTURE, output=BELOW)
    scores, comparisons = tables.scores, tables.comparisons
    scores.loc[(scores["lens"] == "future") & (scores["split"] == "select"), "lift"] = 0.3
    scores.loc[(scores["lens"] == "logit") & (scores["split"] == "report"), "lift"] = 0.9
    comparisons.loc[comparisons["lens"] == "future", ["difference", "low", "high"]] = 0.5
    found = study_conclusions(tables)
    assert [each.lens for each in found] == ["future", "future", "jacobian", "future"]
    assert found[2].answer == "no"
    assert "the future lens differs from the output by +0.500" in found[2].sentence


def test_a_lens_that_records_no_training_is_said_to():
    tables = evidence({"a": YES}, lenses=["custom"])
    told = {v.lens for v in tables.verdicts() if "can't tell what this lens was" in v.sentence}
    assert told == {"custom"}


@pytest.mark.parametrize(
    ("overall", "answer", "said"),
    [
        (YES, "yes", "The Jacobian lens reads words of the thought before they are written"),
        (NO, "no", "no better than its floor"),
        (UNSURE, "inconclusive", "the choice of layer means nothing"),
        ((*YES, 5), "too few questions", "a verdict needs 12"),
    ],
)
def test_each_answer_comes_with_its_figure_and_interval(overall, answer, said):
    verdicts, lift = judged({"a": overall}, overall), effect(*overall)
    assert said in verdicts["foresight"].sentence
    for verdict in (verdicts["foresight"], verdicts["timing"]):
        assert (verdict.answer, verdict.low, verdict.high) == (answer, lift.low, lift.high)
        assert effect_phrase(lift.mean, lift.low, lift.high) in verdict.sentence


@pytest.mark.parametrize(
    ("overall", "difference", "foresight", "raw", "said"),
    [
        (YES, YES, "better", "better", "does better than the logit lens"),
        (YES, (-0.06, -0.02), "worse", "worse", "does worse than the logit lens"),
        (YES, NO, "equivalent", "equivalent", "are equivalent"),
        (YES, (-0.02, 0.02), "inconclusive", "equivalent", "It is inconclusive"),
        (NO, YES, "neither beats its floor", "neither beats its floor", "Neither the Jacobian"),
    ],
)
def test_special_lens_has_a_margin_for_each_family(overall, difference, foresight, raw, said):
    verdicts = judged({"a": overall}, overall, difference)
    assert verdicts["special lens", "foresight"].answer == foresight
    assert verdicts["special lens", "raw"].answer == raw
    assert said in verdicts["special lens", "foresight"].sentence


@pytest.mark.parametrize(
    ("kinds", "answer"),
    [
        ({"a": YES, "b": YES}, "yes"),
        ({"a": YES, "b": (*YES, 5), "c": NO}, "no"),
        ({"a": YES, "b": UNSURE}, "inconclusive"),
        ({"a": UNSURE, "b": (*YES, 5)}, "too few questions"),
        ({"a": YES}, "one kind"),
    ],
)
def test_kinds(kinds, answer):
    verdict = judged(kinds)["kinds"]
    assert verdict.answer == answer
    for kind, figures in kinds.items():
        lift = effect(*figures)
        assert f"{kind} {effect_phrase(lift.mean, lift.low, lift.high)}" in verdict.sentence


@pytest.mark.parametrize(
    ("overlap", "answer"),
    [
        ((0.6, 0.8), "yes"),
        ((0.4, 0.6), "partly"),
        ((0.1, 0.3), "no"),
        ((0.6, 0.8, 11), "too few questions"),
    ],
)
def test_agreement(overlap, answer):
    verdict = judged({"a": YES}, overlap=overlap)["agreement"]
    assert verdict.answer == answer
    assert f"{overlap[0]:.0%} to {overlap[1]:.0%}" in verdict.sentence


def test_a_planted_signal_is_found_where_it_is_and_nowhere_else(tmp_path):
    folder = write_synthetic_run(
        tmp_path, 96, signal={"jacobian": 0.4}, reasoning="prompted", top_words=5
    )
    scorecard = scorecard_of(folder)
    answers = {(v.topic, v.lens, v.against, v.metric): v.answer for v in scorecard.verdicts}
    assert scorecard.chosen_layers["jacobian"]["foresight"] == best_layer(5)
    assert answers["foresight", "jacobian", None, "foresight"] == "yes"
    assert answers["timing", "jacobian", None, "timing"] == "yes"
    assert answers["kinds", "jacobian", None, "foresight"] == "yes"
    assert answers["special lens", "jacobian", "logit", "foresight"] == "better"
    assert answers["special lens", "jacobian", "output", "foresight"] == "better"
    assert answers["foresight", "logit", None, "foresight"] == "no"
    assert answers["special lens", "logit", "output", "foresight"] == "neither beats its floor"
    assert "prompted reasoning" in scorecard.verdicts[0].sentence
    assert [each.answer for each in scorecard.conclusions] == ["yes", "inconclusive", "yes", "yes"]
    assert not any("thought" in verdict.sentence for verdict in scorecard.verdicts)
