"""The checks that stand between a fast path and a model's results."""

import pytest
import torch

from forelens.decoding import paged_attention
from forelens.decoding.cache_plan import plan_cache
from forelens.decoding.engine import decode_all
from forelens.decoding.jobs import Job
from forelens.lenses.reading import all_states
from forelens.model.loading import load_model
from forelens.settings import Sampling
from tests.support.tiny_models import tiny_model, tiny_network, tiny_tokenizer

HIDDEN = paged_attention.hidden_keys


def in_bfloat16(architecture, **overrides):
    return load_model(tiny_network(architecture, **overrides).bfloat16(), tiny_tokenizer())


@pytest.mark.parametrize("key", [63, 64, 127])
def test_one_hidden_key_is_caught_in_half_precision(key, monkeypatch):
    assert plan_cache(in_bfloat16("qwen3")).layout is not None
    monkeypatch.setattr(
        paged_attention, "hidden_keys", lambda q, k, w: HIDDEN(q, k, w) | (k == key)
    )
    assert plan_cache(in_bfloat16("qwen3")).layout is None


def test_a_long_window_that_never_reaches_the_kernel_is_caught(monkeypatch):
    model = in_bfloat16("mistral", sliding_window=512)
    assert plan_cache(model).layout is not None
    assert model.anatomy.window == 512
    attend = paged_attention.PagedStep.attend
    monkeypatch.setattr(paged_attention.PagedStep, "attend", lambda *given: attend(*given[:6]))
    assert plan_cache(in_bfloat16("mistral", sliding_window=512)).layout is None


def test_under_longrope_a_text_never_depends_on_its_neighbours():
    rotation = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32}
    rotation |= {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "factor": 32.0}
    model = tiny_model("llama", rope_parameters=rotation)
    short, long = model.probe_ids(20), model.probe_ids(60)
    alone, beside = (
        all_states(model, t, [[len(e) - 1] for e in t], [2])[2] for t in ([short], [short, long])
    )
    torch.testing.assert_close(beside[0], alone[0])
    jobs = [Job(short, 8), Job(long, 8)]
    assert decode_all(model, jobs, Sampling(0))[0] == decode_all(model, jobs[:1], Sampling(0))[0]
