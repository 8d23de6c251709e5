"""A model that can't be loaded gets a cause and a remedy."""

import builtins
import json
import shutil
import socket

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers

import forelens as fl
from forelens.errors import ModelError, SettingsError
from forelens.model.identity import same_weights
from forelens.model.loading import load_chat
from tests.support.command import forelens
from tests.support.hub import COMMIT, pointed_at, serving
from tests.support.tiny_models import tiny_model, tiny_network, tiny_tokenizer


@pytest.fixture
def hub(tmp_path, model_folder):
    with serving(tmp_path) as hub:
        shutil.copytree(model_folder, hub.path("lab/tiny"))
        yield hub


@pytest.fixture
def folder(tmp_path, model_folder):
    return shutil.copytree(model_folder, tmp_path / "tiny")


def amend(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_hub_model_is_recorded_with_its_commit_and_then_loads_offline(hub, monkeypatch):
    model = fl.load_model("lab/tiny")
    assert (model.name, model.revision) == ("lab/tiny", COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert fl.load_model("lab/tiny").record == model.record


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--model", "lab/gated"], "it is gated. Accept its terms on the hub"),
        (["--model", "lab/absent"], "no such repository on the hub. Check the name"),
        (["--model", "lab/tiny", "--revision", "v9"], "no such revision"),
        (["--model", "./no/such/folder"], "there is no such folder"),
    ],
)
def test_a_model_that_the_hub_withholds_gets_one_message(hub, tmp_path, flags, remedy):
    shutil.copytree(hub.path("lab/tiny"), hub.path("lab/gated"))
    hub.gated.add("lab/gated")
    status, out, err = forelens("run", *flags, "--lens", "logit", "--out", tmp_path / "run")
    assert (status, out) == (1, "")
    assert remedy in " ".join(err.split())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("offline", [False, True])
def test_an_unreachable_hub_is_named_as_the_cause(tmp_path, monkeypatch, offline):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
    with pointed_at(url, tmp_path), monkeypatch.context() as patch:
        patch.setattr("time.sleep", lambda seconds: None)  # Between the hub client's retries.
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        with pytest.raises(ModelError, match=r"lab/tiny: the hub can't be reached.*local path"):
            fl.load_model("lab/tiny")


def test_a_model_too_large_for_the_machine_is_refused_before_its_weights_are_fetched(hub):
    amend(hub.path("lab/tiny/config.json"), hidden_size=2**20, intermediate_size=2**21)
    with pytest.raises(ModelError, match=r"needs [\d,.]+ GiB .* free\. Use .*a smaller model"):
        fl.load_model("lab/tiny")
    assert "lab/tiny/model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}},
        {"model_type": "vit", "auto_map": {"AutoModelForCausalLM": "own.Model"}},
    ],
)
def test_remote_code_is_refused_without_asking(hub, monkeypatch, changes):
    hub.path("lab/tiny/own.py").write_text("")
    amend(hub.path("lab/tiny/config.json"), **changes)
    monkeypatch.setattr(builtins, "input", lambda *_: pytest.fail("it asked a question"))
    with pytest.raises(ModelError, match="If you trust that, add --trust-remote-code"):
        fl.load_model("lab/tiny")
    assert "lab/tiny/own.py" not in hub.downloads


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5", "is_encoder_decoder": True}, "not a causal language model"),
        ({"architectures": ["BertForMaskedLM"]}, "not a causal language model"),
        ({"model_type": "from_the_future"}, r"know its architecture.*upgrade transformers"),
        ({"intermediate_size": 40}, "lacks 12 of the weights that its config"),
    ],
)
def test_a_config_that_cant_be_used_is_refused(folder, changes, message):
    amend(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        fl.load_model(folder)


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        ("tokenizer*", "no tokenizer files"),
        ("*.safetensors", "model.safetensors"),
        ("config.json", "config.json"),
    ],
)
def test_an_incomplete_folder_is_refused(folder, removed, message):
    for file in folder.glob(removed):
        file.unlink()
    with pytest.raises(ModelError, match=message):
        fl.load_model(folder)


def test_missing_weights_are_not_made_up(folder):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    del weights["model.layers.2.mlp.up_proj.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"lacks 1 of the weights.*, such as model\.layers\.2"):
        fl.load_model(folder)


def test_wrong_arguments_are_named(model_folder):
    with pytest.raises(SettingsError, match="'abacus' is not available"):
        fl.load_model(model_folder, device="abacus")
    with pytest.raises(ModelError, match="not a Linear"):
        fl.load_model(torch.nn.Linear(2, 2))
    with pytest.raises(ModelError, match="Pass tokenizer="):
        fl.load_model(tiny_network())
    with pytest.raises(ModelError, match="no linear head"):
        fl.load_model(tiny_network().model, tiny_tokenizer())


def test_a_tokenizer_with_more_tokens_than_the_model_is_refused():
    with pytest.raises(ModelError, match=r"tokenizer has 700 tokens.* 300"):
        fl.load_model(tiny_network(vocab_size=300), tiny_tokenizer())


@pytest.mark.parametrize("source", ["generation_config.json", "config.json"])
def test_every_end_of_text_token_stops_a_thought(folder, source):
    if source == "config.json":
        (folder / "generation_config.json").unlink()
    amend(folder / source, eos_token_id=[5, 6])
    assert load_chat(folder).stop_ids == {5, 6, tiny_tokenizer().eos_token_id}


def test_sampling_is_not_inherited_from_the_generation_config(folder):
    amend(folder / "generation_config.json", do_sample=True, top_k=1, repetition_penalty=9.0)
    plain = {"temperature": 50.0, "top_k": 0, "top_p": 1.0}
    traces = fl.generate(folder, ["Why?"], samples=100, max_new_tokens=1, **plain)
    assert len({trace.output_ids for trace in traces}) > 50


def test_a_tokenizer_class_that_loses_spaces_gives_way_to_the_file(folder, monkeypatch):
    """Some versions of transformers choose this class for R1-Distill-Llama's byte-level file."""
    rebuilt, text = transformers.LlamaTokenizer.from_pretrained(folder), "a b\n ℕ"
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: rebuilt)
    assert rebuilt.decode(rebuilt.encode(text, add_special_tokens=False)) != text
    chat = load_chat(folder)
    assert chat.encode(text) == tiny_tokenizer().encode(text)


def test_the_fingerprint_tells_weights_apart_but_not_dtypes(model_folder):
    prints = [fl.load_model(model_folder, dtype=d).fingerprint for d in ("float32", "bfloat16")]
    assert prints[0] == prints[1]
    assert same_weights(fl.load_model(model_folder, dtype="float16").fingerprint, prints[0])
    tuned = tiny_network()
    tuned.model.layers[1].mlp.up_proj.weight.data[3, 4] *= 1.05
    assert not same_weights(fl.load_model(tuned, tiny_tokenizer()).fingerprint, prints[0])
    assert not same_weights(tiny_model(seed=1).fingerprint, prints[0])
