"""`resample`, on models whose words and answers are fixed at known tokens."""

import shutil

import pandas as pd
import pytest
import torch

import forelens as fl
from forelens.experiments.answer_cuts import CutThought, cuts_of
from forelens.experiments.resampling import answer_ends, forced_answers, forcing_ids
from forelens.model.chat import Chat
from forelens.records import Question
from forelens.store.folder import RunFolder
from tests.support.command import forelens
from tests.support.decider import BARE_WORDS, DECIDED_AFTER, WRITTEN_AFTER, build_decider
from tests.support.instruments import fit_and_run
from tests.support.tiny_models import (
    family_tokenizer,
    sentencepiece_tokenizer,
    tiny_model,
    tiny_tokenizer,
)


def answers_of(results):
    return {each.topic: each for each in results.scorecard.experiments["resampling"].verdicts}


@pytest.fixture(scope="module")
def decided(tmp_path_factory):
    folder = build_decider(tmp_path_factory.mktemp("decider"))
    settings = {"model": folder / "decider", "lenses": "logit", "top_k": 0, "top_p": 1}
    run = fl.run(fl.Study(questions=folder / "questions.jsonl", **settings), folder / "run")
    outcome = forelens("resample", run.path)
    assert outcome.status == 0, outcome.err
    assert len(outcome.out.splitlines()) <= 35
    return fl.Results.load(run.path)


def test_an_answer_that_is_set_at_a_known_token_is_found_to_be_decided_there(decided):
    table = decided.answers[decided.answers["final_answer"] != BARE_WORDS[0]]
    assert table["question_id"].nunique() >= 14
    traces = decided.traces.set_index("question_id")
    for row in table.itertuples():
        trace = traces.loc[row.question_id]
        thought = [*trace["prompt_ids"], *trace["output_ids"]][trace["thought_start"] : row.cut]
        sentences = decided.vocabulary.text(thought).count(".")
        assert row.final_answer == trace["stated_answer"]
        assert row.decided == row.forced_is_final == (sentences >= DECIDED_AFTER)
        assert row.written == (sentences >= WRITTEN_AFTER)
    continued = table.dropna(subset="continued").groupby("decided")["continued"].mean()
    assert continued[True] == 1 and continued[False] < 0.1
    held = table.dropna(subset="floor_logit").groupby("decided")["held_logit"].mean()
    assert held[True] == 1 and held[False] < 0.3


def test_its_verdicts_say_so(decided):
    found = answers_of(decided)
    assert [found[topic].answer for topic in ("decided", "changed", "held")] == ["yes"] * 3
    spoilt = decided.answers.query("share_of_thought == 0 and not correct")
    assert f"mended 0 and spoilt {len(spoilt)}." in found["changed"].sentence
    on_disk = pd.read_csv(decided.path / "answers.csv")
    assert on_disk["forced_answer"].tolist() == decided.answers["forced_answer"].tolist()


def with_one_continuation(decided, tmp_path, part):
    """The run, with this `part` of one continuation as the reply of them all."""
    folder = RunFolder(shutil.copytree(decided.path, tmp_path / "run"))
    rows = pd.read_parquet(folder.path / "trials" / "resampling")
    is_continued = (rows["experiment"] == "continued") & rows["cut"].notna()
    one_reply = rows.loc[is_continued, "output_ids"].iloc[0][part]
    rows["output_ids"] = rows["output_ids"].mask(is_continued, pd.Series([one_reply] * len(rows)))
    rows.loc[is_continued, "answer_start"] = rows.loc[is_continued, "cut"]
    shutil.rmtree(folder.path / "trials" / "resampling")
    (folder.path / "trials" / "resampling").mkdir()
    rows.to_parquet(folder.path / "trials" / "resampling" / "part-000001.parquet")
    return fl.rescore(folder.path)


def test_an_answer_is_not_called_decided_if_continuations_reach_others(decided, tmp_path):
    verdict = answers_of(with_one_continuation(decided, tmp_path, slice(-4, None)))["decided"]
    assert verdict.answer == "inconclusive" and "decided" not in verdict.sentence


def test_a_continuation_that_was_cut_off_before_its_answer_does_not_disagree(decided, tmp_path):
    results = with_one_continuation(decided, tmp_path, slice(-4, -3))
    assert results.answers["continued"].isna().all()


def test_a_larger_limit_adds_only_new_questions(decided, tmp_path):
    run = shutil.copytree(decided.path, tmp_path / "run")
    shutil.rmtree(run / "trials")
    assert fl.resample(run, limit=3, only="answers").answers["question_id"].nunique() == 3
    first = pd.read_parquet(run / "trials" / "resampling").query("experiment == 'forced'")
    pd.testing.assert_frame_equal(fl.resample(run).answers, decided.answers)
    grown = pd.read_parquet(run / "trials" / "resampling").query("experiment == 'forced'")
    assert grown["question_id"][: len(first)].tolist() == first["question_id"].tolist()


class Constant:
    """Reads the same state whatever it is given."""

    name, layers = "constant", (0,)

    def transport(self, states, layer):
        return torch.linspace(-1, 1, states.shape[1]).expand_as(states)


def test_a_readout_that_never_sees_the_question_holds_no_answer(decided, tmp_path):
    run = shutil.copytree(decided.path, tmp_path / "run")
    shutil.rmtree(run / "trials")
    fl.run(decided.study, run, lenses=[Constant()])
    cuts = fl.resample(run, only="answers", lenses=[Constant()]).answers.dropna(subset="held_logit")
    assert 0 < cuts["held_constant"].mean() < 1
    assert (cuts["held_constant"] == cuts["floor_constant"]).all()


