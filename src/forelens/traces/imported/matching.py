"""Find the row of a question file that an imported prompt asks."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence

from forelens.records import Question

_WORD = re.compile(r"\S+")


class QuestionIndex:
    def __init__(self, questions: Sequence[Question]) -> None:
        self.by_id = {question.id: question for question in questions}
        self._by_text = {_spaced(question.text): question for question in reversed(questions)}
        self._texts = sorted(self._by_text)
        self._longest = max(map(len, self._texts), default=0)

    def asked_in(self, turn: str, key: str) -> Question | None:
        """The question that a user's turn holds, perhaps among instructions.

        The text decides before the `key`, as a file may count from 0 where the other counts from 1.
        """
        turn, named = _spaced(turn), self.by_id.get(key)
        held = {turn} if turn in self._by_text else set(self._held_by(turn))
        if named is not None and _spaced(named.text) in held:
            return named
        return self._by_text[held.pop()] if len(held) == 1 else None

    def _held_by(self, turn: str) -> Iterator[str]:
        for word in _WORD.finditer(turn if self._texts else ""):
            rest = turn[word.start() : word.start() + self._longest + 1]
            # A text sorts just before whatever starts with it.
            text = self._texts[bisect_right(self._texts, rest) - 1]
            if rest.startswith(text) and not rest[len(text) : len(text) + 1].isalnum():
                yield text


def _spaced(text: str) -> str:
    return " ".join(text.split())
