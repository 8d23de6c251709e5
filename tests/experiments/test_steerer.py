"""A researcher's own edits, on the planner, where each cue stands for the word of its number."""

import numpy as np
import pytest
import torch
import transformers

import forelens as fl
from tests.support.instruments import CUES, STOPS, WORDS

HELD, OTHER = WORDS[5], WORDS[40]
LEAD_UP = CUES[5] + "".join(STOPS)


@pytest.fixture(scope="module")
def network(instruments):
    return transformers.AutoModelForCausalLM.from_pretrained(instruments / "planner")


@pytest.fixture
def steerer(instruments, small_run, device):
    return fl.Steerer(instruments / "planner", instruments / "planner.safetensors", device=device)


def test_a_swap_changes_the_answer(steerer):
    prompt = steerer.prompt(f"Which word goes with{CUES[5]}", thinking=False)
    assert steerer.generate(prompt) == HELD
    assert steerer.generate(prompt, steerer.swap(HELD, OTHER, layers=[1, 2])) == OTHER
    assert steerer.generate(prompt, steerer.swap(HELD, OTHER, layers=1, positions=-1)) == HELD


def test_an_added_word_is_written_when_it_is_due(steerer):
    edit = steerer.add(OTHER, layers=1, positions=range(4), dose=2)
    assert steerer.generate(CUES[5], edit, max_new_tokens=11).endswith(OTHER)
    assert steerer.generate(CUES[5], max_new_tokens=11).endswith(HELD)


def test_removing_a_word_lowers_its_score_alone(steerer):
    text = WORDS[0] + LEAD_UP + HELD
    scores = steerer.score(text, steerer.remove(HELD, layers=1))
    assert scores["token"].tolist() == [CUES[5], *STOPS, HELD]
    assert scores.loc[12, "change"] < -1 and scores.loc[2:11, "change"].abs().max() < 0.01
    assert not steerer.score(text, steerer.remove(HELD, layers=1, dose=0))["change"].any()


def test_any_lens_edits_a_users_model_as_a_plain_hook_does(network):
    steerer = fl.Steerer(network, "logit")
    ids = steerer.model.chat.encode(LEAD_UP + HELD)
    scores = steerer.score(ids, steerer.add(OTHER, layers=2, positions=-3, dose=1.5))
    assert not any(module._forward_hooks for module in network.modules())

    def add(_, __, states):
        row = network.lm_head.weight[steerer.model.chat.encode(OTHER)[0]]
        states[0, -3] += 1.5 * states[0, 1:].norm(dim=-1).median() * row / row.norm()

    with torch.no_grad(), network.model.layers[2].register_forward_hook(add):
        plain = network(torch.tensor([ids])).logits[0].log_softmax(-1)[range(11), ids[1:]]
    np.testing.assert_allclose(scores["edited"], plain, atol=1e-3)
    assert scores["change"].abs().max() > 0.1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s: s.add("zebra", 1), "not one token"),
        (lambda s: s.add(HELD, 9), "no layer 9"),
        (lambda s: s.add(HELD, []), "layers must be"),
        (lambda s: s.remove(HELD, 1, "last"), "positions must be"),
        (lambda s: s.remove(HELD, 1, dose=float("nan")), "dose must be"),
        (lambda s: s.score(LEAD_UP, s.remove(HELD, 1, 11)), "Position 11 is out"),
        (lambda s: s.generate(LEAD_UP, s.swap(HELD, OTHER, 1, 11)), "Position 11 is out"),
        (lambda s: s.score(HELD, s.remove(HELD, 1)), "nothing to score"),
        (lambda s: s.generate(""), "Give some text"),
        (lambda s: s.generate([10**6]), "this model's vocabulary"),
        (lambda s: s.generate([1.5, 2]), "Give one text"),
        (lambda s: s.generate(["1", "2"]), "Give one text"),
    ],
)
def test_mistakes_get_a_message(network, mistake, message):
    with pytest.raises(fl.ForelensError, match=message):
        mistake(fl.Steerer(network, "logit"))
