"""Choose cases of foresight to show. They illustrate the figures, and are no evidence for them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from forelens.console import printable
from forelens.records import OUTPUT
from forelens.report.explorer import ThoughtView
from forelens.scoring.words import SHORTEST_BEGINNING

EXAMPLES = 7
CONTEXT_TOKENS = 14
# Further ahead than this, a case is no more striking.
FAR_ENOUGH = 10
RARE_SHARE = 0.03


@dataclass(frozen=True)
class Example:
    """A word that a lens foresaw."""

    view: ThoughtView
    thought: int
    at: int
    """Numbers of the thought in the explorer, and of the position among those read."""
    lens: str
    rank: int
    written: int
    """The index at which the word is written."""

    @property
    def position(self) -> int:
        return int(self.view.positions[self.at])

    @property
    def lag(self) -> int:
        return self.written - self.position

    @property
    def layer(self) -> int | None:
        return self.view.readouts[self.view.focus[self.lens]].layer

    @property
    def missed_by(self) -> list[str]:
        """The other readouts, `output` among them, that lack the word among their first words."""
        word, read = self.view.word_at[self.written], self.view.top_words[self.at]
        return [other for other, focus in self.view.focus.items() if word not in read[focus]]

    @property
    def resembles_an_earlier_word(self) -> bool:
        """As "Italian" does after "Italy". That is a target, but no surprise to a reader."""
        beginning = self.view.texts[self.written].strip().lower()[:SHORTEST_BEGINNING]
        return self.view.beginnings.get(beginning, self.written) < self.written

    @property
    def excerpt(self) -> tuple[str, str, str, str]:
        """The text before the position, its token, the text after it, and the foreseen word."""
        texts, at = self.view.texts, self.position
        opening = max(at - CONTEXT_TOKENS, self.view.trace.thought_start)
        between = "".join(texts[at + 1 : self.written])
        return "".join(texts[opening:at]), texts[at], between, texts[self.written]

    def words(self, lens: str) -> list[tuple[str, bool]]:
        """A readout's first words there, and whether each is the foreseen one."""
        view = self.view
        listed = [word for word in view.top_words[self.at, view.focus[lens]].tolist() if word >= 0]
        return [(printable(view.words.label(w)), w == view.word_at[self.written]) for w in listed]


def select_examples(thoughts: Sequence[ThoughtView], lens: str | None) -> list[Example]:
    """The clearest cases, no two of one thought or word. Those of this `lens` come first.

    A clear case is a whole, new word that few other thoughts call up, that the model is not about
    to write, and that is ranked high and far ahead.
    """
    thoughts_with = Counter(
        word for view in thoughts for word in np.unique(view.top_words[:, [*view.focus.values()]])
    )

    def murkiness(case: Example) -> tuple[int, ...]:
        view, after = case.view, "".join(case.view.texts[case.written + 1 : case.written + 2])
        is_fragment = after[:1].isalpha() or not view.texts[case.position].strip()
        is_common = thoughts_with[view.word_at[case.written]] > max(2, len(thoughts) * RARE_SHARE)
        is_weak = is_fragment or case.resembles_an_earlier_word
        flaws = case.lens != lens, OUTPUT not in case.missed_by, is_weak, is_common
        return *flaws, case.rank - min(case.lag, FAR_ENOUGH)

    cases = (case for number, thought in enumerate(thoughts) for case in _cases(number, thought))
    picked: list[Example] = []
    for case in sorted(cases, key=murkiness):
        if all(case.thought != o.thought and case.excerpt[-1] != o.excerpt[-1] for o in picked):
            picked.append(case)
        if len(picked) == EXAMPLES:
            break
    return picked


def _cases(number: int, view: ThoughtView) -> Iterator[Example]:
    for lens in view.lenses:
        readout = view.focus[lens]
        for at, rank in np.argwhere(view.hits[:, readout]).tolist():
            written = view.written_at(at, view.top_words[at, readout, rank])
            yield Example(view, number, at, lens, rank + 1, written)
