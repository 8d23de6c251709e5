"""Made-up trials, whose right verdicts are plain, scored with no model."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from forelens.experiments.effects import effect_of
from forelens.experiments.steering import STEERING_TRIALS, arms_of
from forelens.experiments.thinking import THINKING_TRIALS
from forelens.questions.question_set import split_halves
from forelens.records import Vocabulary
from tests.support.synthetic_runs import scorecard_of, write_synthetic_run

EXTRA = [" Paris", " Rome", " France", " eight", "8", " 1", "2", " twelve", " filler"]
EXTRA += [f" answer{first}{second}" for first, second in product("bcdfghj", repeat=2)]
SETTINGS = {"lens": "jacobian", "band": [0], "removal_layers": [0]}


class Run:
    """48 questions whose answer is Paris, by way of France."""

    def __init__(self, path, **fields):
        self.folder = folder = write_synthetic_run(path, 48, layers=1, positions=1)
        known = folder.read_vocabulary()
        folder.write_vocabulary(Vocabulary((*known.pieces, *map(str.encode, EXTRA)), known.special))
        self.token = {text.strip(): len(known) + n for n, text in enumerate(EXTRA)}
        facts = {"answer": "Paris", "middle": "France", "swap_to": "Italy", "swap_answer": "Rome"}
        questions = [replace(each, **facts | fields) for each in folder.read_questions()]
        if fields.get("answer") == "own":
            questions = [replace(q, answer=self.own_word(q.id)) for q in questions]
        folder.write_questions(questions)
        self.reported = [
            id_ for id_, half in split_halves(questions, 0).items() if half == "report"
        ]

    def own_word(self, question_id):
        return EXTRA[-1 - int(question_id[1:])].strip()

    def ids(self, text):
        return [self.token[word] for word in text.split()]

    def findings(self, name, schema, rows):
        with self.folder.trials(name).appending() as appender:
            appender.append(pa.Table.from_pylist(rows, schema))
        planned = {row["experiment"]: self.reported for row in rows}
        experiments = {name: SETTINGS | {"questions": planned}}
        self.folder.write_manifest(replace(self.folder.read_manifest(), experiments=experiments))
        return scorecard_of(self.folder).experiments[name]

    def steering(self, experiment, outcome, trials=1):
        """`outcome(number of the question, direction, dose)` gives a row's other columns."""
        cells = product(enumerate(self.reported), range(trials), arms_of(experiment))
        rows = [
            {"experiment": experiment, "question_id": id_, "trial": trial}
            | arm._asdict()
            | outcome(number, *arm)
            for (number, id_), trial, arm in cells
        ]
        return self.findings("steering", STEERING_TRIALS, rows)

    def thinking(self, reply, directions=("none",), output=lambda tops: [[0]] * len(tops)):
        """`reply(number, thinking, direction)` gives the thought, the answer and what is read."""
        rows = []
        cells = product(enumerate(self.reported), (True, False), directions)
        for (number, id_), thinking, direction in cells:
            thought, answer, read = reply(number, thinking, direction)
            prompt, written = self.ids("filler filler"), self.ids(f"{thought} {answer or ''}")
            tops = [self.ids(read.get(at, "filler")) for at in range(len(prompt + written))]
            rows.append(
                {"question_id": id_, "thinking": thinking, "direction": direction}
                | {"experiment": "modes" if direction == "none" else "removal"}
                | {"prompt_ids": prompt, "output_ids": written}
                | {"answer_start": answer and 2 + len(self.ids(thought))}
                | {"ending": "stop" if answer else "length"}
                | {"read_from": 0, "jacobian_ids": tops, "logit_ids": tops}
                | {"next_token_ids": output(tops)}
            )
        return self.findings("thinking", THINKING_TRIALS, rows)


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


def value(findings, outcome, direction, **labels):
    rows = findings.effects.query("outcome == @outcome and direction == @direction")
    for column, label in labels.items():
        rows = rows[rows[column] == label]
    return rows["value"].item()


