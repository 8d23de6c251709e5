"""A lens of another model is refused wherever that can be told."""

import pytest
import torch

import forelens as fl
from forelens.errors import LensError
from forelens.lenses.catalog import check_name, describe_lens, resolve_lenses
from forelens.lenses.jacobian import JacobianLens
from tests.support.tiny_models import tiny_model

PROMPTS = ["What is the capital of the country where the Eiffel Tower stands, and why is it so?"]


@pytest.fixture(scope="module")
def model(model_folder):
    return fl.load_model(model_folder)


def identity(width=32, layers=range(3), source=None, **provenance):
    return JacobianLens({layer: torch.eye(width) for layer in layers}, provenance, source=source)


@pytest.mark.parametrize("file", ["lens.safetensors", "lens.pt"])
def test_our_lens_knows_its_weights_in_any_dtype_and_no_others(model, model_folder, tmp_path, file):
    fl.fit_jacobian(model, PROMPTS, out=tmp_path / file)
    lens = fl.load_lens(tmp_path / file)
    assert {"target_layer", "transformers", "model_id"} <= lens.provenance.keys()
    for dtype in ("float32", "bfloat16", "float16"):
        assert describe_lens(lens, fl.load_model(model_folder, dtype=dtype)).verified == "weights"
    with pytest.raises(LensError, match="fitted on other weights, those of tiny-qwen3"):
        describe_lens(lens, tiny_model(seed=1))


@pytest.mark.parametrize(
    ("lens", "reason"),
    [
        (identity(width=16), "it has width 16, not 32"),
        (identity(layers=range(5)), "not for a model of 4 blocks"),
        (identity(blocks=3), "not for a model of 4 blocks"),
        (identity(target_layer=11), "not for a model of 4 blocks"),
    ],
)
def test_another_shape_is_refused(model, lens, reason):
    with pytest.raises(LensError, match=reason):
        describe_lens(lens, model)


@pytest.mark.parametrize(
    ("lens", "model", "named"),
    [
        (identity(source="x/Qwen3-8B_jacobian_lens.pt"), "Qwen/Qwen3-8B", True),
        (identity(source="x/Qwen3-4B_jpp_lens.pt"), "/models/Qwen3-4B", True),
        (identity(model_id="gpt2"), "openai-community/gpt2", True),
        (identity(model_id="lab/own"), "Lab/Own", True),
        (identity(model_id="Qwen/Qwen3-8B"), "/hub/models--Qwen--Qwen3-8B/snapshots/b968", True),
        (identity(model_id="Qwen/Qwen3-8B"), "mirror/Qwen3-8B", False),
        (identity(model_id="Qwen/Qwen3-8B"), "/models/checkpoint-500", False),
        (identity(source="x/lens.pt"), "Qwen/Qwen3-8B", False),
    ],
)
def test_a_name_is_confirmed_or_left_open(lens, model, named):
    assert check_name(lens, model) == named


@pytest.mark.parametrize(
    ("file", "provenance", "model"),
    [
        ("Qwen3-8B_jacobian_lens.pt", {}, "Qwen/Qwen3-8B-Base"),
        ("Qwen3-8B_jacobian_lens.pt", {}, "deepseek-ai/DeepSeek-R1-0528-Qwen3-8B"),
        ("Qwen3.5-2B-Base_jacobian_lens.pt", {}, "/models/Qwen3.5-2B"),
        ("gemma-2-2b_rlens.pt", {}, "google/gemma-2-2b-it"),
        ("lens.pt", {"model_id": "lab/base"}, "lab/chat"),
    ],
)
def test_a_siblings_lens_is_refused_before_any_model_is_loaded(tmp_path, file, provenance, model):
    fl.save_lens(identity(**provenance), tmp_path / file)
    with pytest.raises(LensError, match=f"does not belong to {model}: it was fitted for"):
        resolve_lenses([str(tmp_path / file)], model)


def test_a_lens_with_no_provenance_is_reported_as_unverified(model, tmp_path):
    torch.save({"J": identity().matrices}, tmp_path / "bare.pt")
    study = fl.Study(lenses=[f"bare={tmp_path / 'bare.pt'}"], limit=8, max_new_tokens=60)
    results = fl.run(study, tmp_path / "run", model=model)
    verified = {lens.name: lens.verified for lens in results.manifest.lenses}
    assert verified == {"logit": "weights", "bare": "unverified"}
    assert "unverified" in results.report_path.read_text(encoding="utf-8").lower()


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        (["jacobian"], "forelens fit jacobian --model lab/own --out own-jacobian.safetensors"),
        (["tuned"], "forelens fit tuned --model lab/own"),
        ([identity(), identity()], "'jacobian' is taken"),
        (["mine=logit"], "always read"),
        (["no/such.pt"], "There is no lens file"),
    ],
)
def test_a_request_that_cant_be_met_says_what_to_do(requests, message):
    with pytest.raises(LensError, match=message):
        resolve_lenses(requests, "lab/own")
