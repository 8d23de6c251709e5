import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from forelens.errors import ModelError
from forelens.lenses.reading import all_states
from forelens.model import head as head_module
from forelens.model.device import float32_linear
from forelens.model.head import WordList
from forelens.model.loading import load_model
from forelens.model.ranking import largest
from tests.support import references
from tests.support.tiny_models import tiny_model, tiny_network, tiny_tokenizer


@pytest.fixture(params=[True, False], ids=["screened", "exact"])
def screened(request, monkeypatch):
    monkeypatch.setattr(head_module, "has_bfloat16", lambda _: request.param)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 20_000), st.integers(1, 32), st.integers(0, 2**31))
def test_searching_groups_equals_topk(tokens, k, seed):
    scores = torch.randperm(3 * tokens, generator=torch.Generator().manual_seed(seed)).view(3, -1)
    scores[0, -1] = 10**6
    found, expected = largest(scores.float(), k), scores.topk(min(k, tokens))
    assert torch.equal(found[1].sort().values, expected.indices.sort().values)


def planted_head(device, rows, dtype=torch.float32, **overrides):
    """A head whose logit for token i is `rows[i]`, at a state that norms to all ones."""
    tokenizer = tiny_tokenizer()
    network = tiny_network("qwen3", tokenizer, **overrides)
    with torch.no_grad():
        network.model.norm.weight.fill_(1)
        network.lm_head.weight.zero_()
        for token, logit in rows.items():
            whole = round(logit)
            network.lm_head.weight[token, :2] = torch.tensor([whole, logit - whole])
    head = load_model(network.to(device, dtype), tokenizer).head
    return head, torch.full((1, 32), 100.0, device=device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logits_that_bfloat16_rounds_alike_are_told_apart(dtype, screened, device):
    head, state = planted_head(device, {0: 20.0, 1: 20.05}, dtype)
    assert head.top(state, 2)[1].tolist() == [[1, 0]]
    assert head.next_token_logits(torch.ones_like(state, dtype=dtype)).argmax() == 1


def test_a_short_list_that_is_too_short_is_noticed(screened, device):
    head, state = planted_head(device, {token: 20 + token * 1e-4 for token in range(300)})
    assert head.top(state, 10)[1].tolist() == [list(range(299, 289, -1))]


def test_the_lower_id_wins_a_tie(screened, device):
    head, state = planted_head(device, {400: 3.0, 7: 3.0, 90: 3.0})
    assert head.top(state, 3)[1].tolist() == [[7, 90, 400]]


@pytest.mark.parametrize(("spellings", "length"), [(1, 5), (2, 20), (30, 4), (3, 100)])
def test_words_rank_as_their_best_tokens(spellings, length, screened, device):
    head = tiny_model(device=device).head
    tokens = torch.arange(head.tokens, device=device)
    word_of, listed = tokens // spellings * spellings, tokens // spellings % 2 == 0
    states = torch.randn(9, 32, generator=torch.Generator().manual_seed(0)).to(device)
    wanted = WordList(length, word_of, torch.where(listed, 0, -torch.inf))
    best, words = head.rankings(head.normalise(states), 10, wanted)
    order = head.logits(states).argsort(descending=True)
    assert torch.equal(best.ids, order[:, :10])
    expected = [list(dict.fromkeys(word_of[row[listed[row]]].tolist()))[:length] for row in order]
    assert words.ids.tolist() == expected


def test_a_half_precision_matrix_is_applied_in_float32(device):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(5, 64, generator=generator) * torch.logspace(-6, 6, 5)[:, None]
    weight = torch.randn(64, 64, generator=generator).half()
    exact = inputs.double() @ weight.double().T
    error = float32_linear(inputs.to(device), weight.to(device)).cpu() - exact
    assert (error.norm(dim=1) < 2e-6 * exact.norm(dim=1)).all()


def test_rows_with_no_token_are_never_ranked(screened, device):
    tokens = len(tiny_tokenizer())
    head, state = planted_head(device, {5: 1.0, tokens + 1: 9.0}, vocab_size=tokens + 2)
    assert head.top(state, 1)[1].item() == 5


def test_a_huge_state_is_read_and_one_that_is_not_finite_is_refused():
    head, state = planted_head("cpu", {5: 1.0}, torch.float16)
    assert head.top(state * 700, 1)[1].item() == 5
    with pytest.raises(ModelError, match="not finite"):
        head.top(state * torch.nan, 1)


def test_the_soft_cap_is_applied():
    head = tiny_model("gemma2", final_logit_softcapping=30.0).head
    assert head.finish(torch.tensor(60.0)).item() == pytest.approx(28.92, abs=0.005)


@pytest.mark.parametrize(("architecture", "offset"), [("qwen3", 0), ("gemma2", 1), ("gpt2", 0)])
def test_rows_carry_the_final_norms_gain(architecture, offset):
    model = tiny_model(architecture)
    expected = model.anatomy.head.weight[[3, 9]] * (model.anatomy.norm.weight + offset)
    torch.testing.assert_close(model.head.gained_rows(torch.tensor([3, 9])), expected)


@pytest.mark.real_model
def test_a_real_head_with_its_outliers_ranks_as_in_float32(smollm2, screened):
    ids = smollm2.chat.encode("The Eiffel Tower, which is 330 metres tall, stands in the city of")
    states = all_states(smollm2, [ids], [range(len(ids))], range(smollm2.blocks))
    states = torch.cat(list(states.values()))
    head = head_module.Head(smollm2.anatomy, smollm2.head.tokens)
    with torch.no_grad():
        exact = references.unembed(smollm2.network, states)
    logits, found = head.top(states, 10)
    torch.testing.assert_close(logits, exact.topk(10).values, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(logits, exact.gather(1, found), atol=1e-4, rtol=1e-5)
