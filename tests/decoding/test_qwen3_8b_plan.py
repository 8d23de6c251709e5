"""What can be shown of Qwen3-8B on a 24 GB GPU, with no GPU and no weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import forelens as fl
from benchmarks.subjects import SHAPES, word_tokenizer
from forelens.decoding.engine import decode_all
from forelens.decoding.jobs import Job
from forelens.decoding.kv_cache import PagedCache
from forelens.experiments.thinking import LiveAblation
from forelens.lenses.jacobian import JacobianEstimator, JacobianLens
from forelens.lenses.jacobian_fast import fast_route
from forelens.lenses.lens import LogitLens
from forelens.lenses.reading import read_traces
from forelens.model.edits import Edit
from forelens.settings import Sampling
from tests.support.pretend_gpu import pretend_gpu

# 24 GB, less a CUDA context. The peak must also leave the allocator room for its gaps.
CAPACITY, SLACK = 23.4e9, 0.8e9
THOUGHT, SAMPLING, BAND = 4096, Sampling(0.6, 0.95, 20), range(12, 35)


@pytest.fixture(scope="module")
def loaded():
    config = SHAPES["qwen3-8b"]()
    with pretend_gpu(CAPACITY) as gpu:
        with torch.device("meta"):
            network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            lens = JacobianLens({n: torch.empty(4096, 4096, dtype=torch.half) for n in range(35)})
        assert network.num_parameters() == 8_190_735_360
        yield gpu, fl.load_model(network, word_tokenizer(config.vocab_size)), lens


@pytest.fixture
def card(loaded):
    gpu = loaded[0]
    assert 17.5e9 < gpu.used < 17.7e9  # The weights and the lens.
    gpu.peak = gpu.used
    yield loaded
    assert gpu.used < gpu.peak < CAPACITY - SLACK


def text(number, tokens):
    return np.random.default_rng(number).integers(10, 1000, tokens).tolist()


def arms(at):
    vectors = dict.fromkeys(BAND, torch.ones(4096))
    other = dict.fromkeys(BAND, torch.arange(4096.0))
    edits = [Edit.swap(vectors, other, at), Edit.add(vectors, at), Edit.matching(1, other, at)]
    return [None, Edit.remove(vectors, at), *edits * 4]


@pytest.mark.parametrize("edited", [False, True])
def test_the_captured_step_never_touches_the_host(card, edited, monkeypatch):
    (gpu, model, _), forward, traffic = card, PagedCache._forward, []

    def as_if_captured(cache, kernel, *inputs):
        inputs = [each.to(model.device) for each in inputs]
        gpu.host_traffic.clear()
        output = forward(cache, kernel, *inputs)
        traffic.append(list(gpu.host_traffic))
        return output

    monkeypatch.setattr(PagedCache, "_forward", as_if_captured)
    decode_all(model, [Job([1], 1, edits=arms(range(1)) if edited else [None])], SAMPLING)
    assert traffic[-1] == []
    assert gpu.host_traffic  # Reading the drawn token back is seen.


def test_thinking_fits(card):
    long = Job(text(0, 40), THOUGHT, begun=[text(0, THOUGHT - 1)])
    short = [Job([n + 1], THOUGHT, n) for n in range(100)]
    found = decode_all(card[1], [long, *short], SAMPLING, stop_ids={0})
    assert [branch.ending for (branch,) in found] == ["stop"] * 101


def test_reading_every_position_fits(card):
    _, model, lens = card
    trace = fl.Trace("q", 0, "", (), tuple(text(0, THOUGHT)), 0, THOUGHT, None, "length")
    lenses = [LogitLens(range(0, 36, 7)), JacobianLens({34: lens.matrices[34]})]
    assert len(read_traces(model, lenses, [trace], [range(THOUGHT)])) == 7 * THOUGHT


def test_steering_at_the_end_of_long_thoughts_fits(card):
    edits = arms(range(THOUGHT - 28, THOUGHT - 24))
    jobs = [Job(text(n, THOUGHT), 48, n, edits, THOUGHT - 24) for n in range(2)]
    found = decode_all(card[1], jobs, SAMPLING, stop_ids={0})
    assert [len(branch.log_probs) for job in found for branch in job] == [24] * 2 * 14


@pytest.mark.slow
def test_removal_at_every_step_of_long_thoughts_fits(card):
    _, model, lens = card
    labels, words = ["jacobian", "logit", "random"] * 20, np.arange(model.head.tokens)
    lenses = {"jacobian": lens, "logit": LogitLens(BAND)}
    ablation = LiveAblation(model, lenses, [12, 23, 34], words, labels, range(60))
    # The caches are allocated whole at the start, for all the jobs that wait.
    jobs = [Job([n + 1] * 2, THOUGHT, live_from=1) for n in range(60)]
    jobs[0] = replace(jobs[0], begun=[text(0, THOUGHT - 1)])
    found = decode_all(model, jobs, SAMPLING, live=ablation, stop_ids={0})
    assert [len(branch.output_ids) for (branch,) in found] == [THOUGHT] + [1] * 59


def test_a_fit_fits(card):
    estimator = JacobianEstimator(card[1])
    estimator.route = fast_route
    *_, jacobians = estimator.stepwise(text(0, 128), [34])
    assert jacobians.shape == (1, 4096, 4096)
