"""Follow a chosen word: the tokens that stand for it, and where a text writes it."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from forelens.errors import SettingsError
from forelens.questions.quantities import NUMBER, as_number, value_of
from forelens.records import Vocabulary
from forelens.scoring.words import UNSPACED_SCRIPT

_NOT_A_QUANTITY = re.compile(
    r"\bstep (\d+)|^ *(\d\d?)[.)] |\b(?:an? \w+|the|this|that|which|no|each) (one)\b",
    re.IGNORECASE | re.MULTILINE,
)


class FollowedWord(NamedTuple):
    """A word, which ranks as the best of its `tokens`."""

    text: str
    tokens: list[int]
    first_token_only: bool
    """No spelling of it is one token, so `tokens` only begin it."""


def spellings(word: str, vocabulary: Vocabulary) -> list[int]:
    """The tokens that are `word`, with or without a space or a capital; the mid-text one first."""
    word = word.strip() or word
    forms = (word, word.lower(), word[:1].upper() + word[1:], word.capitalize())
    pieces = (f"{space}{form}".encode(errors="replace") for form in forms for space in (" ", ""))
    found = (vocabulary.token_of.get(piece) for piece in pieces if word)
    return list(dict.fromkeys(token for token in found if token is not None))


def follow(word: str, vocabulary: Vocabulary, encode: Callable[[str], list[int]]) -> FollowedWord:
    """`encode` is the tokenizer's, which alone knows how a longer word is cut up."""
    if tokens := spellings(word, vocabulary):
        return FollowedWord(word, tokens, first_token_only=False)
    for space in (" ", ""):
        # Many tokenizers give a number's leading space a token of its own.
        tokens += [t for t in encode(space + word.strip()) if vocabulary.pieces[t].strip()][:1]
    if not tokens:
        raise SettingsError(f"{word!r} is not a word to follow. Give one with some text in it.")
    return FollowedWord(word, list(dict.fromkeys(tokens)), first_token_only=True)


def single_token(word: str, vocabulary: Vocabulary) -> int:
    """The token whose direction an edit takes for this word."""
    if not (tokens := spellings(word, vocabulary)):
        raise SettingsError(
            f"{word!r} is not one token for this model. An edit moves along one token's direction, "
            "so use another word."
        )
    return tokens[0]


class TokenText:
    """Some tokens as one text, in which each character can be traced back to its token."""

    def __init__(self, ids: Sequence[int], vocabulary: Vocabulary) -> None:
        pieces = [vocabulary.pieces[token] for token in ids]
        self.text = b"".join(pieces).decode(errors="surrogateescape")
        self._ends = list(accumulate(map(len, pieces)))

    def written_at(self, word: str) -> list[int]:
        """Where it writes the whole word, in any case and however many tokens: each first index.

        A number counts in digits and in words, but not where it numbers a step.
        """
        text, word = self.text, word.strip()
        if (number := as_number(word)) is not None:
            others = {each.start(each.lastindex or 0) for each in _NOT_A_QUANTITY.finditer(text)}
            found = [each for each in NUMBER.finditer(text) if value_of(each) == number]
            found = [each for each in found if each.start() not in others]
        else:
            escaped = re.escape(word)
            pattern = escaped if UNSPACED_SCRIPT.match(word) else rf"(?<!\w){escaped}(?!\w)"
            found = list(re.finditer(pattern, text, re.IGNORECASE)) if word else []
        return [self.token_at(each.start()) for each in found]

    def token_at(self, character: int) -> int:
        """The index of the token in which this character starts."""
        return bisect_right(self._ends, self._bytes_before(character))

    def tokens_before(self, character: int) -> int:
        """How many tokens it takes to write all that comes before this character."""
        return bisect_left(self._ends, self._bytes_before(character)) + 1

    def _bytes_before(self, character: int) -> int:
        return len(self.text[:character].encode(errors="surrogateescape"))
