import weakref

import pytest
import torch

import forelens as fl
from forelens.errors import InputError, SettingsError
from forelens.lenses import jacobian, jacobian_fast
from forelens.lenses.corpus import corpus_pieces
from forelens.lenses.jacobian import (
    JacobianEstimator,
    RunningMean,
    _in_order,
    autograd_route,
    unbatched_route,
)
from forelens.lenses.jacobian_fast import fast_route
from tests.support import references
from tests.support.tiny_models import WINDOWED, tiny_model, tiny_network, tiny_tokenizer

CASES = {
    "qwen3": ("qwen3", {}, fast_route),
    "qwen3-window": ("qwen3", WINDOWED | {"use_sliding_window": True}, fast_route),
    "llama": ("llama", {}, fast_route),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}, fast_route),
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
    found = dict(autograd_route(anatomy, torch.ones(1, 19, dtype=torch.long), torch.eye(32), 0))
    assert torch.equal(found[0], 2 * torch.eye(32))


def test_bfloat16_is_as_accurate_as_the_plain_route(device):
    tokenizer = tiny_tokenizer()
    network = tiny_network("qwen3", tokenizer, hidden_size=64, num_hidden_layers=6).bfloat16()
    half = JacobianEstimator(fl.load_model(network.to(device), tokenizer))
    ids = half._model.probe_ids(64)
    fast = half(ids)
    assert half.route is fast_route
    half.route = autograd_route
    plain = half(ids)
    exact = JacobianEstimator(fl.load_model(network.float(), tokenizer))(ids)
    assert (fast - exact).norm() < 1.1 * (plain - exact).norm()


def test_a_fast_route_that_is_wrong_is_not_used(monkeypatch, capsys):
    monkeypatch.setattr(jacobian_fast, "_through_mlp", lambda *_: None)
    assert JacobianEstimator(tiny_model()).route is autograd_route
    assert "using autograd" in capsys.readouterr().err


def test_running_out_of_memory_splits_the_rows(monkeypatch):
    model = tiny_model()
    ids = model.probe_ids(24)
    expected = JacobianEstimator(model)(ids)

    def cramped(anatomy, ids, cotangents, lowest):
        if len(cotangents) > 10:
            raise torch.OutOfMemoryError
        return fast_route(anatomy, ids, cotangents, lowest)

    monkeypatch.setattr(jacobian, "fast_route", cramped)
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
        mean.add([0, 1], torch.full((2, 3, 3), value))
    assert mean.changes == pytest.approx([1, 0.5, 0])


def test_prompts_come_from_every_document_before_any_gives_a_second(tmp_path):
    file = tmp_path / "corpus.txt"
    first = f" = One = \n\n {'a' * 1500} \r\n = = Part = = \n{'b' * 2600}\n"
    file.write_text(f"{first} = Stub = \nc\n = Two = \n{'d' * 2500}\n")
    starts = [f"{'a' * 1500} {'b' * 499}", f"c {'d' * 1998}"]
    assert list(corpus_pieces(file)) == [*starts, "b" * 2000, "d" * 502, "b" * 101]


def test_each_record_is_a_document_and_one_long_text_is_read_out_of_order(tmp_path):
    records, text = tmp_path / "corpus.jsonl", tmp_path / "corpus.txt"
    records.write_text("".join(f'{{"text": "{letter * 4000}"}}\n' for letter in "abc"))
    assert "".join(piece[0] for piece in corpus_pieces(records)) == "abcabc"
    text.write_text("".join(letter * 2000 for letter in "abcdefghijkl"))
    order = "".join(piece[0] for piece in corpus_pieces(text))
    assert "".join(sorted(order)) == "abcdefghijkl" != order


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2"])
@pytest.mark.parametrize(
    ("layers", "chosen"), [("2:5", [2, 3, 4]), ("-2:", [3, 4]), (range(1, 5, 2), [1, 3])]
)
def test_a_fit_of_some_layers_equals_those_of_a_whole_fit(architecture, layers, chosen):
    windows = {"layer_types": ["full_attention"] * 6}
    model, prompts = tiny_model(architecture, num_hidden_layers=6, **windows), ["Why not? " * 9]
    whole, some = fl.fit_jacobian(model, prompts), fl.fit_jacobian(model, prompts, layers=layers)
    torch.testing.assert_close(some.matrices, {layer: whole.matrices[layer] for layer in chosen})


def test_a_fit_costs_only_the_blocks_above_its_lowest_layer(monkeypatch):
    estimator, blocks = JacobianEstimator(model := tiny_model(num_hidden_layers=6)), []
    assert estimator.route is fast_route
    monkeypatch.setattr(jacobian_fast, "_through_mlp", lambda *given: blocks.append(given[1]))
    *shares, _ = estimator.stepwise(model.probe_ids(20), [3])
    assert ([block.self_attn.layer_idx for block in blocks], shares) == ([5, 4], [0.5, 1])


@pytest.mark.parametrize("layers", ["3:", "1:2:3:4", "a", "1:1", [3], [1.5], "", "0:2:0", []])
def test_layers_that_the_model_lacks_are_refused(layers):
    with pytest.raises(SettingsError, match="of the layers 0 to 2"):
        fl.fit_jacobian(tiny_model(), ["Why not? " * 9], layers=layers)


def test_a_kernel_that_cannot_batch_gradients_takes_them_one_at_a_time(capsys):
    class RawKernel(torch.autograd.Function):
        """Reads its tensor's memory directly, as Triton does."""

        forward = staticmethod(lambda _, states: states.clone())
        backward = staticmethod(lambda _, slope: torch.from_numpy(slope.contiguous().numpy()))

    model = tiny_model("gpt2")
    ids = model.probe_ids(22)
    expected = JacobianEstimator(model)(ids)
    model.network.transformer.h[2].mlp.register_forward_hook(lambda *io: RawKernel.apply(io[2]))
    estimator = JacobianEstimator(model)
    torch.testing.assert_close(estimator(ids), expected)
    assert estimator.route is unbatched_route
    assert "one at a time" in capsys.readouterr().err


@pytest.mark.real_model
def test_the_local_route_is_exact_on_smollm2(smollm2):
    estimator = JacobianEstimator(smollm2)
    ids = smollm2.padded([smollm2.chat.encode("The river runs north to the sea. " * 3)])
    cotangents = torch.randn(3, smollm2.width, generator=torch.Generator().manual_seed(0))
    fast, plain = (
        torch.stack(
            [j for _, j in route(estimator._anatomy, ids, cotangents.to(smollm2.device), 0)]
        )
        for route in (fast_route, autograd_route)
    )
    assert (fast - plain).norm() < 1e-5 * plain.norm()


def test_jacobians_that_come_early_wait_outside_the_drivers_memory():
    made, shares = [], []

    def updates():
        for index in (3, 2, 1, 4):
            yield index, 0.5
            jacobians = torch.full((1, 2, 2), float(index))
            assert sum(each() is not None for each in made) <= 1
            made.append(weakref.ref(jacobians))
            yield index, jacobians

    assert [
        int(each.mean()) for each in map(torch.clone, _in_order(updates(), 1, shares.append))
    ] == [1, 2, 3, 4]
    assert shares == [0.5] * 8
