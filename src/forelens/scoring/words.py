"""Which tokens are words, and which words a position could foresee.

A **word** is a token with its case and surrounding space folded, so " Paris" and "paris" are one.
A special token, white space and a part of a character are each a word of their own.

A word **has content** if it begins with a letter, is not a stop word, and is not a fragment of
one or two Latin letters.

A token **starts a word** if it has a leading space, is in a script written without spaces, or
follows a token that does not end inside a word. So "Paris" starts one after a newline or a quote,
but "ian" does not after "Paris", nor "frac" after a backslash.

A text has **seen** a word if any of its tokens is that word, or if one of its whole words, in
however many tokens, has the same English stem or begins with it. Beginning with it counts from
four letters, so "Egyptian" hides "Egypt", but "carbon" doesn't hide "car". A whole word counts
from its first token.

The **targets** of position t over lags a..b are the words with content that start a word in
x[t+a..t+b], and that x[0..t+a-1] has not seen.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from forelens.english import STOP_WORDS, stem
from forelens.records import Vocabulary
from forelens.settings import FORESIGHT_LAGS

SHORTEST_BEGINNING = 4

_WHOLE_WORD = re.compile(r"[^\W\d_]+")
_LATIN_FRAGMENT = re.compile("[a-z\u00aa-\u02af\u1e00-\u1eff]{1,2}")
UNSPACED_SCRIPT = re.compile(
    "[\u0e00-\u0fff"  # Thai, Lao, Tibetan
    "\u1000-\u109f\u1780-\u17ff"  # Myanmar, Khmer
    "\u3040-\u30ff\uff66-\uff9f"  # Kana
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"  # Han
)


class FirstOccurrences(NamedTuple):
    """Where a text first sees each word that it ever does. Sorted by word."""

    word: np.ndarray
    seen_at: np.ndarray
    written_at: np.ndarray
    """Its first index as a content word, or the text's length if there is none."""

    def targets(self, position: int, lags: range, length: int) -> tuple[np.ndarray, np.ndarray]:
        """A position's target words and where each is written, soonest first."""
        end = min(position + lags.stop, length)
        found = np.flatnonzero((self.seen_at >= position + lags.start) & (self.written_at < end))
        found = found[np.argsort(self.written_at[found])]
        return self.word[found], self.written_at[found]


