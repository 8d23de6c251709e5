"""Traces from vLLM, chat servers and other runs."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import forelens as fl
from forelens.errors import ForelensError, InputError, RunError
from forelens.model.chat import Chat
from forelens.questions.grading import reply_of
from forelens.questions.question_set import QuestionSet
from forelens.records import Question
from forelens.store import tables
from forelens.store.folder import RunFolder
from forelens.traces.importing import import_traces
from tests.support.command import forelens
from tests.support.tiny_models import (
    family_tokenizer,
    save_tiny_model,
    sentencepiece_tokenizer,
    tiny_tokenizer,
)

ASKED, THOUGHT, ANSWER = "What is the capital of Peru?", "Peru is in the Andes. 中文", "Lima"
USER = [{"role": "user", "content": ASKED}]
PROMPT = f"<|im_start|>user\n{ASKED}<|im_end|>\n<|im_start|>assistant\n"
OUTPUT = f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}"
PARSED = {"role": "assistant", "content": f"\n\n{ANSWER}", "reasoning": f"\n{THOUGHT}\n"}
PROMPT_IDS, OUTPUT_IDS = (tiny_tokenizer().encode(t) for t in (PROMPT, f"{OUTPUT}<|im_end|>"))


@cache
def chat_of(template="qwen3"):
    return Chat(family_tokenizer(template), context=1024)


@pytest.fixture
def write(tmp_path):
    def write(records, name="traces.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        return str(tmp_path / name)

    return write


def file_of(questions, mapping=("id",)):
    return QuestionSet(questions, dict.fromkeys(mapping, "column"), [])


def offline(prompt=PROMPT, prompt_token_ids=PROMPT_IDS, **output):
    output = {"index": 0, "text": OUTPUT, "token_ids": OUTPUT_IDS, "finish_reason": "stop"} | output
    prompts = {"prompt": prompt, "prompt_token_ids": prompt_token_ids}
    return prompts | {"request_id": "0", "finished": True, "outputs": [output]}


def chat_body(message=PARSED, *, ids=False, finish_reason="stop"):
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "prompt_token_ids": PROMPT_IDS if ids else None,
        "choices": [choice | {"token_ids": OUTPUT_IDS if ids else None}],
    }


def batch_input(key, **body):
    return {"custom_id": key, "method": "POST", "url": "/v1/x", "body": body or {"messages": USER}}


def batch_output(key, body):
    response = {"status_code": 200, "request_id": "r", "body": body}
    return {"id": "vllm-1", "custom_id": key, "response": response, "error": None}


def exchange(asked=ASKED, **fields):
    return {"messages": [{"role": "user", "content": asked}, PARSED]} | fields


def parts(trace, chat):
    text = chat.vocabulary.text
    thought = text(trace.ids[trace.thought_start : trace.thought_end]).strip()
    if trace.answer_start is None:
        return thought, None
    return thought, text(trace.ids[trace.answer_start :], keep_special=False).strip()


COMPLETION = {"text": OUTPUT, "token_ids": OUTPUT_IDS, "prompt_token_ids": PROMPT_IDS}
WITH_IDS = {
    "offline": [offline()],
    "offline, in an array": [[offline()]],
    "flat": [COMPLETION],
    "chat body": [chat_body(ids=True)],
    "chat body with no parser": [chat_body({"content": OUTPUT}, ids=True)],
    "completion body": [{"object": "text_completion", "id": "c", "choices": [COMPLETION]}],
    "batch output alone": [batch_output("a", chat_body(ids=True))],
}
AS_TEXT = {
    "offline": [offline(prompt_token_ids=None, token_ids=None)],
    "offline, with prompt ids": [offline(token_ids=None)],
    "flat": [{"prompt": PROMPT, "generated_text": OUTPUT}],
    "flat, with messages": [{"prompt": USER, "response": OUTPUT}],
    "echoed": [{"prompt": PROMPT, "outputs": [PROMPT + OUTPUT]}],
    "chat body with prompt text": [chat_body() | {"prompt_text": PROMPT}],
    "batch with its input": [batch_output("a", chat_body()), batch_input("a")],
    "inline tags": [{"messages": [*USER, {"role": "assistant", "content": OUTPUT}]}],
    "parts": [{"messages": [*USER, PARSED | {"content": [{"type": "text", "text": ANSWER}]}]}],
    **{
        name: [{"messages": [*USER, {"role": "assistant", "content": ANSWER, name: THOUGHT}]}]
        for name in ("reasoning", "reasoning_content", "thinking")
    },
}


@pytest.mark.parametrize("shape", WITH_IDS)
def test_ids_are_used_as_they_are(write, shape):
    found = import_traces([write(WITH_IDS[shape])], chat_of())
    (question,), (trace,) = found.questions, found.traces
    assert (question.text, question.id, found.notes) == (ASKED, trace.question_id, [])
    assert (list(trace.ids), trace.retokenised) == (PROMPT_IDS + OUTPUT_IDS, False)
    assert parts(trace, chat_of()) == (THOUGHT, ANSWER)


@pytest.mark.parametrize("shape", AS_TEXT)
def test_text_is_tokenised_as_the_model_wrote_it_and_marked(write, shape):
    found = import_traces([write(AS_TEXT[shape])], chat_of())
    (question,), (trace,) = found.questions, found.traces
    assert (question.text, found.notes) == (ASKED, [])
    assert (list(trace.ids), trace.retokenised) == (PROMPT_IDS + OUTPUT_IDS[:-1], True)
    assert parts(trace, chat_of()) == (THOUGHT, ANSWER)


def test_ids_that_the_tokenizer_would_merge_stay_apart(write):
    chat = chat_of()
    apart = chat.encode(" t") + chat.encode("he")
    assert len(chat.encode(" the")) == 1
    (trace,) = import_traces([write([offline(text=" the", token_ids=apart)])], chat).traces
    assert list(trace.output_ids) == apart


def test_text_that_a_server_cut_or_stripped_still_matches_its_ids(write):
    chat = chat_of("gptoss")
    ids = chat.encode(chat.convention.written("a", "中文"))[:-1]
    record = {"prompt": "Why?", "text": "analysisaassistantfinal中\ufffd", "token_ids": ids}
    (trace,) = import_traces([write([record])], chat).traces
    assert parts(trace, chat)[0] == "a"


@pytest.mark.parametrize(
    "record",
    [
        offline(token_ids=sentencepiece_tokenizer().encode(OUTPUT)),
        offline(prompt_token_ids=[token // 2 for token in PROMPT_IDS]),
        offline(text=None, token_ids=[151_668]),
        offline(text=None, token_ids=[-1]),
        chat_body(PARSED | {"reasoning": "Another thought"}, ids=True),
        {"messages": [{"role": "user", "content": "Who?"}], "choices": [COMPLETION]},
    ],
)
def test_another_tokenizers_ids_are_refused(write, record):
    with pytest.raises(InputError, match=r"line 2 was not written with this model's tokenizer"):
        import_traces([write([offline(), record])], chat_of())


def test_ids_with_no_text_are_counted_as_unchecked(write):
    records = [batch_input("a", prompt=PROMPT_IDS), batch_output("a", {"token_ids": OUTPUT_IDS})]
    found = import_traces([write(records)], chat_of())
    assert list(found.traces[0].ids) == PROMPT_IDS + OUTPUT_IDS
    assert found.notes == [
        "Traces whose ids came with no text to check them against: 1 (traces.jsonl, line 2)."
    ]


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        ("qwen3", f"assistant\n{OUTPUT}"),
        ("qwen3_5_think", f"assistant\n{OUTPUT}"),
        ("smollm3", f"assistant\n{OUTPUT}"),
        ("deepseek_r1_distill", f"<｜Assistant｜>{OUTPUT}"),
        ("deepseek_r1_distill_v2", f"<｜Assistant｜>{OUTPUT}"),
        ("gemma4_v5", f"model\n<|channel>thought\n{THOUGHT}\n<channel|>{ANSWER}"),
        (
            "gptoss",
            f"<|start|>assistant<|channel|>analysis<|message|>{THOUGHT}<|end|>"
            f"<|start|>assistant<|channel|>final<|message|>{ANSWER}",
        ),
    ],
)
def test_a_thought_goes_back_between_its_familys_markers(write, template, ending):
    chat, closed_only = chat_of(template), OUTPUT.removeprefix("<think>\n")
    bodies = [
        *map(chat_body, (PARSED, {"content": OUTPUT}, {"content": closed_only})),
        chat_body({"content": None, "reasoning": THOUGHT}, finish_reason="length"),
        chat_body({"content": ANSWER}),
    ]
    found = import_traces([write([body | {"messages": USER} for body in bodies])], chat)
    *whole, cut, thoughtless = found.traces
    for trace in whole:
        assert chat.vocabulary.text(trace.ids).endswith(ending)
        assert parts(trace, chat) == (THOUGHT, ANSWER)
    assert (parts(cut, chat), cut.cut_off) == ((THOUGHT, None), True)
    assert parts(thoughtless, chat) == ("", ANSWER)
    assert found.notes[0].startswith("Replies with no thought, or whose markers were dropped: 1")


def test_a_request_with_thinking_off_is_rendered_so(write):
    sent = batch_input("a", messages=USER, chat_template_kwargs={"enable_thinking": False})
    file = write([sent, batch_output("a", chat_body({"content": ANSWER}))])
    (trace,) = import_traces([file], chat_of("qwen3_5_think")).traces
    assert chat_of().vocabulary.text(trace.ids) == f"{PROMPT}<think>\n\n</think>\n\n{ANSWER}"


def test_a_model_with_no_thinking_mode_reads_the_whole_reply_after_the_prompt_as_it_was(write):
    chat = Chat(tiny_tokenizer(), context=None)
    found = import_traces([write([exchange()])], chat)
    assert list(found.traces[0].prompt_ids) == PROMPT_IDS
    assert parts(found.traces[0], chat)[0].split() == [*THOUGHT.split(), ANSWER]
    assert "no --markers are set: 1" in found.notes[0]


@pytest.mark.parametrize("prompt", ["Why?", "<s>Why?"])
def test_a_prompt_given_as_text_gets_one_bos(write, prompt):
    chat = Chat(sentencepiece_tokenizer(), context=None)
    (trace,) = import_traces([write([{"prompt": prompt, "text": "So."}])], chat).traces
    assert trace.ids.count(trace.ids[0]) == 1
    assert trace.ids[0] == chat.tokenizer.bos_token_id


def test_completions_of_one_prompt_are_samples_of_one_question(write):
    twice = offline()
    twice["outputs"] *= 2
    first = write([twice, exchange("Why?", id="x"), offline()])
    second = write([exchange("Why?", id="y"), exchange("How?", id="x")], "more.jsonl")
    found = import_traces([first, second, first], chat_of())
    assert [q.id for q in found.questions] == ["1", "x", "x#2"]
    keys = [trace.key for trace in found.traces]
    assert keys == [("1", 0), ("1", 1), ("x", 0), ("1", 2), ("x", 1), ("x#2", 0)]


def test_a_request_of_several_prompts_gives_each_its_completions(write):
    choices = [{"index": index, "text": OUTPUT} for index in (3, 0, 1, 2)]
    sent = batch_input("a", prompt=["Why?", "How?"], n=2)
    found = import_traces([write([sent, batch_output("a", {"choices": choices})])], chat_of())
    text_of = {question.id: question.text for question in found.questions}
    assert [text_of[t.question_id] for t in found.traces] == ["How?", "Why?", "Why?", "How?"]


def test_everything_that_is_left_out_is_counted(write):
    requests = write(map(batch_input, "abcdef"), "in.jsonl")
    outputs = [
        batch_output("a", chat_body() | {"model": "Qwen/Qwen3-8B"}),
        {"custom_id": "b", "response": None, "error": {"message": "out of memory"}},
        {"custom_id": "c", "response": {"status_code": 400, "body": None}, "error": None},
        batch_output("d", None),
        batch_output("e", chat_body(finish_reason="abort")),
        offline() | {"finished": False},
        batch_output("z", chat_body()),
        {"messages": USER},
    ]
    found = import_traces([write(outputs, "out.jsonl"), requests], chat_of())
    assert [trace.key for trace in found.traces] == [("a", 0)]
    assert [note.partition(" (")[0] for note in found.notes] == [
        "Traces were written by the model Qwen/Qwen3-8B.",
        "Failed requests left out: 5",
        "Records with no reply left out: 1",
        "Requests with no output line: 1",
        "Replies left out as their prompt is unknown: 1",
    ]


def test_a_question_file_supplies_kinds_answers_and_missing_prompts(write):
    given = [
        Question("1", "What is 2 + 2", "sum", "4"),
        Question("2", ASKED, "fact", "Lima"),
        Question("3", "Who wrote Emma?", "fact", "Austen"),
        Question("4", "Which is red?\n\nA. Mars\nB. Venus", "choice", "A"),
        Question("5", "Never asked"),
    ]
    records = [
        batch_output("3", chat_body()),
        exchange("Be careful.\nWhat is  2 + 2, do you think?", id=0),
        offline() | {"id": 1},
        exchange("Which is red? (A) Mars (B) Venus", id=4),
        exchange("What is 2 + 22"),
    ]
    found = import_traces([write(records)], chat_of(), file_of(given))
    assert found.questions == [*given[:4], Question("5#2", "What is 2 + 22")]
    assert [(t.question_id, t.kind) for t in found.traces[:4]] == [
        (given[index].id, given[index].kind) for index in (2, 0, 1, 3)
    ]
    assert list(found.traces[0].prompt_ids) == chat_of().prompt_ids(given[2])
    for counted in ("rebuilt from the question file", "other wording", "ungraded", "left out"):
        assert any(f"{counted}: 1 (" in note for note in found.notes)


def test_a_batch_numbered_from_0_is_not_joined_to_questions_numbered_from_1(write):
    file = write(batch_output(key, chat_body()) for key in "10")
    with pytest.raises(InputError, match="counts questions from 0"):
        import_traces([file], chat_of(), file_of([Question("1", "Why?"), Question("2", "How?")]))


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([], "Found no usable trace"),
        ([batch_output("a", chat_body())], "prompt is unknown: 1.*input file as another --traces"),
        ([batch_input("a")], "needs its output file"),
        ([batch_input("a"), batch_input("a", prompt="Why?")], "line 2: the custom_id a names two"),
        ([{"question": ASKED}], "line 1: found no `outputs`"),
        ([offline(token_ids="[1, 2]")], "where token ids belong"),
        ([offline(text=["a"])], "where text belongs"),
        ([offline(text="\ud83d")], "half of a Unicode character"),
        ([exchange([{"type": "image_url", "image_url": {}}])], "images and tool calls"),
        ([{"messages": [*USER, PARSED, PARSED]}], "not the user's"),
        ([exchange(" the" * 1100)], r"line 1 takes 1,1\d\d tokens.*context holds 1,024"),
    ],
)
def test_what_cant_be_read_is_refused_with_its_place(write, records, message):
    with pytest.raises(InputError, match=message):
        import_traces([write(records)], chat_of())


@pytest.fixture(scope="module")
def first_run(model_folder, tmp_path_factory):
    study = fl.Study(model=model_folder, lenses=["logit"], limit=8, samples=2, max_new_tokens=60)
    return fl.run(study, tmp_path_factory.mktemp("first") / "run")


def test_another_run_gives_the_same_halves_and_scores_without_thinking(first_run, tmp_path):
    again = fl.run(replace(first_run.study, traces=[first_run.path], samples=1), tmp_path / "run")
    first, second = RunFolder(first_run.path), RunFolder(again.path)
    assert second.read_questions() == first.read_questions()
    assert second.read_traces() == first.read_traces()
    pd.testing.assert_frame_equal(again.scores, first_run.scores)


def test_a_folder_must_be_a_run_of_the_same_tokenizer(first_run, tmp_path):
    with pytest.raises(InputError, match=r"another tokenizer.*--model \S+tiny-qwen3"):
        import_traces([str(first_run.path)], chat_of("gptoss"))
    with pytest.raises(RunError, match="not a forelens run"):
        import_traces([str(tmp_path)], chat_of())


def test_the_command_reads_a_batch_and_grades_it_by_the_question_file(write, tmp_path):
    model = save_tiny_model(tmp_path / "model", tokenizer=family_tokenizer("qwen3"))
    asked = fl.load_questions().questions[:8]
    thoughts = [" ".join([question.text] * 8) for question in asked]
    outputs = [
        batch_output(q.id, chat_body({"content": q.answer, "reasoning": thought}))
        for q, thought in zip(asked, thoughts, strict=True)
    ]
    rows = [{"id": q.id, "question": q.text, "answer": q.answer} for q in asked]
    status, _, err = forelens(
        *("run", write(rows, "questions.jsonl"), "--model", model, "--lens", "logit"),
        *("--traces", write([*outputs, batch_output("x", None)]), "--out", tmp_path / "run"),
    )
    assert status == 0, err
    assert "Failed requests left out: 1" in err
    counts = fl.Results.load(tmp_path / "run").scorecard.counts
    assert counts["traces re-tokenised"] == counts["traces correct"] == 8


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 800)
    | st.floats()
    | st.text(max_size=4)
    | st.sampled_from(["user", "assistant", "length", "</think>", "\udc00", PROMPT, 2**70]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "text", "body"]), inner, max_size=3)
    ),
    max_leaves=5,
)
VALID = [records for shapes in (WITH_IDS, AS_TEXT) for records in shapes.values()]


def slots(value):
    """Every (container, key) within a JSON value."""
    if isinstance(value, dict | list):
        for key in list(value if isinstance(value, dict) else range(len(value))[:3]):
            yield value, key
            yield from slots(value[key])


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=400,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data(), template=st.sampled_from(["qwen3", "qwen3_5_think", "gemma3"]))
def test_any_damage_to_a_file_gives_storable_traces_or_our_own_error(write, data, template):
    records = json.loads(json.dumps(data.draw(st.sampled_from(VALID))))
    for _ in range(data.draw(st.integers(1, 2))):
        container, key = data.draw(st.sampled_from(list(slots(records))))
        container[key] = data.draw(JSON)
    questions = data.draw(st.sampled_from([None, file_of([Question("a", ASKED)])]))
    try:
        found = import_traces([write(records)], chat_of(template), questions)
    except ForelensError as error:
        assert "traces.jsonl" in str(error)
        return
    assert len({trace.key for trace in found.traces}) == len(found.traces)
    assert {trace.question_id for trace in found.traces} == {q.id for q in found.questions}
    assert all(t.prompt_ids and t.thought_end <= len(t.ids) for t in found.traces)
    assert tables.to_records(tables.to_table(found.traces, tables.TRACES), fl.Trace) == found.traces
    assert len(tables.to_table(found.questions, tables.QUESTIONS)) == len(found.questions)


def sample(name, template="qwen3"):
    chat = chat_of(template)
    (trace,) = import_traces([str(Path(__file__).with_name("samples") / name)], chat).traces
    return chat.vocabulary.text(trace.prompt_ids), reply_of(trace, chat.vocabulary)


def test_a_requests_options_reach_the_template(write):
    assert "Reasoning: high" in sample("effort.jsonl", "gptoss")[0]
    record = exchange(chat_template_kwargs={"model_identity": "You are Ada."})
    (trace,) = import_traces([write([record])], chat_of("gptoss")).traces
    assert "You are Ada." in chat_of("gptoss").vocabulary.text(trace.prompt_ids)


def test_a_reply_that_was_begun_for_the_model_is_read():
    prompt, reply = sample("prefill-batch.jsonl")
    assert prompt.endswith("<think>\nFirst,") and reply == "42"


@pytest.mark.parametrize(
    ("name", "reply"), [("second-close", "It is 42."), ("traces-with-options", "B")]
)
def test_only_the_reply_is_graded(name, reply):
    assert sample(f"{name}.jsonl")[1] == reply


@pytest.mark.parametrize("reason", ["length", "repetition"])
@pytest.mark.parametrize("begun", ["", "<think>\nOkay, so"])
def test_a_thought_that_did_not_stop_is_cut_off(write, begun, reason):
    text = " it is Lima." if begun else "<think>\nIt is Lima."
    record = {"prompt": PROMPT + begun, "text": text, "finish_reason": reason}
    assert import_traces([write([record])], chat_of()).traces[0].cut_off


def test_a_marker_in_the_question_opens_no_thought():
    chat = chat_of()
    assert not chat.opens_thought(chat.prompt_ids(Question("1", "What does <think> mean?")))


def test_a_padding_id_costs_its_own_trace_alone(write):
    chat = Chat(family_tokenizer("qwen3"), context=1024, head_rows=768)
    found = import_traces([write([offline(), offline(token_ids=[*OUTPUT_IDS, 767])])], chat)
    assert len(found.traces) == 1
    assert "padding row of the head: 1" in " ".join(found.notes)


def test_ids_end_where_the_text_does(write):
    ids = tiny_tokenizer().encode(f"{OUTPUT}\nQuestion: The answer is Paris")
    (trace,) = import_traces([write([offline(token_ids=ids)])], chat_of()).traces
    assert reply_of(trace, chat_of().vocabulary) == ANSWER


def test_a_row_number_is_no_id(write):
    file = file_of([Question("1", "What is the capital of France?", answer="Paris")], mapping=())
    found = import_traces([write([exchange("Who wrote Hamlet?", id=1)])], chat_of(), file)
    assert [(each.text, each.answer) for each in found.questions] == [("Who wrote Hamlet?", None)]
