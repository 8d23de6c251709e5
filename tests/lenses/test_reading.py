import numpy as np
import pytest
import torch

from forelens.lenses.jacobian import JacobianLens
from forelens.lenses.lens import LogitLens, directions
from forelens.lenses.reading import output_baseline, read_traces
from forelens.lenses.tuned import TunedLens
from forelens.model.model import Model
from forelens.records import Trace
from tests.support import references
from tests.support.tiny_models import tiny_model


def random_lens(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return JacobianLens({at: torch.randn(32, 32, generator=generator).half() for at in range(3)})


def traces_of(model, lengths):
    ids = model.probe_ids(max(lengths) + len(lengths))
    return [
        Trace(
            f"q{n}", n, "", tuple(ids[n : n + 4]), tuple(ids[n + 4 : n + length]), 4, 0, 0, "stop"
        )
        for n, length in enumerate(lengths)
    ]


@pytest.mark.parametrize("architecture", ["qwen3", "llama", "gemma2", "gpt2"])
@torch.no_grad()
def test_readouts_equal_the_formula_on_a_plain_forward_pass(architecture, device):
    model, lens = tiny_model(architecture, device), random_lens()
    traces, positions = traces_of(model, [40, 12, 25, 9]), [[0, 17, 39], [11], [3, 20], []]
    lenses = [LogitLens(range(3)), lens, output_baseline(model)]
    rows = read_traces(model, lenses, traces, positions).to_pylist()
    assert len(rows) == 6 * 7
    states = {t.question_id: references.block_outputs(model.network, t.ids) for t in traces}
    for row in rows:
        state = states[row["question_id"]][row["layer"]][0, row["position"]]
        if row["lens"] == "jacobian":
            state = lens.matrices[row["layer"]].float() @ state
        expected = references.unembed(model.network, state).topk(10)
        assert row["top_ids"] == expected.indices.tolist()
        np.testing.assert_allclose(row["top_logits"], expected.values.cpu(), atol=1e-4)


@torch.no_grad()
def test_the_output_baseline_is_the_models_own_ranking_and_is_normed_once(device):
    model = tiny_model(device=device)
    (trace,) = traces_of(model, [20])
    table = read_traces(model, [output_baseline(model)], [trace], [range(20)])
    own = model.network(model.padded([trace.ids])).logits[0].topk(10)
    assert table["top_ids"].to_pylist() == own.indices.tolist()


@pytest.mark.parametrize("architecture", ["qwen3", "granite"])
def test_running_out_of_memory_shrinks_the_batch(architecture, monkeypatch):
    model, forward, failures = tiny_model(architecture), Model.forward, []
    arguments = ([random_lens()], traces_of(model, [30] * 6), [[2, 29]] * 6)
    expected = read_traces(model, *arguments)

    def cramped(model, ids, *rest, **named):
        if ids.numel() > 60:
            failures.append(ids.numel())
            raise torch.OutOfMemoryError
        return forward(model, ids, *rest, **named)

    monkeypatch.setattr(Model, "forward", cramped)
    order = [(name, "ascending") for name in ("question_id", "position", "layer")]
    shrunk = read_traces(model, *arguments)
    assert failures
    assert shrunk.sort_by(order)["top_ids"] == expected.sort_by(order)["top_ids"]


def test_a_lens_that_overwrites_its_states_harms_no_other():
    class Careless:
        name, layers = "careless", [1]

        def transport(self, states, layer):
            return states.neg_()

    model = tiny_model()
    arguments = (traces_of(model, [20]), [[18]])
    after = read_traces(model, [Careless(), LogitLens([1])], *arguments)
    assert after["top_ids"][1] == read_traces(model, [LogitLens([1])], *arguments)["top_ids"][0]


@pytest.mark.parametrize("kind", ["logit", "jacobian", "tuned"])
def test_a_direction_is_the_transposed_map_on_the_gained_head_row(kind):
    model, matrices = tiny_model(), random_lens().matrices
    lens, matrix = {
        "logit": (LogitLens([1]), torch.eye(32)),
        "jacobian": (JacobianLens(matrices), matrices[1].float()),
        "tuned": (TunedLens(matrices, biases={1: torch.ones(32)}), matrices[1] + torch.eye(32)),
    }[kind]
    expected = matrix.T @ (model.anatomy.head.weight[7] * model.anatomy.norm.weight)
    found = directions(model, lens, torch.tensor(7), 1)
    torch.testing.assert_close(found, expected / expected.norm())
