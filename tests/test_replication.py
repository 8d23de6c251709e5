"""The replication preset, with a tiny Qwen3 served as Qwen/Qwen3-8B by a stand-in for the hub."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import forelens as fl
from forelens.store.folder import RunFolder
from tests.support.command import forelens
from tests.support.hub import COMMIT, serving
from tests.support.tiny_models import family_tokenizer, tiny_network

LENS = "neuronpedia/jacobian-lens/qwen3-8b/jlens/Salesforce-wikitext/Qwen3-8B_jacobian_lens.pt"
WIKITEXT = "datasets/Salesforce/wikitext/wikitext-103-raw-v1/train-00000-of-00002.parquet"


@pytest.fixture(scope="module")
def tokenizer():
    return family_tokenizer("qwen3")


@pytest.fixture(scope="module")
def network(tokenizer):
    """Random, but for one channel that makes it open a thought after a newline."""
    network = tiny_network(tokenizer=tokenizer, vocab_size=768)
    (newline,), (opening,) = tokenizer.encode("\n"), tokenizer.encode("<think>")
    with torch.no_grad():
        network.model.embed_tokens.weight[newline, 0] = 100
        network.lm_head.weight[opening, 0] = 3
        network.lm_head.weight[len(tokenizer) :] *= 10  # Padding rows, which must never win.
    return network


@pytest.fixture(scope="module")
def maps():
    draws = torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(0))
    return {layer: (torch.eye(32) + 0.2 * draws[layer]).half() for layer in range(3)}


@pytest.fixture(scope="module")
def hub(tmp_path_factory, tokenizer, network, maps):
    with serving(tmp_path_factory.mktemp("hub")) as hub:
        network.save_pretrained(hub.path("Qwen/Qwen3-8B"))
        tokenizer.save_pretrained(hub.path("Qwen/Qwen3-8B"))
        released = {"J": maps, "n_prompts": 461, "source_layers": [0, 1, 2], "d_model": 32}
        torch.save(released, hub.path(LENS))
        yield hub


@pytest.fixture(scope="module")
def results(hub, tmp_path_factory):
    out = tmp_path_factory.mktemp("replication") / "run"
    status, _, err = forelens(
        *("run", "--preset", "replication", "--max-new-tokens", 80, "--device", "cpu", "--out", out)
    )
    assert status == 0, err
    return fl.Results.load(out)


def test_the_preset_runs_the_published_design(results):
    study, manifest = results.study, results.manifest
    assert (manifest.model.name, manifest.model.revision) == ("Qwen/Qwen3-8B", COMMIT)
    assert manifest.model.reasoning == "native"
    assert (study.temperature, study.top_p, study.top_k, study.donors) == (0.6, 0.95, 20, "any")
    assert study.horizons == (1, 2, 4, 8, 16, 24, 48)
    assert results.traces["kind"].value_counts().tolist() == [12] * 4
    assert results.readings.groupby("question_id")["position"].nunique().median() == 12
    assert {"logit", "jacobian"} <= {verdict.lens for verdict in results.verdicts}


def test_the_released_lens_is_found_and_recorded(results, hub):
    _, lens = results.manifest.lenses
    assert (lens.source, lens.verified) == (f"hf://{LENS}", "name")
    assert (lens.provenance["n_prompts"], lens.provenance["lens_revision"]) == (461, COMMIT)
    assert hub.downloads.count(LENS) == 1


def test_thoughts_follow_the_real_template_and_its_marker(results, tokenizer):
    folder = RunFolder(results.path)
    asked = {question.id: question.text for question in folder.read_questions()}
    for trace in folder.read_traces():
        turns = [{"role": "user", "content": asked[trace.question_id]}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        assert tokenizer.decode(trace.ids[: trace.thought_start]) == f"{prompt}<think>"
        assert max(trace.ids) < len(tokenizer)


@torch.no_grad()
def test_readings_equal_the_released_formula(results, network, tokenizer, maps):
    readings = results.readings[results.readings["lens"] == "jacobian"]
    traces = {trace.question_id: trace for trace in RunFolder(results.path).read_traces()}
    for row in readings.sample(10, random_state=0).itertuples():
        ids = torch.tensor([traces[row.question_id].ids[: row.position + 1]])
        state = network(ids, output_hidden_states=True).hidden_states[row.layer + 1][0, -1]
        logits = network.lm_head(network.model.norm(state @ maps[row.layer].float().T))
        assert list(row.top_ids) == logits[: len(tokenizer)].topk(10).indices.tolist()


def test_a_fit_takes_its_default_corpus_from_the_hub(hub, tmp_path):
    sentences = [question.text for question in fl.load_questions().questions[:60]]
    rows = ["", " = A heading = \n", *(f" {sentence} \n" for sentence in sentences)]
    pq.write_table(pa.table({"text": rows}), hub.path(WIKITEXT))
    out = tmp_path / "lens.safetensors"
    status, _, err = forelens(
        *("fit", "jacobian", "--model", "Qwen/Qwen3-8B", "--prompts", 1, "--out", out)
    )
    assert status == 0, err
    lens, expected = fl.load_lens(out), fl.fit_jacobian("Qwen/Qwen3-8B", [" ".join(sentences)])
    assert lens.provenance["corpus"] == f"hf://{WIKITEXT}"
    torch.testing.assert_close(lens.matrices[0], expected.matrices[0].half())
