"""Any input gives a result or our own error."""

import io
import json

import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from forelens.errors import ForelensError
from forelens.records import Question
from forelens.textfiles import read_text
from tests.questions.test_grading import is_correct

seeded = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))

NAMES = (
    "question answer id kind choices context messages role content text label title sentences "
    "aliases solution answer_index A B distractor1 0"
)
PIECES = [*NAMES.split(), *",;\t\n\"'[]{}|\\?2 ", "####", r"\boxed{", r"\frac", "/0", "answer is"]
names = st.sampled_from(NAMES.split())
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=25).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 4) | st.floats() | names | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=6,
)
records = st.dictionaries(names, values, max_size=4).map(lambda rest: {"question": "Why?"} | rest)


def check(load, name, content):
    try:
        questions = load(name, content).questions
    except ForelensError as error:
        assert name in str(error)
        return
    assert len({question.id for question in questions}) == len(questions) > 0
    assert all(question.text.strip() and question.id for question in questions)


@seeded
@given(st.sampled_from(["q.csv", "q.tsv", "q.txt", "q.json"]), texts | st.binary())
def test_any_text_or_bytes(load, name, content):
    check(load, name, content)


@seeded
@given(st.lists(names, max_size=4), st.lists(st.lists(names | texts, max_size=5), max_size=3))
def test_any_table(load, header, rows):
    check(load, "q.tsv", "\n".join("\t".join(row) for row in [["question", *header], *rows]))


@seeded
@given(st.lists(records, max_size=3) | values)
def test_any_json(load, document):
    check(load, "q.json", json.dumps(document))


@pytest.fixture(scope="module")
def binary_files():
    book, sheet = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["question"])
    book.active.append(["Why?"])
    book.save(sheet)
    return {"q.xlsx": sheet.getvalue(), "q.parquet": pd.DataFrame({"q": ["Why?"]}).to_parquet()}


@seeded
@given(st.sampled_from(["q.xlsx", "q.parquet"]), st.floats(0, 1), st.binary(min_size=1, max_size=4))
def test_any_damage(load, binary_files, name, where, damage):
    data = binary_files[name]
    start = int(where * len(data))
    check(load, name, data[:start] + damage + data[start + len(damage) :])


@seeded
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_any_utf8_is_read_as_written(tmp_path, text):
    (tmp_path / "c.txt").write_bytes(text.encode())
    assert read_text(tmp_path / "c.txt", 10_000, "corpus").text == text


@seeded
@given(texts, texts, st.lists(texts, max_size=3))
def test_any_reply_is_graded(reply, answer, choices):
    question = Question("1", "?", answer=answer, choices=tuple(choices))
    assert is_correct(reply, question) in (True, False, None)
