import pytest
import torch

import forelens as fl
from forelens.lenses.fitting import tuned
from tests.support.tiny_models import tiny_model

TEXTS = [question.text for question in fl.load_questions().questions]
CORPUS = [" ".join(TEXTS[start::20]) for start in range(20)]


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2", "gpt2"])
def test_the_tuned_lens_is_closer_to_the_model_than_the_logit_lens(architecture, device):
    model = tiny_model(architecture, device)
    lens = fl.fit_tuned(model, CORPUS)
    ids = model.chat.encode(CORPUS[-1])[:512]  # The last piece is held out.
    states = model.states([ids], [range(16, len(ids))], range(4))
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


def test_the_shortcut_gradient_is_that_of_the_divergence():
    head, generator = tiny_model("gemma2").head, torch.Generator().manual_seed(0)
    normed, teacher = torch.randn(2, 70, 32, generator=generator)
    found = tuned._divergence_gradient(head, head.weight, normed.clone(), teacher)
    ours, theirs = (
        head.finish(states @ head.weight.T).log_softmax(-1)
        for states in (normed.requires_grad_(), teacher)
    )
    (theirs.exp() * (theirs - ours)).sum().backward()
    torch.testing.assert_close(found, normed.grad)
