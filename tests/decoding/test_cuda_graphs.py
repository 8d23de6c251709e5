"""Decoding under CUDA graphs: the real ones where there is a GPU, and a stand-in everywhere."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from forelens.decoding import cuda_graphs
from forelens.decoding.cache_plan import CachePlan, plan_cache
from forelens.decoding.engine import decode_all
from forelens.decoding.jobs import Job
from forelens.decoding.kv_cache import Hooks
from forelens.model.anatomy import ROUTES
from forelens.model.edits import Edit
from forelens.settings import Sampling
from tests.support.plain_attention import TritonStep
from tests.support.tiny_models import tiny_model

aten = torch.ops.aten
THROUGH_THE_HOST = (aten._local_scalar_dense, aten.is_nonzero, aten.nonzero, aten.lift_fresh)


class RecordedGraph(TorchDispatchMode):
    """As a CUDA graph does, replays the same operations on the same memory, and no Python."""

    def capture_begin(self, _pool):
        self.calls = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, operation, _types, arguments=(), named=None):
        if operation.overloadpacket in THROUGH_THE_HOST:
            raise RuntimeError(f"{operation} can't be captured")
        named = named or {}
        result = operation(*arguments, **named)
        self.calls.append((operation, arguments, named, result))
        return result

    def replay(self):
        for operation, arguments, named, result in self.calls:
            again = operation(*arguments, **named)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def stand_in_for_cuda(monkeypatch):
    idle = ("graph_pool_handle", "Stream", "device", "stream", "synchronize", "empty_cache")
    cuda = SimpleNamespace(CUDAGraph=RecordedGraph, **dict.fromkeys(idle, lambda *_: nullcontext()))
    monkeypatch.setattr(cuda_graphs, "torch", SimpleNamespace(cuda=cuda))


def decoded(model, monkeypatch, *, replayed):
    """Jobs that join, leave and cross pages, with every kind of edit; and the replayer used."""
    build, replayers = CachePlan.build, []

    def built(plan, *arguments):
        cache = build(replace(plan, kernel=TritonStep, graphs=replayed), *arguments)
        replayers.append(cache.replayer)
        return cache

    ids, jobs = model.probe_ids(70), []
    for length in (60, 9, 20):
        vectors = torch.randn(2, model.width, generator=torch.Generator().manual_seed(length))
        first, second, at = {1: vectors[0]}, {1: vectors[1]}, range(length - 3, length - 1)
        edits = None, Edit.swap(first, second, at), Edit.matching(1, second, at)
        jobs.append(Job(ids[:length], length // 5, length, edits))
    plan_cache(model)
    with monkeypatch.context() as patch:
        patch.setattr(CachePlan, "build", built)
        return decode_all(model, jobs, Sampling(0.9), stop_ids=set(), rows=6), *replayers


@pytest.mark.parametrize(
    "architecture",
    [
        pytest.param(name, marks=() if name in ("qwen3", "llama") else pytest.mark.slow)
        for name in ROUTES
        if ROUTES[name].cuda_graphs
    ],
)
def test_replayed_steps_equal_plain_ones(architecture, device, monkeypatch):
    model = tiny_model(architecture, device)
    if device == "cpu":
        stand_in_for_cuda(monkeypatch)
    found, replayer = decoded(model, monkeypatch, replayed=True)
    assert replayer.trusted
    assert {hooks for hooks, *_ in replayer._captured} == {Hooks.NONE, Hooks.FIXED}
    assert found == decoded(model, monkeypatch, replayed=False)[0]


@pytest.mark.gpu
def test_a_gpu_uses_graphs():
    model = tiny_model(device="cuda")
    assert plan_cache(model).build(model, 64).replayer is not None


def test_a_step_that_cannot_be_captured_goes_on_without_graphs(monkeypatch, capsys):
    model = tiny_model()
    model.anatomy.blocks[0].register_forward_hook(lambda _, __, out: out if out.any() else None)
    stand_in_for_cuda(monkeypatch)
    found, _ = decoded(model, monkeypatch, replayed=True)
    assert found == decoded(model, monkeypatch, replayed=False)[0]
    assert capsys.readouterr().err.count("CUDA graphs did not reproduce") == 1


@pytest.mark.parametrize(("kind", "captured"), [("linear", True), ("dynamic", False)])
def test_a_rotation_that_depends_on_the_length_is_never_captured(kind, captured):
    model = tiny_model("llama", rope_parameters={"rope_type": kind, "factor": 2.0})
    assert model.anatomy.routes.cuda_graphs == captured
