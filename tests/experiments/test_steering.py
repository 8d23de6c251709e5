"""The controls are fair: like words, equal norms, the same positions."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from forelens.experiments.design import question_span
from forelens.experiments.steering import Arms, Trial, WordFrequencies, arms_of
from forelens.lenses.jacobian import JacobianLens
from forelens.lenses.lens import LogitLens
from forelens.model.edits import Editor, RowEdit
from forelens.records import Question, Vocabulary
from forelens.scoring.words import Words
from tests.support.tiny_models import tiny_model


@pytest.mark.parametrize(
    ("experiment", "matched"),
    [("remove", ["unrelated"]), ("plant", ["logit", "unrelated"]), ("swap", [])],
)
def test_controls_move_the_state_exactly_as_far(experiment, matched):
    model, arms = tiny_model(), arms_of(experiment)
    lenses = {"jacobian": JacobianLens({1: torch.randn(32, 32)}), "logit": LogitLens([1])}
    middle = 302 if experiment == "swap" else None
    trial = Trial(experiment, "q", positions=range(3, 7), token=300, unrelated=301, middle=middle)
    edits = Arms(model, lenses, {1: 5.0}, [trial]).edits(trial)
    assert all(edit.positions == trial.positions for edit in edits[1:])

    editor = Editor(model, edits[1:], len(edits))
    editor.load(range(len(edits)), edits)
    leaders = [-1 if e is None or e.as_large_as is None else e.as_large_as for e in edits]
    editor.assign(
        [RowEdit(slot, True, 0, leader) for slot, leader in enumerate(leaders)], len(edits)
    )
    states = torch.randn(32).expand(len(edits), 1, -1)
    moved = dict(zip(arms, (editor(1, states) - states).norm(dim=-1), strict=True))
    assert moved["jacobian", 0] == 0 < moved["jacobian", 1]
    for direction in ("random", *matched):
        assert_close(moved[direction, 1], moved["jacobian", 1])
        assert_close(moved[direction, 0.5], moved["jacobian", 1] / 2)


def test_an_unrelated_word_is_of_like_frequency_and_absent_in_every_spelling():
    pieces = [*(f" word{letter}".encode() for letter in "abcdefghijklmnopqrst"), b"Wordb", b" the"]
    counts = [50] * 10 + [2] * 10 + [0, 50]
    frequencies = WordFrequencies(
        Words(Vocabulary(tuple(pieces), frozenset())), [np.repeat(range(22), counts)]
    )
    random = np.random.default_rng(0)
    assert {frequencies.unrelated_word(0, [20], random) for _ in range(200)} == set(range(2, 10))
    assert {frequencies.unrelated_word(10, [], random) for _ in range(200)} == set(range(11, 20))
    assert frequencies.absent_word(range(20), random) is None


@pytest.mark.parametrize("thinking", [True, False])
def test_the_question_is_found_inside_its_template(thinking):
    chat, question = tiny_model().chat, Question("q", "What is the capital of Peru?")
    span = question_span(chat, question, thinking)
    ids = chat.prompt_ids(question, thinking)
    assert chat.vocabulary.text(ids[span.start : span.stop]) == question.text