@pytest.mark.parametrize("name", ["planner", "improviser"])
def test_resampling_finds_a_planned_word_fixed_and_an_improvised_one_not(
    instruments, name, tmp_path
):
    run = fit_and_run(instruments, name, tmp_path / "run", "--limit", 32)
    results = fl.resample(run, only="words")
    verdict, lifts = answers_of(results)["predictable"], results.resampling.set_index("series")
    assert results.answers is None and set(lifts.index) == {
        "resampled",
        "jacobian",
        "logit",
        "output",
    }
    if name == "planner":
        assert verdict.answer == "yes" and verdict.low > 0.1
        assert abs(lifts.loc["logit", "value"]) < 0.1
    else:
        assert verdict.answer != "yes" and abs(verdict.value) < 0.06


def test_thoughts_that_never_finished_are_counted_apart(run):
    findings = fl.resample(run, only="answers").scorecard.experiments["resampling"]
    assert findings.counts["thoughts that never finished, in answers"] == 4
    assert [each.answer for each in findings.verdicts] == ["too few questions"]


def trace_of(chat, reply, question):
    ids = [*chat.encode_continuation(reply), chat.tokenizer.eos_token_id]
    return chat.trace(question, 0, chat.prompt_ids(question), ids, "stop")


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_text"])
def test_forced_answers_are_those_of_generate(architecture):
    model = tiny_model(architecture)
    trace = trace_of(model.chat, "One is here. Two is there. So three.", Question("q", "Why?"))
    cuts = cuts_of(trace, model.chat.vocabulary)
    stops = sorted(answer_ends(model.chat))
    for cut, ours in zip(cuts, forced_answers(model, [(trace, cut) for cut in cuts]), strict=True):
        ids = forcing_ids(model.chat, trace, cut)
        theirs = model.network.generate(
            model.padded([ids]), max_new_tokens=32, do_sample=False, eos_token_id=stops
        )
        assert ours == theirs[0, len(ids) :].tolist()


@pytest.mark.parametrize(
    ("tokenizer", "reply", "closed"),
    [
        (lambda: family_tokenizer("qwen3"), "<think>\nHm.\n</think>\n\nSo.", "Hm.\n</think>\n\n"),
        (
            lambda: family_tokenizer("gptoss"),
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>A",
            "Hm.<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
        (sentencepiece_tokenizer, "Hm.", "Hm.\n\n"),
    ],
)
def test_a_thought_is_closed_as_its_family_closes_it(tokenizer, reply, closed):
    chat = Chat(tokenizer(), None)
    trace = trace_of(chat, reply, Question("q", "Why?"))
    text = chat.vocabulary.text(forcing_ids(chat, trace, trace.thought_end))
    assert text.endswith(f"{closed}The answer is **")


CHAT = Chat(tiny_tokenizer(), None)


def test_cuts_fall_at_sentence_ends():
    reply = "Steps:\n1. Add 2.5 to J. Doe's sum. Is it so?\nx = 3\n\n好。Done."
    trace = trace_of(CHAT, reply, Question("q", "Why?"))
    before = [CHAT.vocabulary.text(trace.ids[:cut]) for cut in cuts_of(trace, CHAT.vocabulary)]
    assert [text[-4:] for text in before[1:]] == ["sum.", " so?", " = 3", "\n\n好。", "one."]


CITIES = Question("q", "Which?\n\nA. Rome\nB. Oslo", answer="B", choices=("Rome", "Oslo"))
PETS = Question("q", "Which animals have trunks?", answer="elephants")
SUM = Question("q", "What is 9 plus 3?", answer="12")


@pytest.mark.parametrize(
    ("question", "reply", "forced", "final", "decided_at", "written"),
    [
        (SUM, "Take 120. It is twelve. The answer is 12.", "12|11|12.0|12", "12", 2, "0011"),
        (SUM, "Take 9. Add 4. The answer is 13.", "12|13|13 apples|13", "13", 1, "0001"),
        (SUM, "Take 9. Add 4. The answer is 13.", "12|13|13|14", None, None, None),
        (SUM, "Step 12: add. We get 12. The answer is 12.", "3 * 4 = 12|4|12|12", "12", 2, "0011"),
        (CITIES, "Okay, A. Rome, or B. Oslo? So B is correct. Good.", "A|A|B|B", "B", 2, "0011"),
        (
            PETS,
            "Okay, hmm. An elephant. Answer: elephants",
            "x|x|elephants|elephants",
            "elephants",
            2,
            "0011",
        ),
        (CITIES, "Let me see. The answer is B. Good.", "A|Oslo|B. Oslo", "B", 1, "001"),
        (
            Question("q", "Name a city."),
            "Let me see. I say New York. The answer is New York.",
            "Paris|New York|new york|New York",
            "New York",
            1,
            "0011",
        ),
    ],
)
def test_answers_may_be_numbers_options_or_several_tokens(
    question, reply, forced, final, decided_at, written
):
    trace = trace_of(CHAT, reply, question)
    answers = [CHAT.encode(f"{each}**.") for each in forced.split("|")]
    thought = CutThought(trace, question, CHAT.vocabulary, cuts_of(trace, CHAT.vocabulary), answers)
    assert (thought.final and thought.final.answer) == final
    if final:
        assert thought.decided_at == decided_at
        assert "".join(map(str, thought.is_written.astype(int))) == written


def test_a_forced_answer_that_runs_on_is_missing_and_not_wrong():
    trace = trace_of(CHAT, "The answer is 12.", SUM)
    answers = [CHAT.encode("9 + 3 = 1"), [*CHAT.encode("12"), CHAT.tokenizer.eos_token_id]]
    thought = CutThought(trace, SUM, CHAT.vocabulary, cuts_of(trace, CHAT.vocabulary), answers)
    assert (thought.forced, thought.forced_correct) == (["", "12"], [None, True])
