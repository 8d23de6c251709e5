"""Each architecture thinks, is read, is fitted and is edited as plain transformers would do it."""

import copy
from contextlib import ExitStack, contextmanager
from functools import cache

import pytest
import torch
from accelerate import dispatch_model
from torch.testing import assert_close

import forelens as fl
from forelens.decoding.cache_plan import plan_cache
from forelens.decoding.engine import decode_all
from forelens.decoding.jobs import Job
from forelens.errors import ModelError
from forelens.lenses.jacobian import JacobianEstimator, JacobianLens, autograd_route
from forelens.lenses.jacobian_fast import fast_route
from forelens.lenses.reading import output_baseline, read_traces
from forelens.model.anatomy import ROUTES, Anatomy
from forelens.model.edits import Edit
from forelens.model.head import Head
from forelens.records import Trace
from forelens.settings import Sampling
from tests.support.tiny_models import (
    ARCHITECTURES,
    MULTIMODAL,
    PER_LAYER_INPUTS,
    WINDOWED,
    save_tiny_model,
    sentencepiece_tokenizer,
    tiny_model,
    tiny_network,
    tiny_tokenizer,
)

GREEDY = Sampling(0.0)
IDS = torch.randint(600, (21,), generator=torch.Generator().manual_seed(0)).tolist()
DISPATCHED = {"model.embed_tokens": 0, "model.rotary_emb": 0, "lm_head": 0, "model.norm": 1} | {
    f"model.layers.{layer}": layer // 2 for layer in range(4)
}


def dispatched(devices):
    """As `device_map="auto"` lays out a model whose head is tied to its embeddings."""
    places = {module: devices[index] for module, index in DISPATCHED.items()}
    network = dispatch_model(tiny_network("llama"), places, force_hooks=True)
    return fl.load_model(network, tiny_tokenizer())


def with_sentencepiece():
    tokenizer = sentencepiece_tokenizer()
    return fl.load_model(tiny_network("llama", tokenizer), tokenizer)


SPECIAL = {
    "sentencepiece": with_sentencepiece,
    "dispatched": lambda: dispatched(["cpu", "cpu"]),
    "two GPUs": lambda: dispatched([0, 1]),
}
built = cache(lambda name: SPECIAL[name]() if name in SPECIAL else tiny_model(name))


@pytest.fixture(
    params=[
        *dict.fromkeys([*ROUTES, *ARCHITECTURES, *MULTIMODAL]),
        "sentencepiece",
        "dispatched",
        pytest.param("two GPUs", marks=pytest.mark.gpu),
    ]
)
def model(request):
    if request.param == "two GPUs" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    return built(request.param)


@contextmanager
def plain_hooks(model, change):
    """Pass each block's output in the user's own network through `change(layer, states)`."""

    def hook(layer, output):
        if isinstance(output, tuple):
            return change(layer, output[0]), *output[1:]
        return change(layer, output)

    decoder = model.network.get_decoder()
    with ExitStack() as hooks:
        for layer, block in enumerate(getattr(decoder, "layers", None) or decoder.h):
            hooks.enter_context(block.register_forward_hook(lambda _, __, y, n=layer: hook(n, y)))
        yield


def plain_logits(model, ids, change=lambda layer, states: states):
    with torch.no_grad(), plain_hooks(model, change):
        return model.network(model.padded([ids]), use_cache=False).logits[0].cpu()


def test_the_listed_fast_routes_are_taken(model):
    routes = model.anatomy.routes
    assert (plan_cache(model).layout is not None) == routes.paged_cache
    expected = fast_route if routes.gated_pre_norm else autograd_route
    assert JacobianEstimator(model).route is expected


def test_greedy_thoughts_equal_those_of_generate(model):
    prompts = [IDS[:13], IDS[2:5], IDS[:1]]
    found = decode_all(model, [Job(ids, 9) for ids in prompts], GREEDY, stop_ids=set())
    for ids, (branch,) in zip(prompts, found, strict=True):
        own = model.network.generate(
            model.padded([ids]), max_new_tokens=9, do_sample=False, eos_token_id=[], pad_token_id=0
        )
        assert branch.output_ids == own[0, len(ids) :].tolist()


def test_readouts_equal_the_models_own_logits_for_the_transported_state(model):
    matrix = torch.randn(model.width, model.width, generator=torch.Generator().manual_seed(0))
    lenses = [JacobianLens({1: matrix}), output_baseline(model)]
    traces = [Trace(str(n), 0, "k", (), tuple(IDS[:n]), 0, n, None, "length") for n in (21, 12)]
    table = read_traces(model, lenses, traces, [[2, 19], [10]]).to_pylist()
    seen = {}

    def transported_to_the_end(layer, states):
        seen[layer] = states
        return seen[1] @ matrix.T.to(seen[1]) if layer == model.blocks - 1 else states

    logits = {
        "jacobian": plain_logits(model, IDS, transported_to_the_end),
        "output": plain_logits(model, IDS),
    }
    assert len(table) == 6
    for row in table:
        best = logits[row["lens"]][row["position"]].topk(10)
        assert row["top_ids"] == best.indices.tolist()
        assert_close(torch.tensor(row["top_logits"]), best.values, atol=1e-4, rtol=1e-4)


