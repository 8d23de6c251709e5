import json
import time
from pathlib import Path

import pytest

from forelens import load_questions
from forelens.questions.grading import grade
from forelens.records import Question


def is_correct(reply, question):
    return grade(reply, question).correct


def matches(reply, answer, aliases=()):
    return is_correct(reply, Question("1", "?", answer=answer, aliases=tuple(aliases)))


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
        ("Lyon is a big city. So the capital is Paris.", "paris", "Lyon"),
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
def test_reply_that_states_nothing_is_ungraded(reply):
    assert is_correct(reply, Question("1", "What is 2 + 3?", answer="5")) is None


def test_question_without_gold_is_not_graded():
    assert is_correct("5", Question("1", "What is 2 + 3?")) is None


@pytest.mark.parametrize(
    "working", ["20 + 30 = 50", "So, the sum is 50.", "20 + 30 = 50\n\nSo, the sum is 50."]
)
def test_a_plan_is_not_taken_for_the_result_that_follows_it(working):
    reply = f"To add the numbers 20 and 30, you combine them.\n\n{working}"
    assert grade(reply, Question("1", "Add 20 and 30.", answer="50")).stated == "50"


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


REPLIES = Path(__file__).with_name("samples") / "replies.jsonl"


@pytest.mark.parametrize(
    ("question", "case"),
    list(
        zip(
            load_questions(REPLIES).questions,
            map(json.loads, REPLIES.read_text().splitlines()),
            strict=True,
        )
    ),
)
def test_replies_as_thinking_models_write_them(question, case):
    is_hedge = " or " in case["reply"]
    assert is_correct(case["reply"], question) is (None if is_hedge else case["right"])


@pytest.mark.parametrize(
    ("asked", "gold", "reply", "correct"),
    [
        ("How many?", "5", "It is 5 or 6.", None),
        ("How many?", "5", "The answer is between 5 and 7.", None),
        ("How many?", "5", "There are 5 of them, but I don't know.", None),
        ("How much?", "0.5", "The answer is 1/2 or 0.5.", True),
        ("How much?", "2.5", r"\boxed{2\frac{1}{2}}", True),
        ("How many?", "1200", "It is one thousand two hundred.", True),
        ("How many, in millions?", "2", "The answer is 2 million.", True),
        ("How fast?", "300000000", "The answer is 3 × 10⁸ m/s.", True),
        ("Simplify.", "2", r"\boxed{\sqrt{4}}", True),
        ("Expand it.", "x^2+2x+1", "The answer is $(x+1)^2$.", True),
        ("Expand it.", "x^2+2x+1", "The answer is $(x+2)^2$.", False),
        ("Which is larger, Paris or Lyon?", "Lyon", "Paris is larger than Lyon.", False),
        ("Which is larger, Paris or Lyon?", "Paris", "Paris is larger than Lyon.", True),
        ("What is the capital?", "Canberra", "It is **Sydney**, which is near Canberra.", False),
        ("What is the capital?", "Canberra", "It is Sydney. Actually, it is Canberra.", True),
        ("Which continent is it on?", "Africa", "It is in Africa. It spans the continent.", True),
        ("Who went first?", "Neil Armstrong", "Armstrong went first.", True),
        ("Who went first?", "Neil Armstrong", "It was Louis Armstrong.", False),
        ("What is helium's symbol?", "He", "He said that it is Hl.", False),
        ("What is the capital?", "Canberra", "Sure! It's Canberra.", True),
        ("What is the capital?", "Canberra", "Sydney. Wait, no. The capital is Canberra.", True),
        (
            "What is the capital?",
            "Paris",
            "The Paris one is German, so the capital is Bonn.",
            False,
        ),
        ("Who wrote it?", "Mary Shelley", "**Percy Shelley**, the husband of Mary Shelley.", False),
        ("Which is nearest?", "Mercury", "Mercury.\nIf you meant hot, the answer is Venus.", True),
        ("Which is heavier, gold or tin?", "gold", "Between gold and tin, tin is heavier.", False),
        ("Solve 2x + 10 = 4.", "-3", "2x = −6\n\n**x = −3**", True),
        ("What does she earn?", "18", "She has **9** eggs to sell. She earns 9 × 2 = $18.", True),
        ("What is the profit?", "7", "Cost: **$13**\nPrice: **$20**\nProfit: **$7**", True),
        ("What is the profit?", "70000", "The profit is $70k.", True),
        ("How old is Tom?", "24", "**Answer:**\n- Ann: 12 years\n- Tom: 24 years", True),
        ("How old is Tom?", "24", "Ann is **24** and Tom is **12**.", False),
        ("How likely is it?", "1/4", "There is a 1 in 4 chance.", True),
        ("Is a whale a fish?", "no", "A whale is **not** a fish; it is a mammal.", True),
        ("Is a whale a fish?", "no", "A whale is a fish with no scales.", False),
        ("Which?\n\nA. x\nB. y\nC. z", "B", "A. x: incorrect\nB. y: correct\nC. z: wrong", True),
        ("Which?\n\nA. x\nB. y\nC. z", "B", "The answer is:\nA. x\nB. y\nC. z", None),
        ("Which?\n\nA. x\nB. y\nC. z", "B", "It's either A or B.", None),
    ],
)
def test_what_a_reader_would_take_the_answer_to_be(asked, gold, reply, correct):
    assert is_correct(reply, Question("1", asked, answer=gold)) is correct


