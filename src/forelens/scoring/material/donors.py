"""Whose readouts make each site's floor.

A pool's questions stand in a seeded ring, and each takes the next `DONORS` of them, so that every
question gives as often as it takes. A table of donors is [site, donor]: a site, or -1 for none.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from forelens.records import Question
from forelens.scoring.arrays import paired_keys
from forelens.scoring.material.sites import Sites
from forelens.seeds import digest
from forelens.study import FORESIGHT_LAGS, Study

DONORS = 16
# Fewer would leave a question under three donors, too few to tell their variance.
LEAST_POOL = 4
# A readout this much earlier looks ahead no further than the present position.
TIMING_GAP = FORESIGHT_LAGS[-1]


class Pools:
    """Which questions lend to which."""

    def __init__(self, questions: Sequence[Question], split: Mapping[str, str], study: Study):
        sizes = Counter((split[question.id], question.kind) for question in questions)
        by_kind = study.donors == "kind"
        rings: dict[tuple[str, ...], list[str]] = defaultdict(list)
        pool_of: dict[str, tuple[str, ...]] = {}
        shuffled = sorted(questions, key=lambda question: digest("donors", study.seed, question.id))
        for question in shuffled:
            half = split[question.id]
            rings[half,].append(question.id)
            rings[half, question.kind].append(question.id)
            own_kind = by_kind and sizes[half, question.kind] >= LEAST_POOL
            pool_of[question.id] = (half, question.kind) if own_kind else (half,)

        self.questions = sorted(shuffled, key=lambda question: pool_of[question.id])
        """Half by half, with each question near its donors."""
        self.borrowers = [q for q in self.questions if by_kind and len(pool_of[q.id]) == 1]
        """The questions whose kind is too small to lend to them."""
        self.donors_of: dict[str, list[str]] = {}
        for pool, ring in rings.items():
            steps = range(1, min(DONORS + 1, len(ring)))
            for place, question_id in enumerate(ring):
                if pool_of[question_id] == pool:
                    self.donors_of[question_id] = [ring[(place + s) % len(ring)] for s in steps]


def other_questions(sites: Sites, pools: Pools) -> np.ndarray:
    """Each donor's site with the nearest offset. Ties go to the earlier offset, then sample."""
    number = {question.id: index for index, question in enumerate(sites.questions)}
    lenders = np.full((len(number), DONORS), -1)
    for question_id, donors in pools.donors_of.items():
        lenders[number[question_id], : len(donors)] = [number[donor] for donor in donors]

    keys, site_of_key = np.unique(paired_keys(sites.question, sites.offset), return_index=True)
    table = np.empty((len(sites), DONORS), np.int32)
    for slot in range(DONORS):
        lender = lenders[sites.question, slot]
        wanted = paired_keys(lender, sites.offset)
        # Another question's keys are further away than any of the lender's own.
        after = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        before = (after - 1).clip(min=0)
        earlier = np.abs(keys[before] - wanted) <= np.abs(keys[after] - wanted)
        table[:, slot] = np.where(lender >= 0, site_of_key[np.where(earlier, before, after)], -1)
    return table


def earlier_in_trace(sites: Sites) -> np.ndarray:
    """The latest `DONORS` sites of the same trace that are at least `TIMING_GAP` tokens earlier."""
    keys = paired_keys(sites.trace, sites.position)
    stop = np.searchsorted(keys, keys - TIMING_GAP, side="right")
    table = stop[:, None] - np.arange(1, DONORS + 1)
    first_of_trace = np.searchsorted(sites.trace, sites.trace)
    return np.where(table >= first_of_trace[:, None], table, -1).astype(np.int32)