@pytest.mark.parametrize(
    ("own", "others", "answer"),
    [
        ({"jacobian": -1}, {}, "yes"),
        ({"jacobian": -1}, {"jacobian": -1}, "no"),
        ({"jacobian": -1, "random": -1}, {}, "no"),
        ({"jacobian": -1, "unrelated": -2}, {}, "no"),
        ({"jacobian": 0.5, "unrelated": 1, "random": 1}, {"jacobian": 1}, "no"),
    ],
)
def test_removing_needs_a_loss_beyond_the_other_tokens_and_every_control(run, own, others, answer):
    def outcome(number, direction, dose):
        log_probs = np.full(24, dose * others.get(direction, 0)) - number
        log_probs[6] = dose * own.get(direction, 0) - 3 * number
        return {"lag": 7, "foreseen_by": "logit", "log_probs": log_probs}

    findings = run.steering("remove", outcome, trials=5)
    assert findings.verdicts[0].answer == answer
    assert (
        value(findings, "change in the word's log probability", "jacobian", dose=1)
        == own["jacobian"]
    )


def test_a_planted_word_counts_at_lags_4_to_48_and_not_if_it_came_before(run):
    lags = {"jacobian": [4], "logit": [3, 9], "unrelated": [], "random": [48]}

    def outcome(number, direction, dose):
        due = lags[direction] if dose else []
        words = ("Rome" if lag in due else "filler" for lag in range(1, 49))
        written = {"output_ids": run.ids(" ".join(words)), "log_probs": [-1 - dose] * 48}
        return written | {"token": run.token["Rome"]}

    findings = run.steering("plant", outcome)
    later = [value(findings, "share written later, and not at once", d, dose=1) for d in lags]
    assert later == [1, 0, 0, 1]
    assert value(findings, "share written at once", "logit", dose=1) == 1
    assert findings.effects.query("dose == 2")["value"].min() == -2
    assert findings.verdicts[0].answer != "yes"


def test_a_word_that_is_never_written_in_few_trials_is_inconclusive(run):
    written = {"output_ids": run.ids("filler " * 48), "log_probs": [-1] * 48}
    findings = run.steering("plant", lambda *_: written | {"token": run.token["Rome"]})
    assert findings.verdicts[0].answer == "inconclusive"
    assert findings.verdicts[0].sentence.endswith("but on only 72 trials.")


@pytest.mark.parametrize(("known", "answer"), [(16, "yes"), (11, "model too weak")])
def test_a_swap_is_scored_on_the_questions_answered_rightly_unedited(run, known, answer):
    def outcome(number, direction, dose):
        follows = number >= known or (direction, dose) == ("jacobian", 1)
        return {"output_ids": run.ids("Rome" if follows else "Paris"), "ending": "stop"}

    findings = run.steering("swap", outcome)
    assert findings.verdicts[0].answer == answer
    assert value(findings, "share of answers that follow the swap", "random", dose=1) == 0
    assert findings.counts["questions answered wrongly unedited, in swap"] == 24 - known


def test_a_swap_with_no_question_names_the_columns_that_it_needs(tmp_path):
    folder = Run(tmp_path, middle=None).folder
    experiments = {"steering": SETTINGS | {"questions": {"swap": []}}}
    folder.write_manifest(replace(folder.read_manifest(), experiments=experiments))
    (verdict,) = scorecard_of(folder).experiments["steering"].verdicts
    assert "middle, swap_to and swap_answer" in verdict.sentence


@pytest.mark.parametrize(("asked", "answer"), [(11, "too few questions"), (12, "model too weak")])
def test_a_model_is_too_weak_only_if_it_was_asked_enough(run, asked, answer):
    run.reported = run.reported[:asked]
    assert run.thinking(lambda *_: ("", "Rome", {})).verdicts[-1].answer == answer


def test_only_what_follows_the_thought_is_graded_and_cut_off_thoughts_are_apart(run):
    def reply(number, thinking, _):
        replies = [("Paris", None), ("Paris", "Rome"), ("Rome", "Paris")]
        return (*(replies[number % 3] if thinking else ("", "Rome")), {})

    findings = run.thinking(reply)
    assert value(findings, "share right", "none", condition="thinking") == 0.5
    assert findings.counts["thoughts cut off, and not graded"] == 8


