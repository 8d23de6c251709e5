"""The rules that turn an interval into an answer."""

import math
from dataclasses import dataclass

LEAST_QUESTIONS = 12
# Seeing nothing is evidence only if an effect the size of the margin would have given this many.
LEAST_HITS = 10

TOO_FEW = "too few questions"
INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Effect:
    """A lift, or a difference between two lifts, with the evidence behind it."""

    mean: float
    low: float
    high: float
    questions: int
    targets: int
    margin: float

    @property
    def inside_margin(self) -> bool:
        return -self.margin < self.low and self.high < self.margin

    @property
    def enough_targets(self) -> bool:
        return self.targets * self.margin >= LEAST_HITS

    @property
    def beats_zero(self) -> bool:
        return self.low > 0

    def judge_lift(self) -> str:
        if self.questions < LEAST_QUESTIONS:
            return TOO_FEW
        if self.beats_zero:
            return "yes"
        if (self.inside_margin or self.high < 0) and self.enough_targets:
            return "no"
        return INCONCLUSIVE

    def judge_difference(self, *, either_beats_floor: bool = True) -> str:
        if self.questions < LEAST_QUESTIONS:
            return TOO_FEW
        if not either_beats_floor:
            return "neither beats its floor"
        if self.beats_zero:
            return "better"
        if self.high < 0:
            return "worse"
        return "equivalent" if self.inside_margin and self.enough_targets else INCONCLUSIVE

    def growth_to_settle(self) -> float:
        """How many times as many questions would give an answer, if the mean stayed as it is."""
        half_width, size = (self.high - self.low) / 2, abs(self.mean)
        for_targets = LEAST_HITS / (self.margin * self.targets)
        to_leave_zero = (half_width / size) ** 2 if size else math.inf
        to_fit_margin = (half_width / (self.margin - size)) ** 2 if size < self.margin else math.inf
        if self.mean > 0:
            return min(to_leave_zero, max(to_fit_margin, for_targets))
        return max(min(to_leave_zero, to_fit_margin), for_targets)
