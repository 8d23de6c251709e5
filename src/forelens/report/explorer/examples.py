"""The clearest cases of foresight and of disagreement. They illustrate; they are no evidence."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from forelens.names import OUTPUT
from forelens.report.explorer.thought import Thought

EXAMPLES_PER_LIST = 4
CONTEXT_TOKENS = 7


@dataclass(frozen=True)
class Example:
    thought: int
    at: int
    """Numbers of the thought in the explorer, and of the position among those read."""
    lens: str
    rank: int
    lag: int
    missed_by: tuple[str, ...]
    """The other readouts, `output` among them, that lack the word in their top tokens."""
    excerpt: tuple[str, str, str, str]
    """The text before the position, its token, the text after it, and the foreseen word."""


def select_examples(thoughts: Sequence[Thought]) -> tuple[list[Example], list[Example]]:
    """Foresight, then disagreement between lenses.

    The clearest case is a word that the model is not about to write, ranked high and far ahead.
    """
    cases = [case for number, thought in enumerate(thoughts) for case in _cases(number, thought)]
    cases.sort(key=lambda case: (OUTPUT not in case.missed_by, case.rank, -case.lag))
    foresight = _varied(cases, taken=[])
    disagreement = _varied([c for c in cases if set(c.missed_by) - {OUTPUT}], taken=foresight)
    return foresight, disagreement


def _cases(number: int, thought: Thought) -> Iterator[Example]:
    for lens in thought.lenses:
        readout = thought.focus[lens]
        for at, rank in np.argwhere(thought.hits[:, readout]).tolist():
            position = int(thought.positions[at])
            written = thought.written_at(at, thought.top[at, readout, rank])
            read = thought.words.of_token[thought.top[at]]
            missed_by = tuple(
                other
                for other, focus in thought.focus.items()
                if thought.word_at[written] not in read[focus]
            )
            texts = thought.texts
            opening = max(position - CONTEXT_TOKENS, thought.trace.thought_start)
            excerpt = (
                "".join(texts[opening:position]),
                texts[position],
                "".join(texts[position + 1 : written]),
                texts[written],
            )
            yield Example(number, at, lens, rank + 1, written - position, missed_by, excerpt)


def _varied(cases: list[Example], taken: list[Example]) -> list[Example]:
    """The first cases that repeat no thought, nor a word that is already listed."""
    picked: list[Example] = []
    for case in cases:
        if len(picked) == EXAMPLES_PER_LIST:
            break
        if all(case.thought != other.thought for other in picked) and all(
            case.excerpt[-1] != other.excerpt[-1] for other in picked + taken
        ):
            picked.append(case)
    return picked
