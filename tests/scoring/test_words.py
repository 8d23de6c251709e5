import numpy as np
import pytest

from forelens.records import Vocabulary
from forelens.scoring.words import Words


def read(*tokens):
    """The words of a text given token by token, and its ids. Tags are special tokens."""
    pieces = [token if isinstance(token, bytes) else token.encode() for token in tokens]
    distinct = list(dict.fromkeys(pieces))
    special = frozenset(n for n, piece in enumerate(distinct) if piece.startswith(b"<"))
    return Words(Vocabulary(tuple(distinct), special)), [distinct.index(p) for p in pieces]


def test_case_and_surrounding_space_are_folded():
    words, ids = read(" Paris", "paris", "PARIS\n", " Straße", "STRASSE", " Rome")
    assert words.of_token[ids].tolist() == [0, 0, 0, 3, 3, 5]
    assert words.label(0) == "paris"


def test_byte_fragments_and_white_space_stay_distinct():
    words, ids = read(b"\xe4", b"\xe5", "\n", " ", "")
    assert len(set(words.of_token[ids])) == 5


@pytest.mark.parametrize(
    ("before", "token"),
    [
        (" in", " Paris"),
        ("\n", "Paris"),
        (' "', "Paris"),
        ("**", "Paris"),
        ("-", "known"),
        ("<think>", "Paris"),
        (" in", " да"),
        (" in", " 서울"),
        ("是", "北京"),
        (" in", "京"),
        (b"\xe4", "京"),
        ("是", "Paris"),
        ("ไป", "กรุง"),
    ],
)
def test_content_words(before, token):
    words, ids = read(before, token)
    assert words.content_mask(ids)[1]


@pytest.mark.parametrize(
    ("before", "token"),
    [
        (" Paris", "ian"),
        (" \\", "frac"),
        (" snake_", "case"),
        (b"\xc3", "cole"),
        (" कि", "ताब"),
        (" we", "'ve"),
        (" in", " The"),
        (" in", " km"),
        (" in", " é"),
        (" in", " 1984"),
        (" in", " ..."),
        (" in", "。"),
        ("北", "・"),
        (" in", "<think>"),
        (" in", b" \xe4\xb8"),
        (" in", b" caf\xc3"),
    ],
)
def test_other_tokens(before, token):
    words, ids = read(before, token)
    assert not words.content_mask(ids)[1]


def test_targets_are_new_content_words_at_lags_4_to_24():
    text = [" Old", " now", " one", " two", " three", " four", " old", " Three", " the", " four"]
    words, ids = read(*text, *["."] * 15, " last", " late")
    found = {words.label(word): lag for word, lag in words.targets(ids, 1).items()}
    assert found == {"four": 4, "last": 24}


def test_a_word_seen_inside_another_is_no_target():
    words, ids = read(" con", "cat", ".", ".", ".", ".", " cat", " dog")
    assert [words.label(word) for word in words.targets(ids, 1)] == ["dog"]


@pytest.mark.parametrize(
    ("earlier", "later", "is_target"),
    [
        ([" Egyptian"], " Egypt", False),
        ([" apples"], " apple", False),
        ([" cat"], " cats", False),
        ([" running"], " runs", False),
        ([" Eg", "yp", "t"], " Egypt", False),
        (["\xe9t\xe9 \u2014", "Eg", "ypt"], " Egypt", False),
        ([" carbon"], " car", True),
        ([" Egypt"], " Egyptian", True),
        ([" pineapple"], " apple", True),
        (["<|start|>"], " start", True),
    ],
)
def test_a_word_is_seen_in_any_form(earlier, later, is_target):
    texts = [*earlier, *[" ."] * 6, later]
    pieces = list(dict.fromkeys(text.encode() for text in ["<|start|>", *texts]))
    words = Words(Vocabulary(tuple(pieces), frozenset({0})))
    ids = [pieces.index(text.encode()) for text in texts]
    assert (ids[-1] in words.targets(ids, len(earlier))) == is_target


def test_a_form_counts_from_its_own_token_after_broken_characters():
    words = Words(Vocabulary((b"\xe4\xb8", b"\xad", b"\xff", b" apples", b" apple"), frozenset()))
    word, seen_at, _ = words.first_occurrences([0, 1, 2, 0, 2, 3, 2])
    assert seen_at[word == 4].tolist() == [5]


def test_a_ranked_list_keeps_each_content_word_at_its_first_place():
    words, (paris, rome, comma, again) = read(" Paris", " Rome", ",", "paris")
    lists = np.array([[rome, again, comma, paris, rome], [paris] * 5, [comma] * 5])
    found = words.among(lists).tolist()
    assert found == [[rome, paris, -1, -1, -1], [paris, -1, -1, -1, -1], [-1] * 5]
