"""How figures, lists and names are written in sentences, pages and the terminal."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from forelens.records import OUTPUT, RAW, TEXT

LONGEST_LIST = 6
LONGEST_NAME = 40

MISSING = "n/a"
REASONING = {"native": "native thinking", "prompted": "prompted reasoning", RAW: "raw text"}


def effect_phrase(mean: float, low: float, high: float) -> str:
    """A signed effect, with a fourth decimal where three would hide which side of 0 it is on."""
    close = any(0 < abs(number) < 0.0005 for number in (mean, low, high))
    return _interval_phrase(mean, low, high, "+.4f" if close else "+.3f")


def percentage(mean: float, low: float, high: float) -> str:
    return _interval_phrase(mean, low, high, ".0%")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def listed(items: Sequence[str], separator: str = ", ") -> str:
    rest = len(items) - LONGEST_LIST
    return separator.join([*items[:LONGEST_LIST], *([f"and {rest:,} more"] if rest > 0 else [])])


def shortened(name: str, longest: int = LONGEST_NAME) -> str:
    """Without its middle, as long names often differ only at their ends."""
    end = longest // 3
    return name if len(name) <= longest else f"{name[: longest - end - 1]}…{name[-end:]}"


def distinct_short_names(names: Iterable[str], longest: int) -> dict[str, str]:
    """Each name shortened, and numbered if another then reads the same."""
    short = {name: shortened(name, longest) for name in names}
    uses = Counter(short.values())
    return {
        name: label if uses[label] == 1 else f"{label} ({number})"
        for number, (name, label) in enumerate(short.items(), 1)
    }


def lens_phrase(lens: str) -> str:
    if lens == OUTPUT:
        return "the model's own output"
    if lens.partition(" (")[0] == TEXT:
        return "the text alone"
    return f"the {'Jacobian' if lens == 'jacobian' else lens} lens"


def capitalised(phrase: str) -> str:
    return phrase[:1].upper() + phrase[1:]


def _interval_phrase(mean: float, low: float, high: float, style: str) -> str:
    if math.isnan(mean):
        return "n/a"
    if math.isnan(low):
        return f"{mean:{style}} (no interval)"
    return f"{mean:{style}} (95% interval {low:{style}} to {high:{style}})"


def claim_and_evidence(sentence: str) -> tuple[str, str]:
    """A verdict, cut after its first clause, so that a page can be skimmed."""
    claim = re.match(r".*?[:.](?= )", sentence)
    return (claim.group(), sentence[claim.end() + 1 :]) if claim else (sentence, "")


def figure(value: float | None, *, signed: bool = False) -> str:
    if value is None or pd.isna(value):
        return MISSING
    # Adding zero turns a rounded -0.0 into 0.0.
    return format(round(value, 3) + 0.0, ("+" if signed else "") + ".3f")


def with_interval(value: float, low: float, high: float, *, signed: bool = True) -> str:
    interval = "" if pd.isna(low) or pd.isna(high) else f" [{figure(low)}, {figure(high)}]"
    return figure(value, signed=signed) + interval


def lift_phrase(row: Any) -> str:
    """A row of scores, without its value."""
    return f"floor {figure(row.floor)} · lift {with_interval(row.lift, row.low, row.high)}"
