"""A command that is killed at any moment goes on to the results of an unbroken one."""

import random
import shutil
import signal
from collections import namedtuple

import pytest
import torch

from forelens import load_lens
from forelens.store.folder import RunFolder
from tests.support.faults import (
    assert_same_run,
    counting_calls,
    in_small_steps,
    planner_run,
    stopped,
    stored_rows,
    succeed,
    tiny_experiment,
    tiny_fit,
    tiny_study,
    write_corpus,
)

THINKING, READING, WRITING = "decoding/", "lenses/reading.py", "store/tables.py"
PLACES = (THINKING, READING, WRITING, "scoring/", "report/")
STEP = "decoding/engine.py:step"


Unbroken = namedtuple("Unbroken", ["path", "calls"])


@pytest.fixture(scope="module", autouse=True)
def small_steps():
    with in_small_steps():
        yield


def unbroken(arguments, out, places):
    with counting_calls(places) as calls:
        succeed(*arguments(out))
    return Unbroken(out, calls)


def moments(calls, places, count):
    """Seeded calls, an equal number in each place."""
    draw = random.Random(0)
    return [(place, draw.randint(1, calls[place])) for place in places * (count // len(places))]


@pytest.fixture(scope="module")
def study(model_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "run"
    return unbroken(lambda out: tiny_study(model_folder, out), out, (*PLACES, STEP))


def test_a_run_survives_kills_in_every_stage(model_folder, study, tmp_path):
    whole, partly_done = RunFolder(study.path), set()
    for number, (place, call) in enumerate(moments(study.calls, PLACES, 10)):
        folder = RunFolder(tmp_path / f"run-{number}")
        arguments = tiny_study(model_folder, folder.path)
        outcome = stopped(arguments, signal.SIGKILL, place, call, tmp_path / "log")
        assert outcome.status == -signal.SIGKILL, (place, call, outcome.err)
        for part in ("traces", "readings"):
            if 0 < stored_rows(getattr(folder, part)) < stored_rows(getattr(whole, part)):
                partly_done.add(part)
        kept = {file: file.stat().st_ino for each in folder.all_shards() for file in each.files()}

        succeed(*arguments)
        assert_same_run(folder.path, study.path)
        assert kept == {file: file.stat().st_ino for file in kept}
    assert partly_done == {"traces", "readings"}


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_writes_what_it_finished(model_folder, study, tmp_path, sent):
    folder = RunFolder(tmp_path / "run")
    arguments = tiny_study(model_folder, folder.path)
    never = {"forelens.store.tables.FLUSH_SECONDS": float("inf")}
    outcome = stopped(arguments, sent, STEP, study.calls[STEP] * 3 // 4, tmp_path / "log", never)
    assert outcome.status == 128 + sent
    assert outcome.err.endswith("Stopped. Run the same command again to resume.\n")
    assert "Traceback" not in outcome.err
    assert 0 < stored_rows(folder.traces) < 8

    succeed(*arguments)
    assert_same_run(folder.path, study.path)


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_unfinished_thoughts_go_on_from_where_they_were(model_folder, tmp_path, sent):
    def arguments(out):
        return tiny_study(model_folder, out, "--limit", 2, "--max-new-tokens", 120)

    whole, out = unbroken(arguments, tmp_path / "whole", [STEP]), tmp_path / "run"
    # An interrupted command saves as it ends, however long ago it last did.
    rarely = {"forelens.store.updates.SAVE_SECONDS": 1e9} if sent == signal.SIGINT else {}
    stopped(arguments(out), sent, STEP, whole.calls[STEP] - 10, tmp_path / "log", rarely)
    assert stored_rows(RunFolder(out).traces) < 2

    with counting_calls([STEP]) as calls:
        outcome = succeed(*arguments(out))
    assert calls[STEP] < 25 < whole.calls[STEP] / 3
    assert "unfinished thoughts, of" in outcome.err
    assert_same_run(out, whole.path, batched_alike=False)


def test_unfinished_thoughts_are_not_taken_up_under_other_settings(model_folder, tmp_path):
    out, hot = tmp_path / "run", tmp_path / "hot"
    arguments = tiny_study(model_folder, out, "--limit", 2)
    stopped(arguments, signal.SIGKILL, STEP, 10, tmp_path / "log")
    assert "were not taken up" in succeed(*arguments, "--temperature", 1.5).err
    succeed(*tiny_study(model_folder, hot, "--limit", 2, "--temperature", 1.5))
    assert_same_run(out, hot)


@pytest.mark.parametrize(
    ("kind", "unit"),
    [
        ("jacobian", "lenses/jacobian.py:_jacobians"),
        ("tuned", "lenses/tuned.py:_whitening"),
    ],
)
def test_a_fit_survives_kills(model_folder, tmp_path, kind, unit):
    corpus, places = write_corpus(tmp_path / "corpus.txt"), (f"lenses/{kind}.py", WRITING)

    def arguments(out):
        return tiny_fit(kind, model_folder, corpus, out, *["--tokens", 200] * (kind == "tuned"))

    whole, redone = unbroken(arguments, tmp_path / "whole.safetensors", (*places, unit)), set()
    expected = load_lens(whole.path)
    for number, (place, call) in enumerate([*moments(whole.calls, places, 2), (unit, 2)]):
        out = tmp_path / f"{number}.safetensors"
        outcome = stopped(arguments(out), signal.SIGKILL, place, call, tmp_path / "log")
        assert outcome.status == -signal.SIGKILL, (place, call, outcome.err)

        with counting_calls([unit]) as calls:
            succeed(*arguments(out))
        redone.add(calls[unit])
        found = load_lens(out)
        assert found.provenance == expected.provenance
        torch.testing.assert_close(found.matrices, expected.matrices, rtol=0, atol=0)
    assert whole.calls[unit] - 1 in redone


@pytest.fixture(scope="module")
def planner(tmp_path_factory):
    return planner_run(tmp_path_factory.mktemp("planner"))


@pytest.mark.parametrize(("command", "name"), [("steer", "steering"), ("thinking", "thinking")])
@pytest.mark.slow
def test_an_experiment_survives_kills(planner, tmp_path, command, name):
    def arguments(out):
        if not out.exists():
            shutil.copytree(planner, out)
        return tiny_experiment(command, out)

    shard = "store/tables.py:write_parquet"
    whole, partly_done = unbroken(arguments, tmp_path / "whole", [STEP]), False
    trials = stored_rows(RunFolder(whole.path).trials(name))
    for number, (place, call) in enumerate([*moments(whole.calls, [STEP], 1), (shard, 2)]):
        out = tmp_path / str(number)
        outcome = stopped(arguments(out), signal.SIGKILL, place, call, tmp_path / "log")
        assert outcome.status == -signal.SIGKILL, (place, call, outcome.err)
        partly_done |= 0 < stored_rows(RunFolder(out).trials(name)) < trials
        succeed(*arguments(out))
        assert_same_run(out, whole.path)
    assert partly_done

    RunFolder(out).trials(name).files()[0].write_bytes(b"PAR1")
    assert "is damaged" in succeed(*arguments(out)).err
    assert_same_run(out, whole.path)
