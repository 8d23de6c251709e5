"""What any release wrote opens whole in this one. The samples are never written again."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import forelens as fl
from forelens.lenses import files as files_module
from forelens.store import manifest

SAMPLES = Path(__file__).parent
FIRST, SECOND = SAMPLES / "version-1", SAMPLES / "version-2"


def test_every_version_has_a_sample():
    for version in range(1, max(manifest.FORMAT_VERSION, files_module.FORMAT_VERSION) + 1):
        assert (SAMPLES / f"version-{version}").is_dir()


def test_a_run_opens_whole():
    results = fl.Results.load(FIRST / "run")
    parts = ("traces", "readings", "scores", "verdicts", "steering", "thinking")
    assert [len(getattr(results, part)) for part in parts] == [8, 120, 1610, 21, 76, 24]
    assert (results.study.positions, results.study.temperature) == (3, 0.6)
    prompts = map(results.vocabulary.text, results.traces["prompt_ids"])
    assert any("What is the capital of France?" in prompt for prompt in prompts)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("run", {"traces": 8, "readings": 168, "scores": 320, "steering": 80, "resampling": 6}),
        ("answers-run", {"traces": 8, "answers": 36}),
    ],
)
def test_a_run_of_version_2_opens_whole_and_is_scored_again_alike(name, sizes, tmp_path):
    stored = fl.Results.load(SECOND / name)
    assert {part: len(getattr(stored, part)) for part in sizes} == sizes
    again = fl.rescore(shutil.copytree(SECOND / name, tmp_path / name))
    for part in sizes:
        pd.testing.assert_frame_equal(getattr(again, part), getattr(stored, part))
    if name == "run":
        assert sorted(stored.traces["level"]) == list(range(8))
        assert set(stored.readings["lens"]) == {"logit", "jacobian", "future", "text", "output"}


def published(results):
    return results.scores.query("metric not in ('foresight', 'timing')")


def unread(effects):
    """Without those that a better measure or grader changes."""
    return effects.query("experiment not in ('readability', 'accuracy')").reset_index(drop=True)


def test_a_run_is_scored_again_to_its_published_figures(tmp_path):
    stored = fl.Results.load(FIRST / "run")
    again = fl.rescore(shutil.copytree(FIRST / "run", tmp_path / "run"))
    pd.testing.assert_frame_equal(published(again), published(stored))
    pd.testing.assert_frame_equal(again.steering, stored.steering)
    pd.testing.assert_frame_equal(*(unread(each.thinking) for each in (again, stored)))
    assert "content words among the top 10 tokens" in again.report_path.read_text()


@pytest.mark.parametrize(
    ("name", "sums"),
    [
        ("version-1/jacobian.safetensors", [257.1425, 147.4744]),
        ("version-1/jacobian.pt", [257.1425, 147.4744]),
        ("version-1/jacobian.safetensors.checkpoint.pt", [257.1417, 147.4806]),
        ("version-1/tuned.safetensors", [100.2737, 127.2073]),
        ("version-1/tuned", [100.2737, 127.2073]),
        ("version-2/jacobian.safetensors", [167.3061, 136.28]),
        ("version-2/jacobian.safetensors.checkpoint.pt", [167.3069, 136.2824]),
        ("version-2/tuned.safetensors", [130.08, 105.2706]),
        ("version-2/future.safetensors", [6.8317, 3.876]),
    ],
)
def test_a_lens_opens_with_its_maps_and_provenance(name, sums):
    lens = fl.load_lens(SAMPLES / name)
    found = [lens.transport(torch.arange(16.0)[None], layer).sum().item() for layer in lens.layers]
    assert found == pytest.approx(sums, abs=2e-4)
    assert {"model_fingerprint", "n_prompts", "transformers"} <= lens.provenance.keys()
