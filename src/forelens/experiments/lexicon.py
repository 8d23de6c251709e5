"""The content words of a run's thoughts, from which planted and unrelated words are drawn."""

from collections.abc import Iterable, Sequence

import numpy as np

from forelens.scoring.words import Words

# An unrelated word is drawn from about this many of the nearest in frequency.
NEIGHBOURS = 8


class Lexicon:
    def __init__(self, words: Words, texts: Iterable[Sequence[int]]) -> None:
        self.words = words
        self._counts = np.zeros(len(words.of_token), int)
        for ids in texts:
            np.add.at(self._counts, np.array(ids, int)[words.content_mask(ids)], 1)
        self._tokens = np.flatnonzero(self._counts)

    def absent_word(self, ids: Sequence[int], random: np.random.Generator) -> int | None:
        """A token whose word is not in `ids`, drawn as often as the model writes it."""
        tokens = self._absent_from(ids)
        counts = self._counts[tokens]
        return int(random.choice(tokens, p=counts / counts.sum())) if len(tokens) else None

    def unrelated_word(
        self, token: int, ids: Sequence[int], random: np.random.Generator
    ) -> int | None:
        """A token about as frequent as `token`, of another word that is not in `ids`."""
        tokens = self._absent_from([*ids, token])
        if not len(tokens):
            return None
        distance = np.abs(np.log(self._counts[tokens] / max(self._counts[token], 1)))
        return int(random.choice(tokens[distance <= np.sort(distance)[:NEIGHBOURS][-1]]))

    def _absent_from(self, ids: Sequence[int]) -> np.ndarray:
        word_of = self.words.of_token
        return self._tokens[~np.isin(word_of[self._tokens], word_of[list(ids)])]