class Words:
    """A vocabulary's tokens, as words. A word's id is the lowest id among its tokens."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        first_token: dict[str, int] = {}
        rows = []
        for token, piece in enumerate(vocabulary.pieces):
            text = piece.decode(errors="replace")
            word = text.strip().casefold()
            if token in vocabulary.special or not word:
                rows.append((token, False, False, False))
            elif "\ufffd" in word:
                rows.append((token, False, False, _ends_inside_word(text)))
            else:
                word_id = first_token.setdefault(word, token)
                rows.append((word_id, _has_content(word), _opens(text), _ends_inside_word(text)))
        columns = np.array(rows, np.int32).T
        self._vocabulary = vocabulary
        self.of_token: np.ndarray = columns[0].copy()
        """[token]: its word's id."""
        self.has_content, self._opens, self._ends_inside_word = columns[1:].astype(bool)
        self._content_words = {w: token for w, token in first_token.items() if rows[token][1]}
        self._forms: dict[str, list[int]] = {}

    def label(self, word: int) -> str:
        return self._vocabulary.label(word).strip().casefold()

    def content_mask(self, ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """[index]: whether that token of a text has content and starts a word."""
        tokens = np.asarray(ids, np.int32)
        starts = self._opens[tokens]
        starts[:1] = True
        starts[1:] |= ~self._ends_inside_word[tokens[:-1]]
        return starts & self.has_content[tokens]

    def first_occurrences(self, ids: Sequence[int] | np.ndarray) -> FirstOccurrences:
        tokens = np.asarray(ids, np.int32)
        own = self.of_token[tokens]
        forms, form_at = self._other_forms(tokens)
        word, which = np.unique(np.concatenate([own, forms]), return_inverse=True)
        seen_at, written_at = np.full((2, len(word)), len(tokens))
        np.minimum.at(seen_at, which, np.concatenate([np.arange(len(tokens)), form_at]))
        content = np.flatnonzero(self.content_mask(tokens))
        np.minimum.at(written_at, which[content], content)
        return FirstOccurrences(word, seen_at, written_at)

    def targets(
        self, ids: Sequence[int] | np.ndarray, position: int, lags: range = FORESIGHT_LAGS
    ) -> dict[int, int]:
        """Each target's word id, to the lag at which it is first written. Soonest first."""
        word, written_at = self.first_occurrences(ids).targets(position, lags, len(ids))
        return dict(zip(word.tolist(), (written_at - position).tolist(), strict=True))

    def would_be_new(self, ids: Sequence[int], after: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Whether each of `tokens` [index, option] would start an unseen content word.

        Each row is taken to follow the text up to and including its index in `after`.
        """
        word, seen_at, _ = self.first_occurrences(ids)
        first_seen = np.full(len(self.of_token), len(ids))
        first_seen[word] = seen_at
        starts = self._opens[tokens] | ~self._ends_inside_word[np.asarray(ids)[after], None]
        unseen = first_seen[self.of_token[tokens]] > after[:, None]
        return starts & self.has_content[tokens] & unseen

    def among(self, tokens: np.ndarray) -> np.ndarray:
        """The distinct content words of each row of `tokens`, in order, and then -1."""
        words = np.where(self.has_content[tokens], self.of_token[tokens], -1)
        order = np.argsort(words, kind="stable")
        grouped = np.take_along_axis(words, order, -1)
        np.put_along_axis(words, order, np.where(np.diff(grouped, prepend=-1), grouped, -1), -1)
        return np.take_along_axis(words, np.argsort(words < 0, kind="stable"), -1)

    def _other_forms(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The content words that a text's whole words hide, each with the index from which."""
        text = b"".join(self._pieces[tokens]).decode(errors="surrogateescape")
        starts = {m[0]: m.start() for m in reversed(list(_WHOLE_WORD.finditer(text)))}
        forms = [self._forms_of(whole) for whole in starts]
        ends = np.cumsum(self._piece_bytes[tokens])
        index = np.searchsorted(ends, _byte_offsets(text)[list(starts.values())], side="right")
        return np.fromiter(chain(*forms), np.int32), index.repeat(list(map(len, forms)) or 0)

    def _forms_of(self, whole: str) -> list[int]:
        if whole not in self._forms:
            word, known = whole.casefold(), self._content_words
            beginnings = (word[:end] for end in range(SHORTEST_BEGINNING, min(len(word), 64) + 1))
            self._forms[whole] = [
                *self._by_stem.get(stem(word), ()),
                *(known[each] for each in beginnings if each in known),
            ]
        return self._forms[whole]

    @cached_property
    def _by_stem(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for word, token in self._content_words.items():
            found[stem(word)].append(token)
        return found

    @cached_property
    def _pieces(self) -> np.ndarray:
        """A control token's name is no part of the text."""
        pieces = np.array(self._vocabulary.pieces, object)
        pieces[list(self._vocabulary.special)] = b" "
        return pieces

    @cached_property
    def _piece_bytes(self) -> np.ndarray:
        return np.array([len(piece) for piece in self._pieces])


@lru_cache(maxsize=1)
def words_of(vocabulary: Vocabulary) -> Words:
    """`Words`, made once for all the stages of a command."""
    return Words(vocabulary)


def _byte_offsets(text: str) -> np.ndarray:
    """Where each character starts in UTF-8. A byte that was not decoded is a lone surrogate."""
    points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    sizes = np.searchsorted([0, 0x80, 0x800, 0x10000], points, side="right")
    sizes[points >> 8 == 0xDC] = 1
    return np.cumsum(sizes) - sizes


def _has_content(word: str) -> bool:
    return word[0].isalpha() and word not in STOP_WORDS and not _LATIN_FRAGMENT.fullmatch(word)


def _opens(text: str) -> bool:
    """Whether a token starts a word whatever comes before it."""
    return text[0].isspace() or UNSPACED_SCRIPT.match(text) is not None


def _ends_inside_word(text: str) -> bool:
    last = text[-1]
    if last.isalnum():
        return UNSPACED_SCRIPT.match(last) is None
    return last in "_\\\ufffd" or unicodedata.category(last).startswith("M")
