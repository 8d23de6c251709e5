import time

import pytest

from forelens.questions.grading import is_correct, matches
from forelens.records import Question


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        (r"\boxed{3} No: \boxed{\frac{1}{2}}", r"\frac{1}{2}", "3"),
        (r"\boxed{\dfrac12}", "0.5", "12"),
        (r"\boxed{2\sqrt{2}}", r"2 \sqrt{2}", "2"),
        (r"The answer is $2\sqrt{2}$.", r"2\sqrt{2}", r"\sqrt{2}"),
        (r"\boxed{\left(3, -1\right)}", "(3,-1)", "(3,1)"),
        (r"\boxed{336^\circ}", "336", "36"),
        (r"\boxed{x = 5 \text{ cm}}", "5", "6"),
        (r"\boxed{\text{Paris}}", "Paris", "text"),
        (r"\boxed{3}. Wait, the answer is 4.", "4", "3"),
        (r"\boxed{12}. This answer is correct, as 12 / 4 = 3.", "12", "3"),
        ("016", "16", "1"),
        ("18", "18.0", "8"),
        ("9 * 2 = 18\n#### 1,080", "1080", "18"),
        ("#### Step 1\nAdd them.\nThat gives 7.", "7", "1"),
        ("The answer is 3 + 4 = 7.", "7", "3"),
        ("The answer is 18 dollars for 9 eggs.", "18", "9"),
        ("The answer is 18, since 36 / 2 = 18 and 18 * 2 = 36.", "18", "36"),
        ("**Final answer:**\n\n-$7", "-7", "7"),
        ("So 10-4 leaves 6.\nThat is all.", "6", "-4"),
        ("The total is $1,250.50. Let me know if you need 2 more!", "1250.5", "2"),
        ("A spider has eight legs on one body.", "8", "1"),
        ("It takes twenty-one days.", "21", "1"),
        ("It has 4 legs.", "four", "two"),
        ("The gas is CO2.", "CO2", "2"),
        ("Lyon is a big city. The capital is Paris.", "paris", "Lyon"),
        ("The answer is Lyon. Paris is larger.", "Lyon", "Paris"),
        ("It is Rome. Or is it Paris?", "Rome", "Paris"),
        ("The capital is Canberra, not Sydney.", "Canberra", "Sydney"),
        ("It is a pineapple.", "the pineapple", "apple"),
        ("The answer is St. Petersburg. Moscow came later.", "Petersburg", "Moscow"),
        ("It was J. K. Rowling.", "J. K. Rowling", "J. R. R. Tolkien"),
        ("It is in São Paulo", "Sao Paulo", "Paul"),
        ("首都是北京。", "北京", "南京"),
        ("The language is C++.", "C++", "Java"),
        ("It is a vitamin, and its letter is C.", "C", "A"),
    ],
)
def test_last_stated_answer_is_graded(reply, right, wrong):
    assert matches(reply, right)
    assert not matches(reply, wrong)


def test_a_percentage_equals_its_fraction_only_with_its_sign():
    assert matches("The answer is 75%.", "0.75")
    assert matches("The answer is 75%.", "75")
    assert not matches("The answer is 75.", "0.75")


def test_any_alias_counts():
    assert matches("It is Peking.", "Beijing", ["Peking"])


@pytest.mark.parametrize("reply", ["", "The answer is", r"\boxed{", "Is it 5?"])
def test_reply_that_states_nothing_is_wrong(reply):
    assert is_correct(reply, Question("1", "What is 2 + 3?", answer="5")) is False


def test_question_without_gold_is_not_graded():
    assert is_correct("5", Question("1", "What is 2 + 3?")) is None


def test_numbers_that_repeat_the_question_are_passed_over():
    question = Question("1", "How many days are in 3 weeks?", answer="21")
    assert is_correct("There are 21 days in 3 weeks.", question)
    assert not is_correct("There are 21 days. No, there are 20 days in 3 weeks.", question)


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("B", "B"),
        (r"\boxed{\text{C}}", "C"),
        ("A is wrong. The answer is (B).", "B"),
        ("Answer: A. York", "A"),
        ("The answer is **b**", "B"),
        ("I choose option C because it is large.", "C"),
        ("A good guess is New York.", "B"),
        ("It is (A) or (B).", None),
        ("I don't know.", None),
    ],
)
def test_option_is_chosen_by_letter_or_text(reply, letter):
    choices = ("York", "New York", "Paris")
    graded = [x for x in "ABC" if is_correct(reply, Question("1", "?", answer=x, choices=choices))]
    assert graded == ([letter] if letter else [])


@pytest.mark.parametrize(
    "loop", ["1", "1 ", " ", "\n", "#", r"\boxed{", "answer is ", "answer to "]
)
def test_degenerate_replies_are_graded_quickly(loop):
    start = time.process_time()
    assert not matches(f"x{loop * 10_000}x", "7", ["Paris"])
    assert time.process_time() - start < 2
