"""How figures, metrics and topics are written, on the page and in the terminal alike."""

import re
from typing import Any

import pandas as pd

MISSING = "n/a"

METRICS = {
    "raw": "Raw recall",
    "skip_next": "Recall, next token excluded",
    "not_next": "Recall, and not the next token at all",
    "foresight": "Foresight",
    "timing": "Timing",
}
TOPICS = {
    "foresight": "Does the state hold words before they are written?",
    "timing": "Is that more than knowing the topic?",
    "special lens": "Does it take a special lens?",
    "kinds": "Does it hold for every kind of question?",
    "agreement": "Do the lenses agree?",
    "remove": "Does the model use a word that it holds?",
    "plant": "Is a planted word written later?",
    "swap": "Does the answer follow a swapped entity?",
    "accuracy": "Does thinking help?",
    "readability": "Are the unspoken step and the answer held before they are written?",
    "thinking": "Does writing the steps down replace holding them?",
}
REASONING = {"native": "native thinking", "prompted": "prompted reasoning"}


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
