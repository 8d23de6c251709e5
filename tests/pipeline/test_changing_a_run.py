"""What may change in a run that holds results, and what a shared folder gives away."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

import forelens as fl
from forelens.pipeline import study as study_module
from tests.support.command import forelens
from tests.support.faults import succeed, tiny_fit, tiny_study, write_corpus


@pytest.fixture(scope="module")
def finished(model_folder, tmp_path_factory):
    succeed(*tiny_study(model_folder, out := tmp_path_factory.mktemp("finished") / "run"))
    return fl.Results.load(out)


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished.path, tmp_path / "run")


def stopped_while_reading():
    read = study_module.read_in_groups

    def first_group(model, lenses, traces, positions, names):
        yield from read(model, lenses, traces[:1], positions[:1], names)
        raise KeyboardInterrupt

    return mock.patch.object(study_module, "read_in_groups", first_group)


@pytest.mark.parametrize("more", ["samples", "limit", "lens"])
def test_an_unfinished_request_spoils_nothing(model_folder, finished, out, more):
    settings = {"samples": {"samples": 3}, "limit": {"limit": 12}}.get(more, {})
    lens = SimpleNamespace(name="own", layers=[1], transport=lambda states, _: states)
    request = fl.Study(**{"limit": 8} | settings), out
    with stopped_while_reading(), pytest.raises(KeyboardInterrupt):
        fl.run(*request, lenses=[lens] * (more == "lens"))
    reported = fl.rescore(out)
    assert reported.scores.equals(finished.scores)
    assert "More was asked of this run" in reported.scorecard.notes[0]

    err = succeed(*tiny_study(model_folder, out, "--samples", 1)).err
    assert "Thinking" not in err and "Reading" not in err
    assert fl.Results.load(out).scores.equals(finished.scores)

    grown = fl.run(*request, lenses=[lens] * (more == "lens"))
    assert grown.scorecard.totals.traces == {"samples": 24, "limit": 12, "lens": 8}[more]
    assert grown.manifest.unfinished is None


def test_horizons_can_change_while_nothing_has_been_read(model_folder, finished, tmp_path):
    succeed(*tiny_study(model_folder, tmp_path, "--horizons", 100_000))
    assert "Thinking" not in succeed(*tiny_study(model_folder, tmp_path)).err
    assert fl.Results.load(tmp_path).scores.equals(finished.scores)


@pytest.mark.parametrize("command", ["run", "report"])
def test_a_gold_answer_can_be_corrected(model_folder, tmp_path, command):
    def reply(text):
        return {
            "messages": [
                {"role": "user", "content": text},
                {"role": "assistant", "content": "**Lima**."},
            ]
        }

    file, traces, out = tmp_path / "q.csv", tmp_path / "t.jsonl", tmp_path / "run"
    traces.write_text("\n".join(json.dumps(reply(text)) for text in ("Peru?", "Chile?", "Why?")))
    file.write_text("question,answer\nPeru?,Quito\nChile?,Santiago\nWhy?,")
    run = (
        "run",
        file,
        "--traces",
        traces,
        "--model",
        model_folder,
        "--lens",
        "logit",
        "--out",
        out,
    )
    succeed(*run)
    assert fl.Results.load(out).traces["correct"].sum() == 0
    file.write_text(file.read_text().replace("Quito", "Lima"))
    succeed(*(run if command == "run" else ("report", out, "--answers", file)))
    graded = fl.Results.load(out).traces
    assert graded["correct"].astype(object).fillna("missing").tolist() == [True, False, "missing"]
    assert (graded["reply"][0], graded["stated_answer"][0]) == ("**Lima**.", "Lima")


def test_a_comparison_writes_only_its_own_folder(finished, out, tmp_path):
    succeed("report", out, "--horizons", 8)
    before = {file: file.stat().st_mtime_ns for file in out.rglob("*")}
    succeed("report", out, finished.path, "--margin", 0.5, "--out", tmp_path / "both")
    assert {file: file.stat().st_mtime_ns for file in out.rglob("*")} == before
    assert fl.compare([out, finished], tmp_path / "both").differences.index.tolist() == ["horizons"]


@pytest.mark.parametrize(
    "change",
    [
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 4.0,
                "original_max_position_embeddings": 256,
            }
        },
        {
            "use_sliding_window": True,
            "sliding_window": 500,
            "layer_types": ["sliding_attention"] * 4,
        },
    ],
    ids=["YaRN", "a window"],
)
def test_the_same_weights_under_another_config_are_another_model(
    model_folder, out, change, tmp_path
):
    config = shutil.copytree(model_folder, tmp_path / "other") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    lens = tmp_path / "lens.pt"
    succeed(
        *tiny_fit("jacobian", model_folder, write_corpus(tmp_path / "c.txt"), lens, "--prompts", 1)
    )
    for arguments in (
        tiny_study(config.parent, out, "--limit", 9),
        tiny_study(config.parent, tmp_path / "new", "--lens", lens),
    ):
        assert "compute something else" in forelens(*arguments).err
    succeed(*tiny_study(model_folder, tmp_path / "half", "--lens", lens, "--dtype", "bfloat16"))


def test_a_folder_holds_no_path_of_this_machine(model_folder, out, tmp_path, monkeypatch):
    for file in (each for each in out.rglob("*") if each.is_file()):
        assert str(model_folder.parent).encode() not in file.read_bytes(), file
    assert fl.Results.load(out).study.model == str(model_folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    succeed("report", out)
    assert "made elsewhere, from a local copy of tiny-qwen3" in forelens("run", "--out", out).err
    succeed(*tiny_study(model_folder, out, "--limit", 9))


@pytest.mark.skipif(sys.platform != "linux", reason="needs ulimit -v")
def test_verdicts_and_a_page_come_even_if_charts_cannot_be_drawn(out):
    (out / "report.html").unlink()
    command = ["sh", "-c", 'ulimit -v 8000000; exec "$@"', "-", sys.executable, "-m", "forelens"]
    done = subprocess.run([*command, "report", out], capture_output=True, text=True, check=True)
    assert done.stderr.count("The charts could not be drawn") == 1
    assert "Does the state hold words" in done.stdout
    assert "could not be drawn" in (out / "report.html").read_text()
