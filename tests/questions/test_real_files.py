"""Files as spreadsheets and benchmarks really save them."""

from pathlib import Path

import pytest

from forelens import load_questions
from forelens.errors import InputError, SettingsError
from tests.questions.test_grading import is_correct
from tests.support.command import forelens

SAMPLES = Path(__file__).with_name("samples")


@pytest.mark.parametrize(("name", "encoding"), [("polish", "cp1250"), ("japanese", "cp932")])
def test_a_guessed_encoding_is_right_and_is_shown_with_its_text(name, encoding):
    file = SAMPLES / f"{name}-{encoding}.csv"
    guessed, told = load_questions(file), load_questions(file, encoding=encoding)
    assert guessed.questions == told.questions
    assert guessed.questions[0].text in file.read_text(encoding)
    (note,) = set(guessed.notes) - set(told.notes)
    assert encoding in note and not note.isascii()


def test_an_encoding_that_is_given_is_used_or_refused():
    file = SAMPLES / "polish-cp1250.csv"
    assert "³" in forelens("questions", file, "--encoding", "cp1252").out
    with pytest.raises(InputError, match="line 2 is not utf-8"):
        load_questions(file, encoding="utf-8")
    with pytest.raises(SettingsError, match="encoding must be"):
        load_questions(file, encoding="polish")


@pytest.mark.parametrize(("name", "line"), [("utf8-one-bad-byte", 4), ("shifted-row", 2)])
def test_a_damaged_line_is_named(name, line):
    with pytest.raises(InputError, match=f"line {line} "):
        load_questions(SAMPLES / f"{name}.csv")


@pytest.mark.parametrize(
    ("row", "is_cut"),
    [
        ("What is 1,000 + 5?,1005", True),
        ("If it rains, name what gets wet.,ground", True),
        ("Name the capital of France, Paris,geography", False),
        ("Name Apple's founder, Steve Jobs Jr.,history", False),
        ('"If x is 2, what is x+1?",3', False),
    ],
)
def test_only_a_cut_question_is_refused(tmp_path, row, is_cut):
    (tmp_path / "q.csv").write_text(f"question,answer,kind\n{row}\nWhat is 2+2?,4,m\n")
    assert forelens("questions", tmp_path / "q.csv").status == is_cut


def test_decimal_commas(tmp_path):
    first, second = load_questions(SAMPLES / "decimal-comma.csv").questions
    assert is_correct("6.25", first) and is_correct("1.125", second)
    assert is_correct("1125", second) is False
    (tmp_path / "q.csv").write_text('question,answer\nHow many?,"1,125"\n')
    (thousands,) = load_questions(tmp_path / "q.csv").questions
    assert is_correct("1125", thousands) and not is_correct("1.125", thousands)


def loaded(tmp_path, text):
    (tmp_path / "q.csv").write_text(text)
    return load_questions(tmp_path / "q.csv").questions


@pytest.mark.parametrize(
    "text",
    [
        'question,answer\nWhich?,"2,3"\nHow many?,"1,000"\n',
        "question;answer\nWhich?;2.5\nHow many?;1,000\n",
    ],
)
def test_a_list_or_a_semicolon_makes_no_decimal_of_a_thousand(tmp_path, text):
    _, thousand = loaded(tmp_path, text)
    assert is_correct("1000", thousand) and is_correct("1", thousand) is False


def test_grades_are_no_answers_and_references_no_context(tmp_path):
    rows = "question,solution,correct,article,paragraph\nWhy?,4,yes,x.org/wiki/Four,3\n"
    (question,) = loaded(tmp_path, rows)
    assert (question.text, question.answer) == ("Why?", "4")


def test_initials_are_not_taken_for_the_letters_of_options(tmp_path):
    (question,) = loaded(tmp_path, "question,choices,answer\nWho?,A. Lincoln|B. Obama,B\n")
    assert question.choices == ("A. Lincoln", "B. Obama")


def test_aqua():
    first, second = load_questions(SAMPLES / "aqua.jsonl").questions
    assert "\n\nA. 15\nB. 30\n" in first.text
    assert (first.answer, second.answer) == ("C", "A")


def test_svamp():
    first, _ = load_questions(SAMPLES / "svamp.json").questions
    assert first.text == "A shelf holds 14 jars. Someone takes 5 away.\n\nHow many jars are left?"
    assert is_correct("9", first)
