"""`read`, `track`, `states` and `peek --raw`, against plain transformers."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import forelens as fl
from forelens.lenses.jacobian import JacobianLens
from forelens.scoring.following import TokenText
from tests.support import references
from tests.support.command import forelens
from tests.support.tiny_models import sentencepiece_tokenizer, tiny_model, tiny_network

TEXTS = ["What is the capital of France?", "Which", "Work out 47 times 23. " * 6]
LENS = JacobianLens({at: torch.randn(32, 32, generator=torch.manual_seed(at)) for at in (0, 2)})


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2", "gpt2", "gpt_oss", "qwen3_5_text"])
@torch.no_grad()
def test_states_and_ranks_equal_plain_transformers(architecture, device):
    model = tiny_model(architecture, device)
    vocabulary, ids = model.chat.vocabulary, [model.chat.encode(text) for text in TEXTS]
    plain = [references.block_outputs(model.network, each) for each in ids]
    states = fl.states(model, TEXTS)
    assert list(states) == [0, 1, 2, 3]
    for layer, found in states.items():
        expected = torch.cat([each[layer][0] for each in plain]).cpu()
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)

    early = fl.states(model, TEXTS, positions=[-1], layers=[1])[1]
    expected = torch.stack([each[1][0, -1] for each in plain]).cpu()
    torch.testing.assert_close(early, expected, atol=2e-4, rtol=1e-4)

    words = [["what", "capital"], [], ["zyzzyva"]]
    table = fl.track(model, TEXTS, words, ["logit", LENS, "output"], positions=[0, -1])
    assert len(table) == 2 * 3 * (4 + 2 + 1)
    for row in table.itertuples():
        state = plain[row.text][row.layer][0, row.position]
        state = LENS.transport(state[None], row.layer)[0] if row.lens == "jacobian" else state
        log_probs = references.unembed(model.network, state).log_softmax(-1)
        labels = map(vocabulary.label, range(len(vocabulary)))
        tokens = [n for n, label in enumerate(labels) if label.strip().lower() == row.word]
        assert row.first_token_only == (not tokens)
        tokens = tokens or [
            t for s in (" ", "") for t in model.chat.encode(s + "z") if vocabulary.label(t) != " "
        ]
        best = log_probs[tokens].max()
        assert row.rank == (log_probs > best).sum() + 1
        assert row.log_prob == pytest.approx(best.item(), abs=1e-3)
        assert row.token == vocabulary.label(ids[row.text][row.position])


def test_texts_may_come_in_any_form(model):
    ids = model.chat.encode(TEXTS[0])
    trace = fl.Trace("q", 3, "", tuple(ids[:2]), tuple(ids[2:]), 2, len(ids), None, "stop")
    expected = fl.states(model, TEXTS[0], positions=[1, len(ids) - 1], layers=[3])[3]
    for texts in (
        [TEXTS[0]],
        ids,
        [ids],
        torch.tensor([ids]),
        [np.array(ids)],
        pd.Series(TEXTS[:1], [7]),
        trace,
        pd.DataFrame([vars(trace)]),
    ):
        assert torch.equal(fl.states(model, texts, positions=[1, -1], layers=-1)[3], expected)
    read = fl.read(model, [TEXTS[1], trace], [LENS], positions=slice(-2, None), layers=[2])
    assert read.query("text == 1")[
        ["question_id", "sample", "position", "lens"]
    ].values.tolist() == [
        ["q", 3, at, lens] for lens in ("logit", "jacobian") for at in (len(ids) - 2, len(ids) - 1)
    ]
    assert fl.track(model, [], ["the"], "logit").empty and fl.read(model, [], "logit").empty


def test_each_text_may_have_its_own_positions(model):
    table = fl.track(model, TEXTS, "the", "logit", positions=[[2], [], slice(1, 3)], layers=[0])
    assert table[["text", "position"]].values.tolist() == [[0, 2], [2, 1], [2, 2]]


def test_a_trace_is_by_default_read_where_a_run_reads_it(model_folder, tmp_path):
    asked = ["Why?", "What is the capital of France?"]
    study = fl.Study(model=model_folder, questions=asked, lenses="logit", max_new_tokens=90, seed=3)
    results = fl.run(study, tmp_path)
    assert results.traces.sort_values("question_id")["question"].tolist() == asked
    order = ["question_id", "position", "lens", "layer"]
    tables = fl.read(model_folder, results.traces, "logit"), results.readings
    ours, stored = (each.sort_values(order)["top_ids"].map(list).tolist() for each in tables)
    assert ours == stored != []
    assert len(fl.states(model_folder, results.traces, positions=2)[0]) == 4
    # The folder knows the questions from then on, and a longer list adds to them.
    assert len(fl.run(results.study, tmp_path).traces) == 2
    assert len(fl.run(fl.Study(questions=[*asked, "How?"]), tmp_path).traces) == 3
    with pytest.raises(fl.ForelensError, match="came in a list"):
        fl.run(results.study, tmp_path / "other")


def test_loaded_questions_can_be_passed_on(model, model_folder, tmp_path):
    bank = fl.load_questions()
    study = fl.Study(model=model_folder, questions=bank, lenses="logit", limit=4, max_new_tokens=2)
    assert fl.run(study, tmp_path / "bank").traces["kind"].nunique() == 4
    assert [t.question_id for t in fl.generate(model, bank[:2], max_new_tokens=1)] == [
        each.id for each in bank.questions[:2]
    ]
    loose = fl.Question(1, "Why?", answer=5, history=[["system", "Hi."]], extras={"cued": True})
    table = fl.run(replace(study, questions=[loose]), tmp_path / "loose").traces
    assert table[["answer", "system", "cued"]].values.tolist() == [["5", "Hi.", True]]
    last = fl.read(model, bank[:1], "logit", positions=[-1])["position"][0]
    assert last == len(model.chat.prompt_ids(bank[0])) - 1


def test_a_ready_lens_is_loaded_by_its_name():
    assert [fl.load_lens(name).kind for name in ("jacobian", "future")] == ["jacobian", "future"]
    with pytest.raises(fl.ForelensError, match="no ready jacobian lens for some/model"):
        fl.load_lens("jacobian", "some/model")


def test_a_string_gets_a_bos_only_where_the_tokenizer_gives_one():
    tokenizer = sentencepiece_tokenizer()
    model = fl.load_model(tiny_network("llama", tokenizer), tokenizer)
    for text in ("Why not?", "<s>Why not?"):
        assert fl.track(model, text, "the", "output")["token"].tolist().count("<s>") == 1
    assert len(fl.states(model, "Why not?")[0]) == len(tokenizer.encode("Why not?"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"texts": ["Why?", ""]}, "Text 1 is empty"),
        ({"texts": ["Why?", None]}, "Text 1 is None"),
        ({"texts": [[10**6]]}, "not in this model's vocabulary"),
        ({"texts": ["Why? " * 2000]}, "context holds 1,024"),
        ({"texts": pd.DataFrame({"text": ["Why?"]})}, "one column of texts"),
        ({"positions": [50]}, "no position 50"),
        ({"positions": 3}, "A count is for traces alone"),
        ({"layers": [9]}, "layers must be"),
        ({"layers": [1], "lenses": [LENS]}, r"none of these layers. Choose among \[0, 2\]"),
        ({"words": [["a"], ["b"]]}, "2 lists of words and 1 texts"),
        ({"words": [7]}, "list of strings"),
        ({"words": [""]}, "not a word to follow"),
    ],
)
def test_mistakes_get_a_message(model, arguments, message):
    with pytest.raises(fl.ForelensError, match=message):
        fl.track(model, **{"texts": "Why?", "words": "the", "lenses": "logit"} | arguments)


def test_a_word_is_found_where_it_is_written_whole(model):
    chat = model.chat
    ids = chat.encode("Déjà: 17 is not seven, 7. A new york, New Yorker; 東京都")

    def texts(word):
        places = TokenText(ids, chat.vocabulary).written_at(word)
        return [chat.vocabulary.text(ids[at:]).strip()[:5] for at in places]

    assert texts("7") == ["seven", "7. A "]
    assert (texts("New York"), texts("東京"), texts("even")) == (["new y"], ["東京都"], [])


def test_peek_reads_a_raw_text_as_it_stands(model_folder, tmp_path):
    model, page = fl.load_model(model_folder), tmp_path / "peek.html"
    seen = fl.peek(TEXTS[0], model, raw=True, track=["capital", "zyzzyva"], lenses="logit")
    assert list(seen.trace.ids) == model.chat.encode(TEXTS[0])
    tracked = fl.track(model, TEXTS[0], ["capital", "zyzzyva"], "logit", layers=[0, 1, 2])
    assert seen.ranks.query("lens == 'logit'")["rank"].tolist() == tracked["rank"].tolist()
    flags = ("peek", "--raw", TEXTS[0], "--model", model_folder, "--lens", "logit")
    status, out, _ = forelens(*flags, "--track", "zyzzyva", "--out", page)
    assert status == 0 and out.count(TEXTS[0]) == 1 and "by its first token" in out
    assert "leave out temperature" in forelens(*flags, "--temperature", 0).err
