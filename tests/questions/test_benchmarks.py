"""Invented questions, in the shapes in which well-known benchmarks are published."""

import io
import json

import pandas as pd
import pytest

from forelens.errors import InputError
from forelens.questions.question_set import load_questions
from tests.questions.test_grading import is_correct

CITIES = ["Oslo", "Rome", "Paris", "None"]
LETTERED = "Which?\n\nA. Oslo\nB. Rome\nC. Paris\nD. None"


def parquet(records):
    buffer = io.BytesIO()
    pd.DataFrame(records).to_parquet(buffer)
    return buffer.getvalue()


def test_gsm8k_is_read_as_published(public_data):
    path = public_data / "gsm8k-200.jsonl"
    records = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    questions = load_questions(path).questions
    assert [q.text for q in questions] == [record["question"].strip() for record in records]
    assert all(q.answer.isdigit() for q in questions)
    assert all(is_correct(r["answer"], q) for r, q in zip(records, questions, strict=True))


@pytest.mark.parametrize(
    ("record", "answer", "aliases"),
    [
        ({"question": "Which?", "answer": "2 * 540\n#### 1,080"}, "1080", ()),
        ({"ID": "I-1", "Problem": "Which?", "Answer": "025", "Solution": "So 25."}, "025", ()),
        ({"problem": 7, "question": "Which?", "answer": r"336^\circ"}, "336", ()),
        ({"problem": "Which?", "solution": r"\boxed{1}, \boxed{\frac{1}{2}}"}, r"\frac{1}{2}", ()),
        ({"problem": "Which?", "solution": r"\boxed{1}", "answer": "2"}, "2", ()),
        ({"problem": "Which?", "solution": "A long proof. " * 9}, None, ()),
        ({"question": "Which?", "answer": {"value": "UK", "aliases": ["GB"]}}, "UK", ("GB",)),
        ({"question": "Which?", "answer": ["UK", "GB"]}, "UK", ("GB",)),
        ({"question": "Which?", "answer": 0}, "0", ()),
        ({"question": "Which?", "answer": False}, "false", ()),
    ],
)
def test_answer_is_found_and_kept_out_of_the_prompt(load, record, answer, aliases):
    for name, content in (("q.jsonl", [record]), ("q.parquet", parquet([record]))):
        (question,) = load(name, content).questions
        assert (question.text, question.answer, question.aliases) == ("Which?", answer, aliases)


@pytest.mark.parametrize(
    "record",
    [
        {"question": "Which?", "subject": "maps", "choices": CITIES, "answer": 2},
        {
            "question": "Which?",
            "options": CITIES,
            "answer": "C",
            "answer_index": 2,
            "cot_content": "C",
        },
        {"question": "Which?", "options": CITIES, "answer_index": 2},
        {"question": "Which?", "options": CITIES, "answer": "paris"},
        {
            "question": "Which?",
            "choices": {"text": CITIES, "label": list("1234")},
            "answerKey": "3",
        },
        {"question": "Which?", "choices": dict(zip("ABCD", CITIES, strict=True)), "answer": "(c)"},
        {
            "question": {
                "stem": "Which?",
                "choices": [{"text": t, "label": n} for n, t in zip("1234", CITIES, strict=True)],
            },
            "answerKey": "3",
        },
    ],
)
def test_options_are_lettered_and_the_answer_is_a_letter(load, record):
    for name, content in (("q.jsonl", [record]), ("q.parquet", parquet([record]))):
        (question,) = load(name, content).questions
        assert (question.text, question.answer) == (LETTERED, "C")
        assert question.choices == tuple(CITIES)


@pytest.mark.parametrize(
    "text",
    [
        "Which?,Oslo,Rome,Paris,None,C\n",
        "Q,Option A,Option B,Option C,Option D,Option E,Answer\nWhich?,Oslo,Rome,Paris,None,,C",
        "question,choices,answer\nWhich?,['Oslo' 'Rome' 'Paris' 'None'],2\n",
        "question,choices,answer\nWhich?,Oslo | Rome | Paris | None,Paris\n",
        "question,option1,option2,option3,option4,answer\nWhich?,Oslo,Rome,Paris,None,3\n",
    ],
)
def test_options_in_a_csv(load, text):
    (question,) = load("q.csv", text).questions
    assert (question.text, question.answer) == (LETTERED, "C")


@pytest.mark.parametrize(
    ("answers", "letters"), [([2, 1], "CB"), (["2", "1"], "BA"), ([4, 1], "DA")]
)
def test_one_reading_of_numbers_holds_for_a_whole_file(load, answers, letters):
    records = [{"question": "?", "choices": list("1234"), "answer": answer} for answer in answers]
    assert "".join(q.answer for q in load("q.jsonl", records).questions) == letters


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"answer": "B", "answer_index": 2}, "line 1.*disagree"),
        ({"answer": "F"}, "line 1.*'F' is none of the options"),
        ({"answer_index": 4}, "line 1.*'4'"),
    ],
)
def test_answer_that_fits_no_option_is_refused(load, fields, message):
    with pytest.raises(InputError, match=message):
        load("q.jsonl", [{"question": "Which?", "options": CITIES} | fields])


def test_gpqa_options_are_shuffled_by_the_question_alone(load):
    header = "Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,Incorrect Answer 3\n"
    lines = [f"Case {number}?,right,x,y,z\n" for number in range(30)]
    questions = load("q.csv", header + "".join(lines)).questions
    assert {q.answer for q in questions} == set("ABCD")
    assert all(f"{q.answer}. right" in q.text for q in questions)
    assert load("q.csv", header + lines[-1]).questions[0].text == questions[-1].text


def test_hotpotqa_gives_one_prompt_from_json_and_parquet(load):
    asked = {"question": "Same?", "answer": "yes"}
    pairs = [["Ann", ["She sings.", " She skis."]], ["Bo", ["He sings."]]]
    lists = {"title": ["Ann", "Bo"], "sentences": [pair[1] for pair in pairs]}
    document = json.dumps([asked | {"_id": "x", "context": pairs}])
    loaded = load("q.json", document)
    (question,) = loaded.questions
    assert question.text == "Ann: She sings. She skis.\n\nBo: He sings.\n\nSame?"
    assert (question.id, question.answer) == ("x", "yes")
    assert any("context is shown" in note for note in loaded.notes)
    assert load("q.parquet", parquet([asked | {"id": "x", "context": lists}])).questions == [
        question
    ]
    assert load("q.json", document, columns={"context": "none"}).questions[0].text == "Same?"


@pytest.mark.parametrize("column", ["messages", "prompt"])
def test_chat_keeps_earlier_turns_and_hides_the_final_reply(load, column):
    turns = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "2 + 2?"}]},
        {"role": "assistant", "content": "4"},
    ]
    loaded = load("q.jsonl", [{column: turns, "reward_model": {"ground_truth": "4"}}])
    (question,) = loaded.questions
    assert (question.text, question.answer) == ("2 + 2?", "4")
    assert question.history == (("system", "Be brief."),)
    assert "Turns after the user's last one left out: 1 (line 1)." in loaded.notes
