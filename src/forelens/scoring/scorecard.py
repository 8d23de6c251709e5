"""Everything that scoring finds in a run."""

from dataclasses import dataclass, field

import pandas as pd

from forelens.records import Verdict


@dataclass(frozen=True)
class Findings:
    """The outcome of `steering` or `thinking`."""

    effects: pd.DataFrame
    """experiment, condition, direction, dose, outcome, value, low, high, trials, questions."""
    verdicts: list[Verdict]
    counts: dict[str, int]
    """A plain phrase, such as "entities of several tokens", to how many were left out."""
    notes: list[str]


@dataclass(frozen=True)
class Scorecard:
    scores: pd.DataFrame
    """lens, layer, split, kind, metric, horizon, value, floor, lift, low, high, positions,
    questions, targets, chosen. `chosen` marks the rows at the layer chosen for that lens and
    metric, and every baseline's. The other tables hold the `report` half at those layers."""
    comparisons: pd.DataFrame
    """lens, against, metric, horizon, difference, low, high, questions, targets: paired lifts."""
    lags: pd.DataFrame
    """lens, layer, first_lag, last_lag, value, floor, lift, low, high, positions, questions,
    targets."""
    agreement: pd.DataFrame
    """lens, other, measure, value, low, high, questions."""
    by_question: pd.DataFrame
    """lens, metric, horizon, question_id, kind, value, floor, lift, donor_variance, targets."""
    split: dict[str, str]
    chosen_layers: dict[str, dict[str, int]]
    """Lens to its "published" and "foresight" layers."""
    verdicts: list[Verdict]
    counts: dict[str, int]
    """A plain phrase, such as "traces cut off", to its number."""
    unread_traces: list[tuple[str, int]]
    """The traces whose thought has no eligible position."""
    notes: list[str]
    experiments: dict[str, Findings] = field(default_factory=dict)
    margins: dict[str, float] = field(default_factory=dict)
    """The "published" and "foresight" margins that the verdicts used."""
    question_digests: dict[str, str] = field(default_factory=dict)
    """Question id to a digest of its text, by which runs are paired."""
