import json
import re
from collections import Counter
from fractions import Fraction

from forelens.questions.question_set import BANK, load_questions
from tests.questions.test_grading import is_correct, matches

QUESTIONS = load_questions().questions


def words(text):
    return re.findall(r"\w+", text.lower())


def phrases(text, length=7):
    tokens = words(text)
    return {tuple(tokens[start : start + length]) for start in range(len(tokens) - length + 1)}


def test_bank_has_fifty_distinct_questions_of_each_kind():
    kinds = Counter(question.kind for question in QUESTIONS)
    assert kinds == dict.fromkeys(["factual", "multi-hop", "analogy", "arithmetic"], 50)
    assert len({question.text for question in QUESTIONS}) == 200
    assert load_questions().notes == []


def test_arithmetic_answers_follow_from_their_expressions():
    rows = [json.loads(line) for line in BANK.read_text(encoding="utf-8").splitlines()]
    sums = [row for row in rows if row["kind"] == "arithmetic"]
    assert [eval(row["expression"]) for row in sums] == [Fraction(row["answer"]) for row in sums]


def test_middles_are_unspoken_and_swaps_change_the_answer():
    for question in (question for question in QUESTIONS if question.kind == "multi-hop"):
        assert not set(words(question.text)) & {question.middle.lower(), question.swap_to.lower()}
        assert question.swap_answer
        assert not is_correct(question.swap_answer, question), question.id


def test_every_accepted_answer_is_graded_right():
    for question in QUESTIONS:
        for answer in (question.answer, *question.aliases):
            assert is_correct(f"So the answer is {answer}.", question), question.id


def test_repeating_a_question_never_answers_it():
    for question in (question for question in QUESTIONS if question.kind != "arithmetic"):
        echo = " ".join(words(question.text))
        assert not matches(echo, question.answer, question.aliases), question.id


def test_no_long_phrase_is_in_the_fitting_corpus(public_data):
    corpus = phrases((public_data / "wikitext-2-test.txt").read_text(encoding="utf-8"))
    assert [q.id for q in QUESTIONS if phrases(q.text) & corpus] == []
