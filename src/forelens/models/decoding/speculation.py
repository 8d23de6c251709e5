"""Speculative decoding by lookup: guess that a row will go on as it did where it last ended alike.

A step costs the reading of the weights, plus a little for each token, so a small batch can check
guesses almost for free. Each token's random number is fixed beforehand, so a guess is kept only if
it is the very token that would have been drawn, and the text is the same with or without them.
"""

from collections.abc import Sequence
from typing import NamedTuple

# The lengths of ending that are looked up, longest first.
ENDINGS = (8, 5, 3, 2, 1)
MOST_GUESSES = 8
# The first estimate of a guess's chance weighs as much as this many tries.
PRIOR_TRIES = 20
# How many tokens cost as much as reading the weights once.
FREE_TOKENS = {"cpu": 14, "cuda": 128}


class Guess(NamedTuple):
    token: int
    matched: int
    """The length of the ending that it followed before."""


class Guesser:
    """Learns how often a guess is right, by the length of its match, and offers those that pay."""

    def __init__(self, device_type: str) -> None:
        self._free = FREE_TOKENS.get(device_type, 14)
        self._right = {matched: PRIOR_TRIES * matched / (matched + 3) for matched in ENDINGS}
        self._tried = dict.fromkeys(ENDINGS, PRIOR_TRIES)

    def guesses(self, texts: Sequence[Sequence[int]], rows: int) -> list[list[Guess]]:
        """For each text, those likely enough to be worth their place in a step of `rows` rows."""
        # A guess costs one token, and a right one saves a token's share of a step.
        least_chance = rows / (rows + self._free)
        if max(map(self._chance, ENDINGS)) <= least_chance:
            return [[] for _ in texts]
        return [self._following(ids, least_chance) for ids in texts]

    def learn(self, guesses: Sequence[Guess], right: int) -> None:
        for number, guess in enumerate(guesses[: right + 1]):
            self._tried[guess.matched] += 1
            self._right[guess.matched] += number < right

    def _chance(self, matched: int) -> float:
        return self._right[matched] / self._tried[matched]

    def _following(self, ids: Sequence[int], least_chance: float) -> list[Guess]:
        # As characters, tokens are searched at the speed of C.
        text, chance = "".join(map(chr, ids)), 1.0
        found: list[Guess] = []
        while len(found) < MOST_GUESSES:
            places = ((size, text.rfind(text[-size:], 0, -1)) for size in ENDINGS)
            matched, place = next((pair for pair in places if pair[1] >= 0), (0, 0))
            if not matched or (chance := chance * self._chance(matched)) <= least_chance:
                break
            text += text[place + matched]
            found.append(Guess(ord(text[-1]), matched))
        return found
