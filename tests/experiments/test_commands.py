"""Resuming, growing and refusing, on a small run of the planner."""

import json
import pickle
import shutil
from dataclasses import replace

import pandas as pd
import pytest
import transformers

import forelens as fl
from forelens.pipeline import experiment as experiment_module
from forelens.scoring import score
from forelens.store.folder import RunFolder
from forelens.traces import generating
from forelens.workers.pool import LocalPool
from tests.support.command import forelens
from tests.support.decider import build_decider
from tests.support.faults import in_small_steps
from tests.support.instruments import SHORT, fit_and_run

STEER = ("steer", "--only", "remove", "--only", "swap")
THINK = ("thinking", "--removals", "--limit", 2)


class Shards(list):
    fatal = None
    """How many are run before the machine is lost."""


@pytest.fixture(autouse=True)
def shards(monkeypatch):
    """The shards of trials that have been run, of a question or two. They travel as on Ray."""
    done, whole_map = Shards(), LocalPool.map

    def counted_map(pool, work, shards):
        for shard in shards:
            for result in whole_map(pool, *pickle.loads(pickle.dumps((work, [shard])))):
                if getattr(result, "table", None):
                    if len(done) == done.fatal:
                        raise fl.ForelensError("The machine was lost.")
                    done.append(result)
                yield result

    monkeypatch.setattr(LocalPool, "map", counted_map)
    monkeypatch.setattr(experiment_module, "MOST_ROWS", {"cpu": 4})
    with in_small_steps():
        yield done


def succeed(command, run, *flags):
    outcome = forelens(*command, run, "--device", "cpu", *flags)
    assert outcome.status == 0, outcome.err
    return fl.Results.load(run)


def refusal(*arguments):
    outcome = forelens(*arguments)
    assert outcome.status == 1
    return outcome.err


def stored(run, name):
    return RunFolder(run).trials(name).read().to_pylist()


def unfinished(results):
    return {verdict.topic for verdict in results.verdicts if verdict.answer == "unfinished"}


@pytest.mark.parametrize(
    ("command", "name", "stop", "topics"),
    [
        (STEER, "steering", 2, {"remove", "swap"}),
        (THINK, "thinking", 1, {"thinking"}),
        (("resample",), "resampling", 9, {"decided"}),
    ],
)
def test_an_interrupted_command_shows_as_unfinished_and_ends_as_an_unbroken_one(
    run, tmp_path, shards, command, name, stop, topics
):
    if name == "resampling":  # The planner's short thoughts have no answer.
        folder = build_decider(tmp_path, questions=8)
        study = {"model": folder / "decider", "lenses": "logit", "horizons": 1, "top_k": 0}
        run = fl.run(fl.Study(questions=folder / "questions.jsonl", **study), folder / "own").path
        shards.clear()
    unbroken = succeed(command, shutil.copytree(run, tmp_path / "unbroken"))
    total = len(shards)
    shards.clear()
    shards.fatal = stop
    assert "The machine was lost" in refusal(*command, run, "--device", "cpu")
    assert forelens("report", run).status == 0
    assert unfinished(fl.Results.load(run)) == topics

    shards.fatal = None
    resumed = succeed(command, run)
    assert len(shards) == total
    assert stored(run, name) == stored(unbroken.path, name)
    pd.testing.assert_frame_equal(getattr(resumed, name), getattr(unbroken, name))
    assert resumed.verdicts == unbroken.verdicts and not unfinished(resumed)


def test_more_questions_and_a_torn_shard_add_only_what_is_missing(run, shards):
    command = ("steer", "--only", "plant")
    results = succeed(command, run, "--limit", 2)
    assert results.scorecard.experiments["steering"].counts == {
        "reported questions beyond the limit, in plant": 2
    }
    first = stored(run, "steering")
    RunFolder(run).trials("steering").files()[0].write_bytes(b"torn")
    succeed(command, run, "--limit", 3)
    assert len(shards) == 4
    assert all(row in stored(run, "steering") for row in first)
    assert set(succeed(command, run, "--limit", 1).steering["questions"]) == {3}
    assert len(shards) == 4


def test_a_grown_run_keeps_its_band_until_the_trials_are_moved_away(run, instruments, monkeypatch):
    before = succeed(STEER, run)
    settings, trials = before.manifest.experiments["steering"], stored(run, "steering")
    assert settings["band"] == [1]

    choose = score.choose_layers
    moved = {"jacobian": {"published": 2, "foresight": 2, "timing": 2}}
    monkeypatch.setattr(score, "choose_layers", lambda *given: choose(*given) | moved)
    fit_and_run(instruments, "planner", run, "--limit", 10, *SHORT)
    assert not unfinished(fl.Results.load(run))
    after = succeed(STEER, run)
    grown = after.manifest.experiments["steering"]
    assert grown | {"questions": None} == settings | {"questions": None}
    assert len(grown["questions"]["swap"]) == 5 and stored(run, "steering")[: len(trials)] == trials
    assert any("now chooses layer 2" in n for n in after.scorecard.experiments["steering"].notes)

    shutil.rmtree(run / "trials" / "steering")
    assert succeed(STEER, run, "--limit", 1).manifest.experiments["steering"]["band"] == [1, 2]


