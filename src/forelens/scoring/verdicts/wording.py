"""Figures and lists as they appear in sentences."""

import math
from collections.abc import Sequence

from forelens.names import OUTPUT
from forelens.scoring.measures import FORESIGHT, TIMING, Measure

LONGEST_LIST = 6
LONGEST_NAME = 40


def figure(mean: float, low: float, high: float) -> str:
    """A signed effect, with a fourth decimal where three would hide which side of 0 it is on."""
    close = any(0 < abs(number) < 0.0005 for number in (mean, low, high))
    return _with_interval(mean, low, high, "+.4f" if close else "+.3f")


def percentage(mean: float, low: float, high: float) -> str:
    return _with_interval(mean, low, high, ".0%")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def roughly(count: float) -> str:
    """Rounded up to two significant digits."""
    step = 10 ** max(len(str(int(count))) - 2, 0)
    return f"{math.ceil(count / step) * step:,}"


def listed(items: Sequence[str], separator: str = ", ") -> str:
    rest = len(items) - LONGEST_LIST
    return separator.join([*items[:LONGEST_LIST], *([f"and {rest:,} more"] if rest > 0 else [])])


def shortened(name: str) -> str:
    return name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 1]}…"


def lens_phrase(lens: str) -> str:
    if lens == OUTPUT:
        return "the model's own output"
    return f"the {'Jacobian' if lens == 'jacobian' else lens} lens"


def measure_phrase(measure: Measure) -> str:
    if measure in (FORESIGHT, TIMING):
        return measure.metric
    return f"{measure.metric} at horizon {measure.horizon}"


def capitalised(phrase: str) -> str:
    return phrase[:1].upper() + phrase[1:]


def _with_interval(mean: float, low: float, high: float, style: str) -> str:
    if math.isnan(mean):
        return "n/a"
    if math.isnan(low):
        return f"{mean:{style}} (no interval)"
    return f"{mean:{style}} (95% interval {low:{style}} to {high:{style}})"
