import math
from dataclasses import replace

import pytest
from scipy import stats

from forelens.scoring.comparison import compare_runs
from tests.support.synthetic_runs import scorecard_of, write_synthetic_run


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    def score(questions, **options):
        path = tmp_path_factory.mktemp("run")
        return scorecard_of(write_synthetic_run(path, questions, layers=1, horizons=[8], **options))

    return score


@pytest.fixture(scope="module")
def weak(scored):
    return scored(48, signal={"jacobian": 0.1})


@pytest.fixture(scope="module")
def strong(scored):
    return scored(64, signal={"jacobian": 0.6})


def foresight(table, lens="jacobian"):
    return table[(table["lens"] == lens) & (table["metric"] == "foresight")]


def test_runs_are_paired_over_the_questions_that_they_share(weak, strong):
    comparison = compare_runs({"weak": weak, "strong": strong})
    (row,) = foresight(comparison.table).itertuples()
    a, b = (foresight(run.by_question).set_index("question_id")["lift"] for run in (strong, weak))
    expected = stats.ttest_rel(a[b.index], b).confidence_interval()
    assert (row.run, row.against_run, row.paired, row.questions) == ("strong", "weak", True, 24)
    assert (row.low, row.high) == pytest.approx(expected)
    assert "The Jacobian lens in strong does better than" in " ".join(comparison.sentences)


def test_verdicts_cover_timing_and_recall_and_allow_for_their_number(weak, strong):
    judged = compare_runs({"weak": weak, "strong": strong}).table.dropna(subset="answer")
    assert set(judged["metric"]) == {"foresight", "timing", "raw", "skip_next"}
    (row,) = foresight(judged).itertuples()
    a, b = (foresight(run.by_question).set_index("question_id")["lift"] for run in (strong, weak))
    expected = stats.ttest_rel(a[b.index], b).confidence_interval(1 - 0.05 / len(judged))
    assert (row.corrected_low, row.corrected_high) == pytest.approx(expected)


def test_two_scorings_of_the_same_readings_are_never_better_or_worse(weak, scored):
    other = scored(48, signal={"jacobian": 0.1}, donors="any")
    judged = compare_runs({"a": weak, "b": other}).table.dropna(subset="answer")
    assert judged["difference"].abs().max() > 0
    assert set(judged["answer"]) == {"same readings"}


def test_the_same_ids_with_other_texts_are_not_paired(weak, strong):
    reworded = replace(strong, question_digests=dict.fromkeys(strong.question_digests, "other"))
    comparison = compare_runs({"weak": weak, "strong": reworded})
    (row,) = foresight(comparison.table).itertuples()
    whole = "split == 'report' and kind == 'all'"
    a, b = (foresight(run.scores.query(whole)).iloc[0] for run in (strong, weak))
    assert not row.paired
    assert row.difference == pytest.approx(a.lift - b.lift)
    assert row.high - row.low == pytest.approx(math.hypot(a.high - a.low, b.high - b.low))
    assert "unpaired" in comparison.sentences[0]


def test_a_lens_of_one_run_is_set_against_the_other_runs_own(weak, scored):
    table = compare_runs({"a": weak, "b": scored(48, lenses=("logit", "tuned"))}).table
    assert set(zip(table["lens"], table["against"], strict=True)) == {
        ("logit", "logit"),
        ("tuned", "jacobian"),
        ("output", "output"),
    }


def test_one_run_has_nothing_to_be_compared_with(weak):
    comparison = compare_runs({"a": weak})
    assert (len(comparison.table), comparison.sentences) == (0, [])
