"""From one figure a trial to means, paired contrasts and answers.

Figures are averaged within a question, and intervals are over questions. Shares are often all 0,
which would give an interval of no width. So their variance is taken to be at least what two trials
that came out otherwise would give: no hit in n trials then reaches to about 3 / n.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from forelens.records import JACOBIAN, LOGIT, Verdict
from forelens.scoring.intervals import INCONCLUSIVE, TOO_FEW, Effect, mean_interval
from forelens.scoring.verdicts import caveat, in_brackets, verdict_on

if TYPE_CHECKING:
    from forelens.experiments.base import Trials

# The directions of an edit, beside those of the lenses.
UNRELATED, RANDOM, NONE = "unrelated", "random", "none"
TOO_WEAK = "model too weak"

EFFECT_COLUMNS = (
    dict.fromkeys(("experiment", "condition", "direction"), str)
    | {"dose": float, "outcome": str}
    | dict.fromkeys(("value", "low", "high"), float)
    | dict.fromkeys(("trials", "questions"), int)
)
Row = tuple[object, ...]

_AGAINST_LOGIT = {
    "better": "The Jacobian direction does more than the logit lens's",
    "worse": "The Jacobian direction does less than the logit lens's",
    "equivalent": "The two lenses' directions are equivalent",
    INCONCLUSIVE: "It is inconclusive whether the two lenses' directions differ",
}


class EffectColumn(NamedTuple):
    """A column of figures, one a trial, and how to show it."""

    column: str
    label: str
    share: bool = False
    """Its figures are hits and misses, or differences between those."""
    signed: bool = False


def effect_of(values: pd.Series, margin: float = 0.0, *, share: bool = False) -> Effect:
    """The mean of `values`, indexed by `question_id`, with its interval. NaN is left out."""
    values = values.astype(float).dropna()
    means = values.groupby(level="question_id").mean()
    if share and len(values):
        interval = mean_interval(means, least_variance=2 * len(means) / len(values) ** 2)
        most = max(1, values.abs().max())
        mean, low, high = np.clip(interval, -most, most).tolist()
    else:
        mean, low, high = mean_interval(means)
    return Effect(mean, low, high, len(means), len(values), margin, unit="trial")


def effect_rows(experiment: str, trials: pd.DataFrame, *outcomes: EffectColumn) -> Iterator[Row]:
    """A row of effects for each outcome in each condition, direction and dose that `trials` has."""
    unstated = {"condition": "", "direction": NONE, "dose": np.nan}
    trials = trials.assign(**{k: v for k, v in unstated.items() if k not in trials})
    groups = trials.set_index("question_id").groupby(list(unstated), sort=False, dropna=False)
    for column, label, share, signed in outcomes:
        for labels, rows in groups:
            effect = effect_of(rows[column], share=share)
            low = np.maximum(effect.low, 0) if share and not signed else effect.low
            sizes = effect.targets, effect.questions
            if effect.targets:
                yield experiment, *labels, label, effect.mean, low, effect.high, *sizes


def by_direction(trials: pd.DataFrame, column: str, pairing: Sequence[str]) -> pd.DataFrame:
    """A column as [trial, direction], for paired contrasts. `pairing` tells trials apart."""
    table = trials.pivot(index=["question_id", *pairing], columns="direction", values=column)
    return table.astype(float)


def joint_verdict(
    topic: str, claims: tuple[str, str, str], evidence: Mapping[str, Effect], falls: bool = False
) -> Verdict:
    """A verdict that is `yes` only if every effect in `evidence`, by its phrase, is above 0.

    `claims` are the claim if yes, the claim if no, and the question if neither. The first effect is
    the verdict's figure. If the effects are `falls`, the sentence gives them as changes.
    """
    judged = [(effect.judge_lift(), effect) for effect in evidence.values()]
    order = (TOO_FEW, "no", INCONCLUSIVE, "yes")
    answer, weakest = min(judged, key=lambda pair: (order.index(pair[0]), pair[1].low))
    yes, no, question = claims
    claim = {
        "yes": yes,
        "no": no,
        INCONCLUSIVE: f"It is inconclusive {question}",
        TOO_FEW: f"There are too few questions to tell {question}",
    }[answer]
    figures = "; ".join(
        f"{phrase} {in_brackets(-effect if falls else effect)}"
        for phrase, effect in evidence.items()
    )
    sentence = f"{claim}: {figures}.{caveat(weakest, answer)}"
    return verdict_on(judged[0][1], topic, answer, sentence, JACOBIAN)


def against_logit(topic: str, gap: Effect, logit: Effect, falls: bool = False) -> Iterator[Verdict]:
    """A verdict on whether it takes the Jacobian lens, if there are questions enough for one."""
    if (answer := gap.judge_difference()) != TOO_FEW:
        difference, own = (in_brackets(-each if falls else each) for each in (gap, logit))
        sentence = (
            f"{_AGAINST_LOGIT[answer]}: the difference is {difference}, and the logit lens's own "
            f"effect {own}."
        )
        yield verdict_on(gap, topic, answer, sentence, JACOBIAN, against=LOGIT)


def band_notes(trials: "Trials") -> Iterator[str]:
    """Which layers were edited, and whether the run would now choose others."""
    lens, band = trials.settings["lens"], trials.settings["band"]
    span = f"layers {band[0]} to {band[-1]}" if len(band) > 1 else f"layer {band[0]}"
    yield f"The band is {span}, chosen on the select half. Figures are from the report half."
    layers = trials.chosen_layers
    if lens in layers and (chosen := layers[lens]["foresight"]) != band[-1]:
        yield (
            f"The run now chooses layer {chosen} for the lens {lens}. "
            "The band was kept, so that all trials are alike. To start again with the new "
            f"layer, move the folder trials/{trials.name} away."
        )


def too_weak(topic: str, reason: str) -> Verdict:
    return Verdict(topic, TOO_WEAK, f"The model is too weak for a verdict: {reason}.", JACOBIAN)