def test_the_fit_equals_brute_force_autograd(model):
    outputs, valid = [], slice(16, len(IDS) - 1)

    def keep(layer, states):
        outputs.append(states)
        return states

    with plain_hooks(model, keep):
        model.network(model.padded([IDS]), use_cache=False)
    rows = [
        [g[0, valid].mean(0).cpu() for g in torch.autograd.grad(y, outputs[:-1], retain_graph=True)]
        for y in outputs[-1][0, valid].sum(0)
    ]
    expected = torch.stack([torch.stack(row) for row in rows], 1)
    assert (JacobianEstimator(model)(IDS) - expected).norm() < 1e-4 * expected.norm()


def test_an_edit_equals_plain_hooks(model):
    vector, edited = torch.linspace(-2, 2, model.width), range(4, 15)

    def add(layer, states):
        at = torch.tensor([n in edited and layer in (0, 2) for n in range(states.shape[1])])
        return states + (at[:, None] * vector).to(states)

    job = Job(IDS[:12], 5, edits=(None, Edit.add({0: vector, 2: vector}, edited)), score_from=3)
    ((clean, changed),) = decode_all(model, [job], GREEDY, stop_ids=set())
    assert clean.log_probs != changed.log_probs
    for branch, change in ((clean, lambda layer, states: states), (changed, add)):
        log_probs = plain_logits(model, IDS[:12] + branch.output_ids, change).log_softmax(-1)
        assert branch.output_ids == log_probs[11:-1].argmax(-1).tolist()
        given = log_probs[range(2, 11), IDS[3:12]]
        assert_close(torch.tensor(branch.log_probs), given, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", [*MULTIMODAL, "gemma2", "gpt_oss", "qwen3_moe"])
def test_a_checkpoint_gives_the_model_that_was_saved(architecture, tmp_path):
    """Loading picks other classes and kernels: no vision tower, and attention with no soft cap."""
    saved = built(architecture)
    loaded = fl.load_model(save_tiny_model(tmp_path, architecture), device="cpu")
    assert loaded.fingerprint == saved.fingerprint
    (branch,), *_ = decode_all(loaded, [Job(IDS, score_from=1)], GREEDY)
    expected = plain_logits(saved, IDS).log_softmax(-1)[range(20), IDS[1:]]
    assert_close(torch.tensor(branch.log_probs), expected, atol=1e-4, rtol=1e-4)


def test_the_head_does_not_send_states_to_the_device_of_the_models_own_norm():
    model = built("dispatched")
    anatomy, states = Anatomy(model.network), torch.randn(2, model.width)
    anatomy.norm._hf_hook.execution_device = "meta"
    assert_close(Head(anatomy, model.head.tokens).logits(states), model.head.logits(states))


def test_offloaded_weights_are_refused(tmp_path):
    places = dict.fromkeys(DISPATCHED, "cpu") | {"model.layers.3": "disk"}
    network = dispatch_model(tiny_network(), places, offload_dir=tmp_path)
    with pytest.raises(ModelError, match=r"layers\.3.* is offloaded\. Use more GPUs"):
        fl.load_model(network, tiny_tokenizer())


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gemma3n_text", WINDOWED | PER_LAYER_INPUTS | {"num_kv_shared_layers": 0}),
        (
            "deepseek_v4",
            {"num_key_value_heads": 1, "head_dim": 32, "q_lora_rank": 8, "o_lora_rank": 8}
            | {"o_groups": 2, "index_n_heads": 2, "index_head_dim": 8, "intermediate_size": None}
            | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
        ),
    ],
)
def test_several_residual_streams_are_refused_by_name(architecture, settings):
    with pytest.raises(ModelError, match=rf"\({architecture}\).*single residual stream"):
        tiny_model(architecture, **settings)


def test_a_model_that_decodes_wrongly_from_its_cache_is_refused():
    network = tiny_network("granite")
    network.model.register_forward_pre_hook(
        lambda _, args, named: (args, named | {"attention_mask": None}), with_kwargs=True
    )
    with pytest.raises(ModelError, match=r"GraniteForCausalLM.*cached, padded steps"):
        fl.generate(network, ["Why?"], tokenizer=tiny_tokenizer(), max_new_tokens=1)


def test_a_model_whose_logits_take_a_further_step_is_refused():
    network = copy.deepcopy(built("qwen3").network)
    network.lm_head.register_forward_hook(lambda _, __, logits: logits * 1.5)
    with pytest.raises(ModelError, match=r"Qwen3ForCausalLM.*don't give its own logits"):
        fl.load_model(network, tiny_tokenizer())
