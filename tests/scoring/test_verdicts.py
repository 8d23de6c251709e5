from types import SimpleNamespace

import pandas as pd
import pytest

from forelens.report.results import scorecard_of
from forelens.scoring.intervals import Effect
from forelens.scoring.verdicts import caveat, study_verdicts
from forelens.settings import Study
from forelens.wording import effect_phrase
from tests.support.synthetic_runs import best_layer, write_synthetic_run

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
        (effect(*NO, targets=250), "inconclusive", "only 250 targets. A run of about 200 "),
        (effect(0, 0, targets=999), "inconclusive", "about 49 questions"),
        (effect(*UNSURE), "inconclusive", "about 200 questions"),
        (effect(-0.03, 0.03), "inconclusive", "about 440 questions"),
        (effect(*YES, questions=11), "too few questions", "11 reported questions"),
    ],
)
def test_lifts(lift, answer, said):
    assert lift.judge_lift() == answer
    added = caveat(lift, answer, questions=48)
    assert said in added if said else not added


@pytest.mark.parametrize(
    ("difference", "beats_floor", "answer"),
    [
        (effect(*YES, questions=11), False, "too few questions"),
        (effect(*YES), False, "neither beats its floor"),
        (effect(*YES), True, "better"),
        (effect(0.001, 0.009), True, "better"),
        (effect(-0.009, -0.001), True, "worse"),
        (effect(*NO), True, "equivalent"),
        (effect(*NO, targets=999), True, "inconclusive"),
        (effect(*UNSURE), True, "inconclusive"),
    ],
)
def test_differences(difference, beats_floor, answer):
    assert difference.judge_difference(either_beats_floor=beats_floor) == answer


def test_a_bound_near_zero_shows_its_side():
    assert effect_phrase(0.01, 0.0003, 0.02) == "+0.0100 (95% interval +0.0003 to +0.0200)"


def judged(kinds, overall=YES, difference=YES, overlap=(0.6, 0.8)):
    """The verdicts on tables in which both lenses have these intervals, by topic."""

    def row(figures, **cells):
        found = effect(*figures)
        means = dict.fromkeys(["lift", "difference", "value"], found.mean)
        return vars(found) | means | {"lens": "jacobian", "horizon": 24} | cells

    scores = [
        row(figures, lens=lens, kind=kind, metric=metric, layer=3, split="report", chosen=True)
        for lens in ("logit", "jacobian")
        for kind, figures in ({"all": overall} | kinds).items()
        for metric in ("foresight", "timing", "raw")
    ]
    comparisons = [row(difference, against="logit", metric=m) for m in ("foresight", "raw")]
    agreement = [
        row(overlap, lens="logit", other="jacobian", measure=m) for m in ("top token", "hits")
    ]
    tables = map(pd.DataFrame, (scores, comparisons, agreement))
    lenses = [SimpleNamespace(name=name) for name in ("logit", "jacobian")]
    manifest = SimpleNamespace(lenses=lenses, model=SimpleNamespace(reasoning="native"))
    run = SimpleNamespace(manifest=manifest, questions=range(48))
    verdicts = study_verdicts(run, Study(), *tables)
    return {(v.topic, v.metric) if v.topic == "special lens" else v.topic: v for v in verdicts}


@pytest.mark.parametrize(
    ("overall", "answer", "said"),
    [
        (YES, "yes", "The Jacobian lens reads words of the thought before they are written"),
        (NO, "no", "no better than its floor"),
        (UNSURE, "inconclusive", "questions would settle it"),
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
        (YES, (-0.02, 0.02), "inconclusive", "equivalent", "would settle it"),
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
    folder = write_synthetic_run(tmp_path, 96, signal={"jacobian": 0.4}, reasoning="prompted")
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
    assert not any("thought" in verdict.sentence for verdict in scorecard.verdicts)
