"""Fitting a future lens, and what a run will and won't do with one."""

import shutil
from itertools import islice
from types import SimpleNamespace

import pytest
import torch

import forelens as fl
from forelens.errors import InputError, LensError, SettingsError
from forelens.lenses import future
from forelens.lenses.catalog import resolve_lenses
from forelens.lenses.foresight_map import expected_targets
from forelens.lenses.reading import all_states
from forelens.lenses.text_baseline import text_features
from forelens.lenses.training_prompts import training_prompts
from forelens.scoring.words import Words
from forelens.settings import DEFAULT_MODEL
from tests.support.tiny_models import tiny_model

SMALL = {"tokens": 24 * 48, "max_new_tokens": 48, "layers": [1]}
STUDY = {"limit": 8, "max_new_tokens": 48, "positions": 3, "horizons": [8], "lenses": ["logit"]}


@pytest.fixture(scope="module", autouse=True)
def few_steps():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("forelens.lenses.foresight_map.LEAST_STEPS", 5)
        yield


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def lens(model):
    return fl.fit_future(model, **SMALL)


@pytest.fixture(scope="module")
def plain_run(model, tmp_path_factory):
    return fl.run(fl.Study(**STUDY), tmp_path_factory.mktemp("future") / "run", model=model)


def grown(run, model, lenses, tmp_path):
    return fl.run(
        out=shutil.copytree(run.path, tmp_path / "run"),
        lenses=lenses,
        model=model,
        study=fl.Study(limit=8),
    )


def test_a_lens_is_fitted_and_read_on_any_device(device):
    model = tiny_model(device=device)
    lens = fl.fit_future(model, **SMALL)
    traces = fl.generate(model, ["Why?"], max_new_tokens=80)
    readings = fl.read(model, traces, [lens], positions=2)
    assert readings.query("lens != 'logit'").groupby("lens")["layer"].max().to_dict() == {
        "future": 1,
        "text": -1,
        "output": 3,
    }


def test_expected_targets_equal_a_plain_loop(model):
    ids, words = model.probe_ids(60), Words(model.chat.vocabulary)
    positions = range(20, 50, 2)
    states = all_states(model, [ids], [range(20, 60)], [3])[3]
    rows, mass = expected_targets(model, ids, states, positions)
    best = model.head.logits(states).topk(32)
    for number, t in enumerate(positions):
        chances = torch.zeros(model.head.tokens)
        for index in range(t + 4, min(t + 24, 60) + 1):
            seen, seen_at, _ = words.first_occurrences(ids)
            for token, chance in zip(
                *(e[index - 21] for e in (best.indices, best.values.softmax(-1))), strict=True
            ):
                is_new = words.of_token[token] not in seen[seen_at < index]
                chances[token] += chance * (
                    is_new and words.content_mask([ids[index - 1], token])[1]
                )
        assert mass[number] == pytest.approx(chances.sum().item(), abs=1e-4)
        expected = chances @ model.head.gained_rows(torch.arange(len(chances))) / chances.sum()
        torch.testing.assert_close(rows[number], expected, atol=1e-4, rtol=0)


def test_the_text_baseline_sees_nothing_after_its_position(model):
    ids = model.probe_ids(40)
    whole = text_features(model, ids, [0, 20, 39])
    torch.testing.assert_close(whole[:2], text_features(model, ids[:21], [0, 20]))
    assert not torch.allclose(whole[1], text_features(model, [*ids[:5], *ids[24:]], [20])[0])


def test_a_saved_lens_reads_alike_with_its_baseline(model, lens, tmp_path):
    fl.save_lens(lens, tmp_path / "lens.safetensors")
    loaded, traces = fl.load_lens(tmp_path / "lens.safetensors"), fl.generate(model, ["Why?"])
    assert fl.read(model, traces, [loaded]).equals(fl.read(model, traces, [lens]))
    assert loaded.trained_on == lens.trained_on


@pytest.mark.parametrize("stage", ["_examples", "_train"])
def test_a_stopped_fit_goes_on_to_the_same_lens(model, lens, stage, tmp_path, monkeypatch, capsys):
    work, calls = getattr(future, stage), []

    def interrupted(*arguments):
        calls.append(stage)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return work(*arguments)

    monkeypatch.setattr(future, "SHARD_THOUGHTS", 11)
    monkeypatch.setattr(future, stage, interrupted)
    with pytest.raises(KeyboardInterrupt):
        fl.fit_future(model, out=tmp_path / "lens.safetensors", **SMALL)
    capsys.readouterr()
    resumed = fl.fit_future(model, out=tmp_path / "lens.safetensors", **SMALL)
    assert len(calls) == 3 and "Thinking" not in capsys.readouterr().err
    torch.testing.assert_close(resumed.to_tensors(), lens.to_tensors(), atol=0.02, rtol=0)
    assert not list(tmp_path.glob("*.work/states"))