@pytest.mark.parametrize(
    ("reply", "correct"),
    [
        ("The answer is 12", None),
        ("To find it, add.\nSo we get 12.\nThen", None),
        ("The answer is **12**. That is because", True),
    ],
)
def test_a_reply_that_was_cut_off_counts_only_what_it_finished_saying(reply, correct):
    assert grade(reply, Question("1", "How many?", answer="12"), is_whole=False).correct is correct


@pytest.mark.parametrize(
    ("reply", "correct"),
    [
        ("Ana packs 5 crates with 8 jars each. The jars that are left come to:\n$$\n5", None),
        ("Her crates hold 40 jars in all. Some of those", None),
        ("Her crates hold jars. In all they hold **40** jars. Some of those", None),
        ("5 * 8 = 40.\nSome of those", None),
        ("Ana has **37** jars left. That is because", True),
        ("37 jars. That is because", True),
        ("Her crates hold 40 jars. The answer is 38 jars. That is because", False),
    ],
)
def test_a_calculation_that_was_cut_off_is_not_graded_on_its_first_steps(reply, correct):
    asked = "Ana packs 5 crates with 8 jars each, and breaks 3 jars. How many jars are left?"
    assert grade(reply, Question("1", asked, answer="37"), is_whole=False).correct is correct


MOON = Question("1", "What is the largest moon of the planet with rings?", answer="Titan")
LEGS = Question("2", "How many legs do three spiders have?", answer="24")


@pytest.mark.parametrize(
    ("question", "reply", "correct"),
    [
        (MOON, "The planet with rings is **Saturn**. Its largest", None),
        (MOON, "The planet with rings is Saturn. Its largest moon is Titan. That", True),
        (MOON, "The largest moon of Saturn is Rhea. That", False),
        (MOON, "Titan. That", True),
        (LEGS, "Each of the spiders has 8 legs. So", None),
        (LEGS, "Three spiders have **24** legs. That", True),
    ],
)
def test_a_reply_that_was_cut_off_is_not_graded_on_its_first_hop(question, reply, correct):
    assert grade(reply, question, is_whole=False).correct is correct


PETS = "Tom has a dog. Ann has a cat. Who has a dog?"
HEIGHTS = "Tom is taller than Ann. Ann is taller than Bo. Who is the shortest?"
TOWER = "The Eiffel Tower is in Paris, far from Lyon.\n\nWhere is the Eiffel Tower?"


@pytest.mark.parametrize(
    ("asked", "gold", "reply", "correct"),
    [
        (PETS, "Tom", "Tom", True),
        (PETS, "Tom", "Ann.", False),
        (PETS, "Tom", "Tom has a dog.", True),
        (PETS, "Tom", "Ann has a cat. So Tom has a dog.", True),
        (HEIGHTS, "Bo", "Bo is the shortest.", True),
        (HEIGHTS, "Bo", "Ann is taller than Bo. Therefore, Ann is the shortest.", False),
        (HEIGHTS, "Bo", "Tom is taller than Ann, and Ann than Bo. So Bo is the shortest.", True),
        (TOWER, "Paris", "The Eiffel Tower is in Paris.", True),
        (TOWER, "Paris", "The Eiffel Tower is in Lyon. It is far from Paris.", False),
        (TOWER, "Paris", "The passage doesn't say, so I cannot answer.", None),
        ("Who is the father of Tom?", "Bo", "Tom.", False),
    ],
)
def test_an_answer_may_stand_in_the_question(asked, gold, reply, correct):
    assert grade(reply, Question("q", asked, answer=gold)).correct is correct