def test_a_runs_own_thoughts_are_not_thought_again(run, instruments, tmp_path, monkeypatch):
    lens = f"jacobian={instruments / 'planner.safetensors'}"
    study = replace(fl.Results.load(run).manifest.study, questions=None, traces=run, lenses=lens)
    imported = fl.run(study, tmp_path / "imported")
    decoded, decode = [], generating.decode

    def counted_decode(model, jobs, *arguments, **options):
        decoded.extend(jobs)
        return decode(model, jobs, *arguments, **options)

    monkeypatch.setattr(generating, "decode", counted_decode)
    fl.thinking(run, limit=2)
    assert len(decoded) == 2
    fl.thinking(imported, limit=2)
    assert len(decoded) == 2 + 4
    assert stored(run, "thinking") == stored(imported.path, "thinking")


def test_removals_are_skipped_where_no_drop_could_show(run):
    results = fl.thinking(run, limit=2)
    assert {row["experiment"] for row in stored(run, "thinking")} == {"modes"}
    assert results.verdicts[-1].answer == "too few questions"
    assert "--removals" in results.verdicts[-1].sentence
    assert callable(fl.thinking)


def test_what_would_mix_trials_is_refused(run, instruments):
    succeed(STEER, run, "--limit", 1)
    manifest = json.loads((run / "run.json").read_text())
    lens = fl.load_lens(instruments / "planner.safetensors")
    doubled = replace(lens, matrices={layer: 2 * each for layer, each in lens.matrices.items()})
    with pytest.raises(fl.ForelensError, match="not the one that this run was read with"):
        fl.steer(run, lenses=[doubled])
    with pytest.raises(fl.ForelensError, match="has no lens named mine"):
        fl.steer(run, lenses=[replace(lens, name="mine")])
    with pytest.raises(fl.ForelensError, match="weights' fingerprint was"):
        fl.steer(run, model=instruments / "improviser", lenses=[replace(lens, provenance={})])
    assert json.loads((run / "run.json").read_text()) == manifest

    manifest["experiments"]["steering"]["window"] = 9
    (run / "run.json").write_text(json.dumps(manifest))
    assert "window was 9 and is now 4" in refusal("steer", run)


def test_mistakes_get_a_message(run, instruments, tmp_path):
    assert "not a forelens run" in refusal("steer", tmp_path / "absent")
    assert not (tmp_path / "absent").exists()
    assert "remove, plant, swap, not 'push'" in refusal("steer", run, "--only", "push")
    assert "limit must be" in refusal("thinking", run, "--limit", 0)
    with RunFolder(run).writing():
        assert "Another forelens process" in refusal("thinking", run)
    RunFolder(run).readings.files()[0].unlink()
    assert "Repeat its `forelens run` command" in refusal("steer", run)

    (tmp_path / "open.txt").write_text("Why?\nHow?\n")
    study = {"questions": tmp_path / "open.txt", "model": instruments / "planner"}
    bare = fl.run(fl.Study(**study, lenses="logit", max_new_tokens=8), tmp_path / "bare")
    assert "no Jacobian lens" in refusal("steer", bare.path)
    assert "has an answer to grade" in refusal("thinking", bare.path)


def test_imported_traces_work_with_a_model_and_a_lens_that_are_objects(run, instruments, tmp_path):
    network = transformers.AutoModelForCausalLM.from_pretrained(instruments / "planner")
    lens = replace(fl.load_lens(instruments / "planner.safetensors"), name="mine", source=None)
    objects = {"model": network, "lenses": [lens]}
    imported = fl.run(
        fl.Study(traces=run, lenses="logit", horizons=8), tmp_path / "imported", **objects
    )
    with pytest.raises(fl.ForelensError, match="needs its lens mine again"):
        fl.steer(imported)
    assert set(fl.steer(imported, limit=1, **objects).steering["experiment"]) >= {"plant", "swap"}
    assert "accuracy" in set(fl.thinking(imported, limit=1, **objects).thinking["experiment"])


def test_thoughts_too_short_to_steer_are_counted(instruments, tmp_path):
    flags = ("--limit", 4, "--max-new-tokens", 6)
    run = fit_and_run(instruments, "planner", tmp_path / "short", *flags)
    steering = succeed(("steer",), run).scorecard.experiments["steering"]
    assert steering.effects.empty
    assert [verdict.answer for verdict in steering.verdicts] == ["too few questions"] * 3
    assert {phrase: count for phrase, count in steering.counts.items() if count} == {
        "questions in which no word was foreseen, in remove": 2,
        "thoughts too short to read, in plant": 2,
        "words with no unrelated word to compare, in swap": 2,
    }
    thinking = succeed(THINK, run).scorecard.experiments["thinking"]
    assert thinking.counts["thoughts cut off, and not graded"] == 2