def test_held_out_thoughts_are_read_once_for_all_layers(model, monkeypatch):
    asked, options = [], {"tokens": 32 * 80, "max_new_tokens": 80}
    alone = fl.fit_future(model, layers=[2], **options).provenance["held_out_lifts"]
    monkeypatch.setattr(future, "all_states", lambda *a: asked.append(a[-1]) or all_states(*a))
    together = fl.fit_future(model, layers=[0, 1, 2], **options).provenance["held_out_lifts"]
    assert asked == [[0, 1, 2]]
    assert together[2:] == alone != [None]


def test_a_run_scores_the_baseline_beside_each_lens(model, lens, plain_run, tmp_path):
    other = fl.fit_future(model, seed=1, **SMALL)
    other.name = "other"
    results = grown(plain_run, model, [lens, other], tmp_path)
    assert {"future", "text", "other", "text (other)"} <= set(results.scores["lens"])
    rivals = {v.lens: v.against for v in results.verdicts if v.topic == "text"}
    assert rivals == {"logit": "text", "future": "text", "other": "text (other)"}
    ours, theirs = (
        r.scores.query("lens == 'logit'").reset_index(drop=True) for r in (results, plain_run)
    )
    assert ours.equals(theirs)


def test_a_lens_trained_on_reported_questions_is_refused(model, plain_run, tmp_path):
    file = tmp_path / "questions.txt"
    file.write_text("\n".join(f" {q.text.upper()}" for q in fl.load_questions().questions[::50]))
    file.write_text(file.read_text() + "\n" + fl.load_questions().questions[1].text)
    leaky = fl.fit_future(model, questions=file, **SMALL)
    with pytest.raises(LensError, match=r"trained on \d questions? that this run reports"):
        grown(plain_run, model, [leaky], tmp_path)
    assert set(fl.Results.load(tmp_path / "run").readings["lens"]) == {"logit", "output"}


def test_given_a_run_only_its_select_half_is_used(model, plain_run, tmp_path):
    lens = fl.fit_future(model, traces=plain_run, layers=[0, 1, 2])
    texts = {q.id: q.text for q in fl.load_questions().questions}
    for question_id, half in plain_run.scorecard.split.items():
        assert (texts[question_id] in lens.trained_on) == (half == "select")
    for best in (0, 2):
        lens.provenance["best_layer"] = best
        scorecard = grown(plain_run, model, [lens], tmp_path / str(best)).scorecard
        assert set(scorecard.chosen_layers["future"].values()) == {best}
    assert "held out of its training" in " ".join(scorecard.notes)


def test_a_lens_object_may_say_what_it_was_trained_on(model, plain_run, tmp_path):
    def own(**record):
        return SimpleNamespace(name="own", layers=[1], transport=lambda h, _: h, **record)

    def sentences(lens, name):
        return " ".join(map(str, grown(plain_run, model, [lens], tmp_path / name).verdicts))

    assert "can't tell what this lens was trained on" in sentences(own(), "silent")
    assert "can't tell what" not in sentences(own(trained_on=["Why?"]), "clean")
    with pytest.raises(LensError, match="trained on 4 questions"):
        sentences(own(trained_on=fl.load_questions().questions), "leaky")


def test_mistakes_get_a_message(model, tmp_path):
    with pytest.raises(SettingsError, match="layers must be"):
        fl.fit_future(model, layers=[9])
    with pytest.raises(InputError, match="two questions or more"):
        fl.fit_future(model, tokens=10)
    with pytest.raises(LensError, match="forelens fit future --model"):
        resolve_lenses(["future"], "gpt2")


@pytest.mark.real_model
def test_the_shipped_lens_shares_no_prompt_with_the_bank(smollm2):
    (lens,) = resolve_lenses(["future"], DEFAULT_MODEL)
    made = [q.text for q in islice(training_prompts(smollm2.chat.vocabulary, 0), 12_000)]
    assert all(text in lens.trained_on for text in made)
    assert not any(question.text in lens.trained_on for question in fl.load_questions().questions)
