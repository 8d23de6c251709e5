"""Each token's bytes, and which tokens can be read."""

import pytest
import torch
import transformers

import forelens as fl
from forelens.errors import SettingsError
from forelens.model.chat import Chat, vocabulary_of
from forelens.scoring.following import single_token, spellings
from tests.support.tiny_models import (
    sentencepiece_tokenizer,
    tiny_model,
    tiny_network,
    tiny_tokenizer,
)

TEXT = "What is the capital?\n\n  中文 ℕ é \ufffd שלום 🙂\t<think>"


@pytest.fixture(scope="module", params=[tiny_tokenizer, sentencepiece_tokenizer])
def chat(request):
    return Chat(request.param(), context=None)


def test_the_pieces_spell_the_text(chat):
    # A sentencepiece tokenizer puts a space before the first word.
    assert chat.vocabulary.text(chat.encode(TEXT)).removeprefix(" ") == TEXT


def test_parts_of_characters_stay_apart_and_show_as_bytes(chat):
    first_bytes = [chat.encode(character)[-3] for character in "中好"]
    assert [chat.vocabulary.label(token) for token in first_bytes] == ["\\xe4", "\\xe5"]


def test_a_words_spellings_start_with_the_one_written_mid_text(chat):
    labels = [chat.vocabulary.label(token) for token in spellings("The", chat.vocabulary)]
    assert labels[0] == " The"
    assert " the" in labels
    with pytest.raises(SettingsError, match="not one token for this model"):
        single_token("zyzzyva", chat.vocabulary)


def test_thinking_markers_are_control_tokens_although_they_are_not_special():
    chat = Chat(tiny_tokenizer(), context=None)
    ids = chat.encode("<think>a</think>b<|im_end|>")
    assert chat.vocabulary.text(ids, keep_special=False) == "ab"


def test_a_tokenizer_written_in_python_has_a_vocabulary():
    tokenizer = transformers.ByT5Tokenizer()
    ids = tokenizer.encode("a b, c", add_special_tokens=False)
    assert vocabulary_of(tokenizer).text(ids) == "a b, c"


def test_rows_of_the_head_that_have_no_token_are_never_ranked():
    tokenizer = tiny_tokenizer()
    network, state = tiny_network(vocab_size=len(tokenizer) + 3), torch.ones(1, 32)
    with torch.no_grad():
        network.lm_head.weight[-4:] = network.model.norm(state) * torch.arange(1, 5)[:, None]
    _, ids = fl.load_model(network, tokenizer).head.top(state, 10)
    assert ids[0, 0] == ids.max() == tokenizer.convert_tokens_to_ids("</think>")


@pytest.mark.parametrize(
    ("architecture", "settings", "expected"),
    [
        ("gemma2", {"final_logit_softcapping": 30.0}, 28.92),
        ("cohere", {"logit_scale": 0.25}, 15),
        ("granite", {"logits_scaling": 4.0}, 15),
    ],
)
def test_logits_are_capped_and_scaled_as_the_model_does_it(architecture, settings, expected):
    finished = tiny_model(architecture, **settings).head.finish(torch.tensor(60.0))
    assert finished.item() == pytest.approx(expected, abs=0.005)
