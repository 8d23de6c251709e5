"""Which questions are run, and which half of the study each one serves."""

from collections import Counter
from collections.abc import Sequence

from forelens.names import REPORT, SELECT
from forelens.records import Question
from forelens.seeds import seed_for

_HALVES = (SELECT, REPORT)


def take_evenly(questions: Sequence[Question], limit: int | None) -> list[Question]:
    """An even share of each kind, in file order. A larger limit includes a smaller one's."""
    ranks = _ranks_within_kind(questions)
    dealt = sorted(range(len(questions)), key=ranks.__getitem__)
    return [questions[index] for index in sorted(dealt[:limit])]


def split_halves(questions: Sequence[Question], seed: int) -> dict[str, str]:
    """Question id to "select" or "report". Appending questions moves none of the others.

    Within a kind, a seeded coin sends each consecutive pair to opposite halves.
    """
    halves = {}
    for question, rank in zip(questions, _ranks_within_kind(questions), strict=True):
        coin = seed_for("halves", seed, question.kind, rank // 2)
        halves[question.id] = _HALVES[(coin + rank) % 2]
    return halves


def _ranks_within_kind(questions: Sequence[Question]) -> list[int]:
    """For each question, how many of its kind come before it."""
    seen: Counter[str] = Counter()
    ranks = []
    for question in questions:
        ranks.append(seen[question.kind])
        seen[question.kind] += 1
    return ranks
