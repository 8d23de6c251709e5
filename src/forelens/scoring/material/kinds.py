"""The names under which kinds of question appear in the tables."""

from collections import Counter
from collections.abc import Collection, Sequence

from forelens.names import ALL_KINDS
from forelens.records import Question

MOST_KINDS = 20


def kind_labels(questions: Sequence[Question]) -> dict[str, str]:
    """Each kind's label, largest first. Past `MOST_KINDS` labels, the smallest kinds share one."""
    sizes = Counter(question.kind for question in questions)
    kinds = sorted(sizes, key=lambda kind: (-sizes[kind], kind))
    named = kinds if len(kinds) <= MOST_KINDS else kinds[: MOST_KINDS - 1]
    labels = dict.fromkeys(kinds, _unlike("other kinds", sizes))
    labels |= {kind: _unlike(kind, sizes) if kind == ALL_KINDS else kind for kind in named}
    return labels


def _unlike(label: str, taken: Collection[str]) -> str:
    while label in taken:
        label += " (kind)"
    return label
