from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from forelens.questions.question_set import load_questions, split_halves, take_evenly
from forelens.records import Question

BANK = load_questions().questions
question_lists = st.lists(st.sampled_from("abc"), max_size=30).map(
    lambda kinds: [Question(str(number), "?", kind) for number, kind in enumerate(kinds)]
)


def test_limit_takes_the_first_of_each_kind_in_file_order():
    assert take_evenly(BANK, 48) == [q for q in BANK if int(q.id[-2:]) <= 12]
    assert take_evenly(BANK, None) == take_evenly(BANK, 1000) == BANK


def test_small_kind_leaves_its_share_to_the_others():
    taken = take_evenly(BANK[49:], 10)
    assert Counter(q.kind for q in taken) == {
        "factual": 1,
        "multi-hop": 3,
        "analogy": 3,
        "arithmetic": 3,
    }


@settings(derandomize=True)
@given(question_lists, st.integers(1, 30))
def test_larger_limit_includes_a_smaller_one(questions, limit):
    taken = take_evenly(questions, limit)
    assert len(taken) == min(limit, len(questions))
    assert set(taken) <= set(take_evenly(questions, limit + 1))


def test_halves_are_even_within_each_kind_and_depend_on_the_seed():
    halves = split_halves(BANK, seed=0)
    assert set(Counter((q.kind, halves[q.id]) for q in BANK).values()) == {25}
    assert halves == split_halves(BANK, seed=0) != split_halves(BANK, seed=1)


@settings(derandomize=True)
@given(question_lists, st.integers(1, 30))
def test_question_keeps_its_half_when_more_are_added(questions, count):
    halves = split_halves(questions, seed=3).items()
    assert split_halves(questions[:count], seed=3).items() <= halves
    assert split_halves(take_evenly(questions, count), seed=3).items() <= halves
