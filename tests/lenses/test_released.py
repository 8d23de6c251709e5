"""Where each released lens is, and the one published readout of the real Qwen3-8B's."""

import pytest

import forelens as fl
from forelens.errors import LensError
from forelens.lenses.catalog import RELEASED, model_of_file, ready_source, resolve_lenses
from forelens.lenses.reading import all_states

REPOSITORY = "hf://neuronpedia/jacobian-lens"
FOLDERS = {
    "Qwen/Qwen3-1.7B": "qwen3-1.7b",
    "Qwen/Qwen3-4B": "qwen3-4b",
    "Qwen/Qwen3-8B": "qwen3-8b",
    "Qwen/Qwen3-14B": "qwen3-14b",
    "Qwen/Qwen3-32B": "qwen3-32b",
    "Qwen/Qwen3.5-0.8B": "qwen3.5-0.8b",
    "Qwen/Qwen3.5-2B": "qwen3.5-2b",
    "Qwen/Qwen3.5-2B-Base": "qwen3.5-2b-pt",
    "Qwen/Qwen3.5-4B": "qwen3.5-4b",
    "Qwen/Qwen3.5-9B-Base": "qwen3.5-9b-pt",
    "Qwen/Qwen3.5-27B": "qwen3.5-27b",
    "Qwen/Qwen2.5-1.5B-Instruct": "qwen2.5-1.5b-it",
    "Qwen/Qwen2.5-7B-Instruct": "qwen2.5-7b-it",
    "google/gemma-2-2b": "gemma-2-2b",
    "google/gemma-2-2b-it": "gemma-2-2b-it",
    "google/gemma-2-9b": "gemma-2-9b",
    "google/gemma-2-9b-it": "gemma-2-9b-it",
    "google/gemma-2-27b": "gemma-2-27b",
    "google/gemma-3-270m": "gemma-3-270m",
    "google/gemma-3-270m-it": "gemma-3-270m-it",
    "google/gemma-3-1b-it": "gemma-3-1b-it",
    "google/gemma-3-4b-it": "gemma-3-4b-it",
    "google/gemma-3-12b-it": "gemma-3-12b-it",
    "google/gemma-3-27b-it": "gemma-3-27b-it",
    "google/gemma-3-1b-pt": "gemma-3-1b",
    "google/gemma-3-4b-pt": "gemma-3-4b",
    "google/gemma-3-12b-pt": "gemma-3-12b",
    "google/gemma-3-27b-pt": "gemma-3-27b",
    "google/gemma-4-E2B": "gemma-4-e2b",
    "google/gemma-4-E4B": "gemma-4-e4b",
    "google/gemma-4-31B": "gemma-4-31b",
    "meta-llama/Llama-3.1-8B": "llama3.1-8b",
    "meta-llama/Llama-3.1-8B-Instruct": "llama3.1-8b-it",
    "meta-llama/Llama-3.3-70B-Instruct": "llama3.3-70b-it",
    "allenai/Olmo-3-1025-7B": "olmo-3-1025-7b",
    "allenai/Olmo-3-1125-32B": "olmo-3-1125-32b",
    "openai/gpt-oss-20b": "gpt-oss-20b",
    "openai-community/gpt2": "gpt2-small",
    "EleutherAI/pythia-70m-deduped": "pythia-70m-deduped",
    "Poseidon-Research/Dolos-1.5B": "dolos-1.5b",
}
PATHS = {
    model: f"{folder}/jlens/Salesforce-wikitext/{model.split('/')[1]}_jacobian_lens.pt"
    for model, folder in FOLDERS.items()
} | {
    "Qwen/Qwen3.6-27B": "qwen3.6-27b/jlens/Salesforce-wikitext/Qwen3.6-27B_jacobian_lens_n1000.pt",
    "Qwen/Qwen3.8-27B": "qwen3.8-27b/jlens/bilingual-wikitext-zhwiki/Qwen3.8-27B_jacobian_lens.pt",
}


def test_every_readable_model_has_its_own_file_which_names_it():
    assert RELEASED.keys() == PATHS.keys()
    for model, path in PATHS.items():
        assert ready_source(model) == f"{REPOSITORY}/{path}"
        assert model_of_file(path) == model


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