@pytest.mark.parametrize(
    ("harmed", "answer"),
    [
        ({("jacobian", False)}, "yes"),
        ({("jacobian", False), ("jacobian", True)}, "inconclusive"),
        ({("jacobian", False), ("random", False)}, "inconclusive"),
    ],
)
def test_the_interaction_must_pass_0_and_the_random_control(run, harmed, answer):
    def reply(number, thinking, direction):
        return "", "Rome" if (direction, thinking) in harmed else "Paris", {}

    findings = run.thinking(reply, ("none", "jacobian", "logit", "random"))
    interaction, against_logit = (each for each in findings.verdicts if each.topic == "thinking")
    assert interaction.answer == answer
    assert against_logit.value == interaction.value


def test_a_readout_that_every_question_shares_has_no_lift_however_long_the_thought(run):
    def reply(number, thinking, _):
        return "filler " * number, "France Paris", {1: "France", 12: "Paris"}

    verdicts = [each for each in run.thinking(reply).verdicts if each.topic == "readability"]
    assert [each.value for each in verdicts] == [0] * 4


@pytest.mark.parametrize(
    ("answer", "spelled", "read"), [("8", "8", "eight"), ("12", "1 2", "twelve")]
)
def test_a_number_is_read_by_its_word_and_only_before_it_is_written(
    tmp_path, answer, spelled, read
):
    def reply(number, thinking, _):
        # The number is first written at position 5.
        return f"filler filler filler {spelled} filler", read, {1 if thinking else 5: read}

    findings = Run(tmp_path, answer=answer).thinking(reply)
    share = "share in which the answer is read before it is written"
    lead = "tokens from first reading the answer to writing it"
    assert value(findings, share, "jacobian", condition="thinking") == 1
    assert value(findings, share, "jacobian", condition="not thinking") == 0
    assert value(findings, lead, "jacobian") == 4


@pytest.mark.parametrize(("lead", "share"), [(3, 0), (4, 1)])
def test_knowing_the_next_few_tokens_is_not_reading_early(run, lead, share):
    findings = run.thinking(lambda *_: ("filler " * 6, "Paris", {8 - lead: "Paris"}))
    early = "share in which the answer is read 4 or more tokens before it is written"
    assert value(findings, early, "jacobian", condition="thinking") == share


def test_questions_weigh_alike_and_no_hits_still_leave_an_interval():
    index = pd.Index(["a", "a", "a", "b"], name="question_id")
    assert effect_of(pd.Series([1, 1, 1, 0], index)).mean == 0.5
    none = effect_of(pd.Series(0, pd.RangeIndex(100, name="question_id")), share=True)
    assert none.high == pytest.approx(3 / 100, rel=0.1)


def readability(findings):
    (found,) = (each for each in findings.verdicts if each.metric == "answer, thinking")
    return found


def test_replies_that_never_write_the_word_are_counted_apart(run):
    def reply(number, *_):
        return "filler " * 9, "Paris" if number % 4 else "Rome", {} if number % 4 else {1: "Paris"}

    findings = run.thinking(reply)
    assert "ahead in 0% of the 18 of 24 replies that write it" in readability(findings).sentence
    assert findings.counts["replies that never write the answer, in readability"] == 12
    apart = "share in which the answer is read, of the replies that never write it"
    assert value(findings, apart, "jacobian", condition="thinking") == 1


@pytest.mark.parametrize(
    ("output", "answer", "said"),
    [
        (lambda tops: [[0]] * len(tops), "yes", "+1.000"),
        (lambda tops: tops, "inconclusive", "+0.000"),
        (lambda _: None, "inconclusive", "older trials lack"),
    ],
    ids=["blind", "as good", "not stored"],
)
def test_readability_must_pass_the_models_own_output(tmp_path, output, answer, said):
    run = Run(tmp_path, answer="own")

    def reply(number, *_):
        word = run.own_word(run.reported[number])
        return "filler " * 9, word, {1: word}

    found = readability(run.thinking(reply, output=output))
    assert (found.answer, found.value) == (answer, 1)
    assert said in found.sentence.partition("over its floor")[2]
