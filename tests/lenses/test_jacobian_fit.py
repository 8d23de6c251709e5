import pytest
import torch

import forelens as fl
from forelens.errors import InputError
from forelens.lenses.fitting import jacobian, local_jacobians
from forelens.lenses.fitting.corpus import corpus_pieces
from forelens.lenses.fitting.jacobian import JacobianEstimator, autograd_route
from forelens.lenses.fitting.local_jacobians import local_route
from forelens.lenses.fitting.running_mean import RunningMean
from tests.support import references
from tests.support.tiny_models import WINDOWED, tiny_model, tiny_network, tiny_tokenizer

CASES = {
    "qwen3": ("qwen3", {}, local_route),
    "qwen3-window": ("qwen3", WINDOWED | {"use_sliding_window": True}, local_route),
    "llama": ("llama", {}, local_route),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}, local_route),
    "gemma2": ("gemma2", {}, autograd_route),
    "gpt2": ("gpt2", {}, autograd_route),
}


@pytest.mark.parametrize("case", CASES)
def test_the_fit_equals_brute_force_autograd(case, device):
    architecture, overrides, route = CASES[case]
    model = tiny_model(architecture, device, **overrides)
    ids, estimator = model.probe_ids(26), JacobianEstimator(model)
    expected = references.brute_force_jacobians(model.network, ids)
    torch.testing.assert_close(estimator(ids), expected, atol=1e-4, rtol=1e-4)
    assert estimator.route is route


def test_a_running_sum_over_three_positions_gives_twice_the_identity():
    class RunningSum(torch.nn.Module):
        def forward(self, states, **_):
            return states.cumsum(1)

    anatomy = tiny_model(num_hidden_layers=2).anatomy
    anatomy.blocks[1] = RunningSum()
    found = autograd_route(anatomy, torch.ones(1, 19, dtype=torch.long), torch.eye(32))
    assert torch.equal(found[0], 2 * torch.eye(32))


def test_bfloat16_is_as_accurate_as_the_plain_route(device):
    tokenizer = tiny_tokenizer()
    network = tiny_network("qwen3", tokenizer, hidden_size=64, num_hidden_layers=6).bfloat16()
    half = JacobianEstimator(fl.load_model(network.to(device), tokenizer))
    ids = half._model.probe_ids(64)
    fast = half(ids)
    assert half.route is local_route
    half.route = autograd_route
    plain = half(ids)
    exact = JacobianEstimator(fl.load_model(network.float(), tokenizer))(ids)
    assert (fast - exact).norm() < 1.1 * (plain - exact).norm()


def test_a_fast_route_that_is_wrong_is_not_used(monkeypatch, capsys):
    monkeypatch.setattr(local_jacobians, "_through_mlp", lambda *_: None)
    assert JacobianEstimator(tiny_model()).route is autograd_route
    assert "using autograd" in capsys.readouterr().err


def test_running_out_of_memory_splits_the_rows(monkeypatch):
    model = tiny_model()
    ids = model.probe_ids(24)
    expected = JacobianEstimator(model)(ids)

    def cramped(anatomy, ids, cotangents):
        if len(cotangents) > 10:
            raise torch.OutOfMemoryError
        return local_route(anatomy, ids, cotangents)

    monkeypatch.setattr(jacobian, "local_route", cramped)
    torch.testing.assert_close(JacobianEstimator(model)(ids), expected)


def test_prompts_weigh_equally_and_short_ones_are_counted_out():
    model = tiny_model()
    prompts = ["What is the capital? " * 6, "Too short.", "How many legs has a spider? " * 40]
    lens = fl.fit_jacobian(model, prompts)
    each = [JacobianEstimator(model)(model.chat.encode(prompts[n])[:128]) for n in (0, 2)]
    torch.testing.assert_close(torch.stack(list(lens.matrices.values())), (each[0] + each[1]) / 2)
    assert (lens.provenance["n_prompts"], lens.provenance["skipped_prompts"]) == (2, 1)
    with pytest.raises(InputError, match="no prompt of 18 tokens"):
        fl.fit_jacobian(model, ["Too short."])


def test_convergence_is_the_relative_change_of_the_mean():
    mean = RunningMean()
    for value in (1.0, 3.0, 2.0):
        mean.add(torch.full((2, 3, 3), value))
    assert mean.changes == pytest.approx([1, 0.5, 0])


def test_a_corpus_is_cut_as_for_the_released_lenses(tmp_path):
    file = tmp_path / "corpus.txt"
    file.write_text(f" = Title = \n\n {'a' * 1500} \r\n = = Part = = \n{'b' * 2600}\n")
    assert list(corpus_pieces(file)) == [f"{'a' * 1500} {'b' * 498}", "b" * 2000, "b" * 102]


@pytest.mark.real_model
def test_the_local_route_is_exact_on_smollm2(smollm2):
    estimator = JacobianEstimator(smollm2)
    ids = smollm2.padded([smollm2.chat.encode("The river runs north to the sea. " * 3)])
    cotangents = torch.randn(3, smollm2.width, generator=torch.Generator().manual_seed(0))
    fast, plain = (
        route(estimator._anatomy, ids, cotangents.to(smollm2.device))
        for route in (local_route, autograd_route)
    )
    assert (fast - plain).norm() < 1e-5 * plain.norm()
