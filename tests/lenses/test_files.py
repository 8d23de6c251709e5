"""Lens files of every format, written here as their authors write them."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import forelens as fl
from forelens.errors import LensError
from forelens.lenses import files as files_module
from forelens.lenses.jacobian import JacobianLens
from forelens.lenses.tuned import TunedLens
from tests.support.hub import COMMIT, serving
from tests.support.tiny_models import tiny_model

SHIFT = torch.tensor([[0.0, 1.0], [0.0, 0.0]])
STATE = torch.tensor([[1.0, 2.0]])
MAPS = {0: torch.eye(2), 3: SHIFT}
RELEASED = {
    "J": {layer: matrix.half() for layer, matrix in MAPS.items()},
    "n_prompts": 7,
    "source_layers": [0, 3],
    "d_model": 2,
}
SUMS = {layer: 7 * matrix for layer, matrix in MAPS.items()}
# File name: contents, the lens's name and the model that it claims.
JACOBIANS = {
    "x_jacobian_lens.pt": (RELEASED, "jacobian", None),
    "x_jpp_lens.pt": (RELEASED | {"provenance": {"model_id": "a/b"}}, "jpp", "a/b"),
    "x_rlens.pt": (RELEASED | {"provenance": {"target_layer": 4}}, "rlens", None),
    "transformer_lens.pt": (RELEASED | {"metadata": {"model_name": "a/b"}}, "jacobian", "a/b"),
    "checkpoint.pt": ({"jacobian_sum": SUMS, "n_done": 7, "next_idx": 9}, "jacobian", None),
    "jpp_original.pt": (
        {"parameters": {"jacobians": MAPS}, "config": {"hf_model_name": "a/b"}},
        "jpp",
        "a/b",
    ),
}


def saved(contents, path):
    torch.save(contents, path)
    return path


def tuned_folder(folder, translators):
    folder.mkdir()
    parameters = {}
    for index, (weight, bias) in enumerate(translators):
        parameters |= {f"{index}.weight": weight, f"{index}.bias": bias}
    torch.save(parameters, folder / "params.pt")
    config = {"base_model_name_or_path": "a/b", "d_model": len(bias), "unknown": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("file", JACOBIANS)
def test_a_jacobian_is_applied_transposed_under_its_own_layer(file, tmp_path):
    contents, name, model = JACOBIANS[file]
    lens = fl.load_lens(saved(contents, tmp_path / file))
    assert (lens.name, lens.layers, lens.provenance.get("model_id")) == (name, [0, 3], model)
    assert lens.transport(STATE, 3).tolist() == [[2, 0]]
    assert lens.transport(STATE, 0).tolist() == [[1, 2]]


def test_a_tuned_translator_reads_the_layer_before_its_block(tmp_path):
    translators = [(index * SHIFT, torch.tensor([0.0, index])) for index in range(5)]
    lens = fl.load_lens(tuned_folder(tmp_path / "lens", translators))
    assert (lens.name, lens.layers, lens.provenance["model_id"]) == ("tuned", [0, 1, 2, 3], "a/b")
    assert lens.transport(STATE, 3).tolist() == [[1 + 4 * 2, 2 + 4]]


def test_an_all_zero_tuned_lens_reads_as_the_logit_lens_reads_hidden_states(tmp_path):
    model = tiny_model()
    folder = tuned_folder(tmp_path / "lens", [(torch.zeros(32, 32), torch.zeros(32))] * 4)
    trace = fl.Trace("q", 0, "k", (), tuple(range(65)), 0, 65, None, "length")
    read = fl.read(model, [trace], [folder]).set_index(["lens", "layer"])
    hidden = model.network(torch.arange(17)[None], output_hidden_states=True).hidden_states
    for layer in range(3):
        logits = model.network.lm_head(model.network.model.norm(hidden[layer + 1]))[0, 16]
        for lens in ("logit", "tuned"):
            assert list(read["top_ids"][lens, layer]) == logits.topk(10).indices.tolist()


def test_a_tuned_lens_comes_from_a_space_on_the_hub(tmp_path):
    with serving(tmp_path) as hub:
        tuned_folder(hub.path("spaces/lab/tuned-lens/lens/a/b"), [(SHIFT, torch.ones(2))] * 2)
        lens = fl.load_lens("hf://spaces/lab/tuned-lens/lens/a/b")
        with pytest.raises(LensError, match="the repository has no such file"):
            fl.load_lens("hf://spaces/lab/tuned-lens/lens/a/c")
    assert lens.provenance["model_id"] == "a/b"
    assert lens.provenance["lens_revision"] == COMMIT


@pytest.mark.parametrize("file", ["lens.safetensors", "lens.pt", "folder/params.pt"])
@pytest.mark.parametrize("kind", ["jacobian", "tuned"])
def test_a_saved_lens_comes_back_and_a_newer_one_is_refused(kind, file, tmp_path, monkeypatch):
    provenance, matrices = {"model_id": "a/b", "model_fingerprint": "f"}, {0: -SHIFT, 1: SHIFT}
    lens = JacobianLens(matrices, provenance)
    if kind == "tuned":
        lens = TunedLens(matrices, provenance, biases={0: torch.ones(2), 1: torch.zeros(2)})
    fl.save_lens(lens, tmp_path / file)
    loaded = fl.load_lens(tmp_path / file)
    assert (type(loaded), loaded.layers) == (type(lens), [0, 1])
    assert provenance.items() <= loaded.provenance.items()
    for layer in lens.layers:
        assert_close(loaded.transport(STATE, layer), lens.transport(STATE, layer))
    monkeypatch.setattr(files_module, "FORMAT_VERSION", 0)
    with pytest.raises(LensError, match=r"format version 2.*Upgrade forelens"):
        fl.load_lens(tmp_path / file)


def test_a_pt_file_has_the_released_keys_and_precision(tmp_path):
    fl.save_lens(JacobianLens(MAPS, {"n_prompts": 7}), tmp_path / "lens.pt")
    stored = torch.load(tmp_path / "lens.pt", weights_only=True)
    assert_close({key: stored[key] for key in RELEASED}, RELEASED)


def test_a_lens_that_overflows_half_precision_is_not_saved(tmp_path):
    with pytest.raises(LensError, match=r"matrix\.0 is not finite"):
        fl.save_lens(JacobianLens({0: 70_000 * SHIFT}), tmp_path / "lens.safetensors")
    assert not list(tmp_path.iterdir())


def test_a_tuned_lens_does_not_overwrite_a_models_config(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3"}')
    with pytest.raises(LensError, match="left alone"):
        fl.save_lens(TunedLens({0: SHIFT}, biases={0: torch.zeros(2)}), tmp_path / "params.pt")
    assert "qwen3" in (tmp_path / "config.json").read_text()


def test_provenance_can_always_be_written_as_json(tmp_path):
    provenance = {"convergence": float("nan"), "mean": SHIFT, "corpus": "c"}
    lens = fl.load_lens(saved(RELEASED | {"provenance": provenance}, tmp_path / "lens.pt"))
    assert json.loads(json.dumps(lens.provenance, allow_nan=False))["corpus"] == "c"


class LeavesAMark:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return Path.touch, (self.mark,)


def test_a_file_that_would_run_code_is_refused(tmp_path):
    file = saved(RELEASED | {"metadata": LeavesAMark(tmp_path / "mark")}, tmp_path / "lens.pt")
    with pytest.raises(LensError, match="could run code"):
        fl.load_lens(file)
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (SHIFT, "not a lens"),
        ({"model.norm.weight": torch.ones(2)}, "not a lens"),
        ({"J": {}}, "not a lens"),
        ({"J": {0: torch.ones(2, 3)}}, "not a lens"),
        ({"J": {0: SHIFT, 1: torch.eye(3)}}, "not a lens"),
        ({"J": {-1: SHIFT}}, "not a lens"),
        ({"J": {0: SHIFT.to(torch.complex64)}}, "not a lens"),
        ({"J": {0: SHIFT.to("meta")}}, "not a lens"),
        ({"J": {0: torch.ones(1).expand(10**6, 10**6)}}, "not a lens"),
        ({"J": {2: SHIFT / 0}}, "not finite at layer 2"),
        ({"jacobian_sum": SUMS, "n_done": 0}, "not finite"),
    ],
)
def test_what_is_not_a_lens_is_refused(contents, message, tmp_path):
    with pytest.raises(LensError, match=message):
        fl.load_lens(saved(contents, tmp_path / "lens.pt"))


def test_absent_foreign_and_oversized_files_are_refused(tmp_path, monkeypatch):
    with pytest.raises(LensError, match="There is no lens file"):
        fl.load_lens(tmp_path)
    safetensors.torch.save_file({"weight": SHIFT}, tmp_path / "model.safetensors")
    with pytest.raises(LensError, match="not a lens"):
        fl.load_lens(tmp_path / "model.safetensors")
    monkeypatch.setattr(files_module, "LENS_FILE_BYTES", 100)
    with pytest.raises(LensError, match="a lens file may hold"):
        fl.load_lens(saved(RELEASED, tmp_path / "lens.pt"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["lens.safetensors", "lens.pt"])
@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(place=st.integers(0, 2000), patch=st.binary(max_size=3), cut=st.booleans())
def test_any_damage_gives_a_finite_lens_or_our_own_error(name, tmp_path, place, patch, cut):
    file = tmp_path / name
    fl.save_lens(JacobianLens(MAPS), file)
    whole = file.read_bytes()
    place %= len(whole)
    file.write_bytes(whole[:place] + patch + (b"" if cut else whole[place + len(patch) :]))
    try:
        lens = fl.load_lens(file)
    except LensError as error:
        assert name in str(error)
    else:
        assert all(lens.matrices[layer].isfinite().all() for layer in lens.layers)
