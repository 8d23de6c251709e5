"""Each family's prompt and thought, with the chat template that its models ship."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forelens.errors import InputError
from forelens.model.chat import ANSWER_ALONE, STEP_BY_STEP, Chat
from forelens.records import Question
from tests.support.tiny_models import (
    CHATML,
    family_tokenizer,
    sentencepiece_tokenizer,
    tiny_tokenizer,
)

QUESTION = Question("q", "Why not?")
QWEN = "<|im_start|>assistant\n"
EMPTY = "<think>\n\n</think>\n\n"
FINAL = "<|channel|>final<|message|>"
HARMONY = f"<|channel|>analysis<|message|>a<|end|><|start|>assistant{FINAL}b<|return|>"
GEMMA = "<|channel>thought\na\n<channel|>b<turn|>"
WRITES_OPENING = "<think>\na\n</think>\n\nb<|im_end|>"
PREFILLED = "a\n</think>\n\nb<|im_end|>"
R1 = "a\n</think>\n\nb<｜end▁of▁sentence｜>"
# Template: family, the prompt's end with thinking and without, and a thought "a" with answer "b".
THINKERS = {
    "qwen3": ("Qwen3 and QwQ", QWEN, QWEN + EMPTY, WRITES_OPENING),
    "qwen3_thinking_2507": ("Qwen3 and QwQ", QWEN + "<think>\n", QWEN + EMPTY, PREFILLED),
    "qwq": ("Qwen3 and QwQ", QWEN + "<think>\n", QWEN + EMPTY, PREFILLED),
    "qwen3_5_think": ("Qwen3.5", QWEN + "<think>\n", QWEN + EMPTY, PREFILLED),
    "qwen3_5_nothink": ("Qwen3.5", QWEN + "<think>\n", QWEN + EMPTY, PREFILLED),
    "qwen3_6": ("Qwen3.5", QWEN + "<think>\n", QWEN + EMPTY, PREFILLED),
    "deepseek_r1_distill": ("R1", "<｜Assistant｜><think>\n", "｜>" + EMPTY, R1),
    "deepseek_r1_distill_v2": ("R1", "<｜Assistant｜>", "｜>" + EMPTY, "<think>\n" + R1),
    "deepseekv3_v5": ("R1", "<｜Assistant｜><think>", "<｜Assistant｜></think>", R1),
    "smollm3": ("SmolLM3", QWEN, QWEN + "<think>\n\n</think>\n", WRITES_OPENING),
    "gptoss": ("gpt-oss", "<|start|>assistant", "<|start|>assistant" + FINAL, HARMONY),
    "gemma4_v5": ("Gemma 4", "<|turn>model\n", "<|turn>model\n", GEMMA),
    "gemma4_v10": ("Gemma 4", "<|turn>model\n", "model\n<|channel>thought\n<channel|>", GEMMA),
}
PROMPTED = ["qwen3_instruct_2507", "qwen3_instruct_2507_v2", "qwen2_5", "gemma3", "smollm2"]


@cache
def chat_of(template):
    if template == "qwq":  # trl has no copy. It is ChatML, with the thought opened.
        opened = CHATML.replace("assistant\n", "assistant\n<think>\n")
        return Chat(tiny_tokenizer(opened), context=None)
    return Chat(family_tokenizer(template), context=None)


def prompt(chat, thinking=True, question=QUESTION):
    return chat.vocabulary.text(chat.prompt_ids(question, thinking))


def parts(chat, output, question=QUESTION, thinking=True):
    """The thought and the answer that are found in `output`."""
    ids = chat.encode(output)
    ending = "stop" if ids[-1] in chat.stop_ids else "length"
    trace = chat.trace(question, 0, chat.prompt_ids(question, thinking), ids, ending, thinking)
    thought = chat.vocabulary.text(trace.ids[trace.thought_start : trace.thought_end]).strip()
    if trace.answer_start is None:
        return thought, None
    answer = chat.vocabulary.text(trace.ids[trace.answer_start :], keep_special=False)
    return thought, answer.strip()


@pytest.mark.parametrize("template", THINKERS)
def test_thinking_is_turned_on_and_off(template):
    chat, (family, on, off, _) = chat_of(template), THINKERS[template]
    assert (chat.convention.family, chat.reasoning) == (family, "native")
    assert prompt(chat).endswith(on)
    assert prompt(chat, thinking=False).endswith(off)
    assert prompt(chat) != prompt(chat, thinking=False)
    assert STEP_BY_STEP not in prompt(chat)
    assert parts(chat, "b", thinking=False) == ("", "b")


@pytest.mark.parametrize("template", THINKERS)
def test_the_thought_is_found_whatever_markers_the_question_holds(template):
    chat, output = chat_of(template), THINKERS[template][-1]
    assert chat.encode(output)[-1] in chat.stop_ids
    assert parts(chat, output) == ("a", "b")
    for marker in (chat.convention.opening, chat.convention.closing):
        assert parts(chat, output, Question("q", f"What is {marker}")) == ("a", "b")
    assert parts(chat, output.partition(chat.convention.closing)[0]) == ("a", None)


@pytest.mark.parametrize("template", PROMPTED)
def test_a_model_with_no_thinking_mode_is_asked_to_reason(template):
    chat = chat_of(template)
    assert chat.reasoning == "prompted"
    assert f"Why not?\n\n{STEP_BY_STEP}" in prompt(chat)
    assert f"Why not?\n\n{ANSWER_ALONE}" in prompt(chat, thinking=False)
    stop = "<end_of_turn>" if template == "gemma3" else "<|im_end|>"
    assert parts(chat, f"a, so b{stop}") == ("a, so b", "a, so b")
    assert parts(chat, "a, so") == ("a, so", None)


@pytest.mark.parametrize("template", [*THINKERS, *PROMPTED])
def test_the_users_last_turn_is_recovered_from_a_prompt(template):
    history = (("system", "Be brief."), ("user", "Hello"), ("assistant", "Hi"))
    question = Question("q", "Is 1 < 2 > 0?\n\nA. <b>yes</b>", history=history)
    chat = chat_of(template)
    assert chat.user_turn(chat.turn_ids(question)) == question.text


@pytest.mark.parametrize(
    ("template", "output", "expected"),
    [
        ("qwen3", "<think>\n\n</think>\n\nb<|im_end|>", ("", "b")),
        ("qwen3", "b<|im_end|>", ("", "b")),
        ("qwen3", "<think>a<|endoftext|>", ("a", None)),
        ("qwen3", "<think>a</think>b</think>c", ("a", "c")),
        ("gptoss", f"{FINAL}b<|return|>", ("", "b")),
        ("gptoss", "<|channel|>analysis<|message|>a<|end|><|start|>assistant", ("a", None)),
    ],
)
def test_empty_absent_and_unfinished_thoughts(template, output, expected):
    assert parts(chat_of(template), output) == expected


def test_the_end_of_a_gpt_oss_thought_does_not_stop_it():
    chat = chat_of("gptoss")
    assert {chat.vocabulary.label(token) for token in chat.stop_ids} == {"<|return|>", "<|call|>"}


@pytest.mark.parametrize(
    ("template", "date"),
    [("gptoss", "2026-01-01"), ("smollm3", "01 January 2026"), ("llama3_2", "01 Jan 2026")],
)
def test_the_date_in_a_prompt_is_pinned(template, date):
    assert date in prompt(chat_of(template))


@pytest.mark.parametrize(
    ("template", "count"),
    [("deepseek_r1_distill", 1), ("gemma3", 1), ("gemma4_v5", 1), ("qwen3", 0), ("gptoss", 0)],
)
def test_a_prompt_starts_with_the_bos_that_its_template_writes(template, count):
    tokenizer = family_tokenizer(template)
    tokenizer.add_bos_token = tokenizer.bos_token is not None
    ids = Chat(tokenizer, context=None).prompt_ids(QUESTION)
    assert ids.count(tokenizer.bos_token_id) == ids[:1].count(tokenizer.bos_token_id) == count


def test_a_base_model_gets_one_bos_in_prompts_as_in_fitting():
    chat = Chat(sentencepiece_tokenizer(template=None), context=None)
    assert prompt(chat) == f"<s> Question: Why not?\n\n{STEP_BY_STEP}\nAnswer:"
    assert chat.vocabulary.text(chat.encode_document("Why")) == "<s> Why"


@pytest.mark.parametrize("make", [tiny_tokenizer, sentencepiece_tokenizer])
def test_markers_of_another_family_may_span_several_tokens(make):
    chat = Chat(make(), context=None, markers=("[THINK]", "[/THINK]"))
    assert chat.reasoning == "native"
    assert len(chat.encode("[/THINK]")) > 1
    assert parts(chat, "[THINK] the cat [/THINK] b") == ("the cat", "b")
    assert prompt(chat, thinking=False).endswith("assistant\n[THINK]\n\n[/THINK]\n\n")


def test_a_question_longer_than_the_context_is_refused_and_never_cut():
    tokenizer = tiny_tokenizer()
    tokenizer.model_max_length = 1024
    with pytest.raises(InputError, match=r"Question long takes 1,1\d\d tokens.* holds 1,024"):
        Chat(tokenizer, context=1024).prompt_ids(Question("long", " the" * 1100))


def test_turns_that_a_template_refuses_are_named():
    with pytest.raises(InputError, match=r"refuses question q: .*must alternate"):
        prompt(chat_of("gemma3"), question=Question("q", "Why?", history=(("user", "Hi"),)))


@pytest.mark.parametrize("template", ["qwen3", "qwq", "gptoss", "gemma4_v5", "gemma3"])
@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(data=st.data(), ending=st.sampled_from(["stop", "length"]))
def test_any_output_has_a_thought_within_it_and_before_its_answer(template, data, ending):
    chat = chat_of(template)
    convention, controls = chat.convention, sorted(chat.vocabulary.special)
    markers = (convention.opening, convention.closing, convention.before_answer)
    token = st.sampled_from(controls) | st.integers(0, len(chat.vocabulary) - 1)
    runs = st.lists(token, max_size=3) | st.sampled_from(markers).map(chat.encode)
    output = [token for run in data.draw(st.lists(runs, max_size=6)) for token in run]
    trace = chat.trace(QUESTION, 0, chat.prompt_ids(QUESTION), output, ending)

    assert list(trace.output_ids) == output
    last = len(trace.ids) - (bool(output) and output[-1] in chat.stop_ids)
    assert len(trace.prompt_ids) <= trace.thought_start <= trace.thought_end <= last
    if chat.reasoning == "native":
        thought = trace.ids[trace.thought_start : trace.thought_end]
        assert convention.closing not in chat.vocabulary.text(thought)
        assert trace.answer_start is None or trace.thought_end <= trace.answer_start <= last
