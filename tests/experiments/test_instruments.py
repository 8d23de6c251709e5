"""The whole instrument, through the real commands, where the right answers are known."""

from unittest import mock

import pandas as pd
import pytest

import forelens as fl
from forelens.scoring.words import Words
from forelens.store.folder import RunFolder
from tests.support.command import forelens
from tests.support.faults import succeed
from tests.support.instruments import fit_and_run

NO_CHART_FILES = (
    "forelens.report.page.export_charts",
    lambda *_: {},
)


@pytest.fixture(scope="module")
def planner(instruments):
    with mock.patch(*NO_CHART_FILES):
        run = fit_and_run(instruments, "planner", instruments / "planner-run")
        assert forelens("steer", run).status == 0
    assert forelens("thinking", run, "--removals").status == 0
    return fl.Results.load(run)


@pytest.fixture(scope="module")
def improviser(instruments):
    with mock.patch(*NO_CHART_FILES):
        run = fit_and_run(instruments, "improviser", instruments / "improviser-run")
        assert forelens("steer", run, "--only", "remove", "--only", "swap").status == 0
    return fl.Results.load(run)


def verdict(results, topic, lens="jacobian", against=None, metric=None):
    (found,) = (
        each
        for each in results.verdicts
        if (each.topic, each.lens, each.against) == (topic, lens, against)
        and metric in (None, each.metric)
    )
    return found


def values(effects, experiment, outcome, **labels):
    """By direction."""
    rows = effects[(effects["experiment"] == experiment) & (effects["outcome"] == outcome)]
    for column, label in labels.items():
        rows = rows[rows[column] == label]
    return rows.set_index("direction")["value"]


def trials_of(results, name):
    return pd.read_parquet(results.path / "trials" / name)


def test_only_the_jacobian_lens_reads_the_planner(planner):
    assert verdict(planner, "foresight").answer == "yes"
    assert verdict(planner, "foresight").value > 0.2
    assert abs(verdict(planner, "foresight", "logit").value) < 0.03
    for rival in ("logit", "output"):
        assert (
            verdict(planner, "special lens", against=rival, metric="foresight").answer == "better"
        )


def test_the_planner_uses_the_word_that_it_holds(planner):
    assert verdict(planner, "remove").answer == "yes"
    assert verdict(planner, "remove", against="logit").answer == "better"
    change = values(planner.steering, "remove", "change in the word's log probability", dose=1)
    assert change["jacobian"] < -0.4
    assert (change.drop("jacobian").abs() < -change["jacobian"] / 3).all()


def test_the_planners_answer_follows_a_swap(planner):
    assert verdict(planner, "swap").answer == "yes"
    follows = values(planner.steering, "swap", "share of answers that follow the swap", dose=1)
    assert follows.to_dict() == {"jacobian": 1, "logit": 0, "unrelated": 0, "random": 0}


def test_the_planner_writes_a_planted_word_later_and_a_logit_direction_at_once(planner):
    later = values(planner.steering, "plant", "share written later, and not at once", dose=2)
    at_once = values(planner.steering, "plant", "share written at once", dose=2)
    assert later["jacobian"] > later.drop("jacobian").max()
    assert at_once["logit"] > 0.5 > at_once["jacobian"]


@pytest.mark.parametrize("name", ["planner", "improviser"])
def test_the_future_lens_tells_them_apart(instruments, name, tmp_path):
    """A cue is no content word, so once it has passed, only the state holds what it stands for."""
    asked, lens = tmp_path / "training.txt", tmp_path / "future.safetensors"
    asked.write_text("".join(f"Say {number} things.\n" for number in range(32)))
    model = instruments / name
    fit = ("fit", "future", "--model", model, "--questions", asked, "--tokens", 20_000)
    succeed(*fit, "--layers", "0,2", "--out", lens)
    with mock.patch(*NO_CHART_FILES):
        results = fl.Results.load(fit_and_run(instruments, name, tmp_path / "run", "--lens", lens))
    holds, beyond, special, _, _ = results.conclusions
    lift, lead = verdict(results, "foresight", "future"), verdict(results, "text", "future", "text")
    if name == "planner":
        assert (holds.answer, beyond.answer, special.answer) == ("yes", "yes", "yes")
        assert results.scorecard.chosen_layers["future"]["foresight"] == 2
        assert lift.low > 0.2 and lead.low > 0.15
    else:
        assert "yes" not in (holds.answer, beyond.answer, special.answer)
        assert abs(lift.value) < 0.03


def test_the_improviser_gives_neither(improviser):
    foresight = verdict(improviser, "foresight")
    assert foresight.answer != "yes" and abs(foresight.value) < 0.03
    assert (
        verdict(improviser, "special lens", against="logit", metric="foresight").answer != "better"
    )
    remove = verdict(improviser, "remove")
    assert remove.answer != "yes" and abs(remove.value) < 0.01
    assert verdict(improviser, "swap").answer == "model too weak"


def test_the_planner_reads_its_answer_early_and_loses_it_when_silenced(planner):
    assert verdict(planner, "readability", metric="answer, not thinking").answer == "yes"
    unthinking = {"effects": planner.thinking, "condition": "not thinking"}
    lead = "tokens from first reading the answer to writing it"
    # The template puts nine tokens between the cue and the answer.
    assert values(experiment="readability", outcome=lead, **unthinking)["jacobian"] >= 10
    right = values(experiment="removal", outcome="share that reach the right answer", **unthinking)
    assert right["jacobian"] < 0.4 and (right.drop("jacobian") > 0.9).all()
    # With a thought it forgets the question, so there is no accuracy to lose.
    assert verdict(planner, "thinking").answer == "model too weak"


def test_unedited_thoughts_are_the_runs_own(planner):
    rows = trials_of(planner, "thinking").query("experiment == 'modes' and thinking")
    written = planner.traces.set_index("question_id")["output_ids"]
    assert len(rows) == 24
    assert all(list(r.output_ids) == list(written[r.question_id]) for r in rows.itertuples())


def test_dose_0_is_stored_exactly_as_the_unedited_run(planner):
    rows = trials_of(planner, "steering")
    unedited, dose_0 = (
        rows.query("direction == @direction and dose == 0")[["output_ids", "log_probs"]].map(list)
        for direction in ("none", "jacobian")
    )
    assert len(unedited) > 72 and unedited.to_numpy().tolist() == dose_0.to_numpy().tolist()


def test_trials_are_reported_questions_with_words_absent_from_their_traces(planner):
    folder, rows = RunFolder(planner.path), trials_of(planner, "steering")
    traces = {trace.question_id: trace for trace in folder.read_traces()}
    words = Words(folder.read_vocabulary())
    assert {planner.scorecard.split[each] for each in rows["question_id"]} == {"report"}
    for row in rows.query("direction == 'none'").itertuples():
        ids, position = traces[row.question_id].ids, int(row.position)
        assert row.unrelated not in ids and row.unrelated != row.token
        if row.experiment == "plant":
            assert row.token not in ids
        if row.experiment == "remove":
            assert words.targets(ids, position)[words.of_token[int(row.token)]] == row.lag


def test_the_report_shows_both_experiments(planner):
    page = planner.report_path.read_text(encoding="utf-8")
    assert 'id="steering"' in page and 'id="thinking"' in page
    assert "Jacobian direction to write it" in page
