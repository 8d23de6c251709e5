"""Where each released lens is, and the one published readout of the real Qwen3-8B's."""

import pytest

import forelens as fl
from forelens.errors import LensError
from forelens.lenses.catalog import (
    RELEASED,
    REPOSITORY,
    model_of_file,
    ready_source,
    resolve_lenses,
)
from forelens.lenses.reading import all_states


@pytest.mark.parametrize(
    ("model", "path"),
    [
        ("Qwen/Qwen3-8B", "qwen3-8b/jlens/Salesforce-wikitext/Qwen3-8B_jacobian_lens.pt"),
        (
            "google/gemma-3-1b-pt",
            "gemma-3-1b/jlens/Salesforce-wikitext/gemma-3-1b-pt_jacobian_lens.pt",
        ),
    ],
)
def test_a_released_lens_is_found_by_its_models_name(model, path):
    assert ready_source(model) == f"{REPOSITORY}/{path}"


def test_every_released_file_names_its_own_model():
    assert {model_of_file(path): path for path in RELEASED.values()} == RELEASED


@pytest.mark.parametrize(
    "model", ["Qwen/Qwen3.5-9B", "Qwen/Qwen3-8B-Base", "google/gemma-4-E2B-it", "lab/Qwen3-8B"]
)
def test_a_sibling_does_not_get_a_released_lens(model):
    assert ready_source(model) is None


def test_the_released_lens_of_several_streams_is_refused_before_it_is_fetched():
    with pytest.raises(LensError, match=r"DeepSeek-V4-Flash correctly: .*four residual streams"):
        resolve_lenses(["jacobian"], "deepseek-ai/DeepSeek-V4-Flash")


@pytest.mark.large_model
def test_the_published_readout_of_the_real_lens():
    """From the Jacobian lens example in nnsight's documentation."""
    (lens,) = resolve_lenses(["jacobian"], "Qwen/Qwen3-8B")
    model = fl.load_model("Qwen/Qwen3-8B", dtype="bfloat16")
    published = {20: ("____", 0.415), 26: ("____", 0.726), 32: (" Paris", 0.979)}
    ids = model.chat.encode_document("The Eiffel Tower is located in the city of")
    states = all_states(model, [ids], [[len(ids) - 1]], list(published))
    assert lens.layers == list(range(35))
    for layer, (token, probability) in published.items():
        best = model.head.logits(lens.transport(states[layer], layer))[0].softmax(-1).max(-1)
        assert model.chat.vocabulary.label(best.indices.item()) == token
        # In bfloat16, each device and kernel rounds in its own way.
        assert best.values.item() == pytest.approx(probability, abs=0.06)
