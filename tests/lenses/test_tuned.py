import pytest
import torch

import forelens as fl
from forelens.lenses import tuned
from forelens.lenses.reading import all_states
from tests.support.tiny_models import tiny_model

TEXTS = [question.text for question in fl.load_questions().questions]
CORPUS = [" ".join(TEXTS[start::20]) for start in range(20)]


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2", "gpt2"])
def test_the_tuned_lens_is_closer_to_the_model_than_the_logit_lens(architecture, device):
    model = tiny_model(architecture, device)
    lens = fl.fit_tuned(model, CORPUS)
    ids = model.chat.encode(CORPUS[-1])[:512]  # The last piece is held out.
    states = all_states(model, [ids], [range(16, len(ids))], range(4))
    with torch.no_grad():
        own = model.network(model.padded([ids])).logits[0, 16:].softmax(-1)
    for layer in lens.layers:
        ours, plain = (
            (own * (own.log() - model.head.logits(read).log_softmax(-1))).sum(-1).mean()
            for read in (lens.transport(states[layer], layer), states[layer])
        )
        assert ours < plain
        assert lens.provenance["held_out_kl"][layer] == pytest.approx(ours.item(), rel=0.01)


def test_the_token_budget_is_kept():
    assert 500 < fl.fit_tuned(tiny_model(), CORPUS, tokens=1500).provenance["tokens"] <= 1500


@pytest.mark.parametrize("architecture", ["gemma2", "cohere"])
def test_the_shortcut_gradient_is_that_of_the_divergence(architecture, monkeypatch):
    monkeypatch.setattr(tuned, "has_bfloat16", lambda _: False)
    head, generator = tiny_model(architecture).head, torch.Generator().manual_seed(0)
    normed, last = torch.randn(2, 70, 32, generator=generator)
    found = tuned.Divergence(head, last.flip(0), 32).gradient(normed, torch.arange(69, -1, -1))
    ours, theirs = (
        head.finish(states @ head.weight.T).log_softmax(-1)
        for states in (normed.requires_grad_(), head.normalise(last))
    )
    (theirs.exp() * (theirs - ours)).sum().backward()
    torch.testing.assert_close(found, normed.grad)


def test_running_out_of_memory_goes_on_with_smaller_chunks(monkeypatch):
    model, mean_row, sizes = tiny_model(), tuned.Divergence._mean_row, []
    expected = fl.fit_tuned(model, CORPUS, tokens=2000).provenance["held_out_kl"]

    def cramped(divergence, normed):
        sizes.append(len(normed))
        if len(sizes) > 35 and len(normed) > 40:
            raise torch.OutOfMemoryError
        return mean_row(divergence, normed)

    monkeypatch.setattr(tuned.Divergence, "_mean_row", cramped)
    found = fl.fit_tuned(model, CORPUS, tokens=2000).provenance["held_out_kl"]
    assert found == pytest.approx(expected, rel=1e-3)
    assert sizes[-1] <= 32
