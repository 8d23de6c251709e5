"""The study's questions, each answered in a word and a sentence."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import pandas as pd

from forelens.records import ALL_KINDS, OUTPUT, REPORT, Verdict
from forelens.scoring.intervals import INCONCLUSIVE, LEAST_QUESTIONS, TOO_FEW, Effect
from forelens.scoring.metrics import (
    FORESIGHT,
    LIFT_VERDICTS,
    Measure,
    headline_measures,
    margins,
)
from forelens.scoring.scored_run import ScoredRun
from forelens.scoring.summary import HITS, TOP_TOKEN
from forelens.settings import Study
from forelens.wording import (
    capitalised,
    counted,
    effect_phrase,
    lens_phrase,
    listed,
    percentage,
    roughly,
    shortened,
)

_DIFFERENCE_CLAIMS = {
    "better": "{lens} does better than {against} on {measure}",
    "worse": "{lens} does worse than {against} on {measure}",
    "equivalent": "{lens} and {against} are equivalent on {measure}",
    "neither beats its floor": "neither {lens} nor {against} beats its floor on {measure}",
}
_UNDECIDED = {
    TOO_FEW: "There are too few questions to tell {}",
    INCONCLUSIVE: "It is inconclusive {}",
}
TOPICS = {
    **{measure.metric: verdict.question for measure, verdict in LIFT_VERDICTS.items()},
    "special lens": "Does it take a special lens?",
    "kinds": "Does it hold for every kind of question?",
    "agreement": "Do the lenses agree?",
}


def study_verdicts(
    run: ScoredRun,
    study: Study,
    scores: pd.DataFrame,
    comparisons: pd.DataFrame,
    agreement: pd.DataFrame,
) -> list[Verdict]:
    """The verdicts that a run's tables give, in the order of `TOPICS`."""
    lenses = [lens.name for lens in run.manifest.lenses]
    reasoning, questions = run.manifest.model.reasoning, len(run.questions)
    tables = _Tables(scores, comparisons, agreement, study, reasoning, questions)
    pairs = list(combinations(lenses, 2)) or [(lens, OUTPUT) for lens in lenses]
    return [
        *(tables.on_lift(lens, measure) for measure in LIFT_VERDICTS for lens in lenses),
        *tables.on_differences(),
        *map(tables.on_kinds, lenses),
        *(tables.on_agreement(lens, other) for lens, other in pairs),
    ]


@dataclass(frozen=True)
class _Tables:
    """A run's tables, from which verdicts are read."""

    scores: pd.DataFrame
    comparisons: pd.DataFrame
    agreement: pd.DataFrame
    study: Study
    reasoning: str
    questions: int
    """In the whole run, of which about half are reported."""

    def on_lift(self, lens: str, measure: Measure) -> Verdict:
        row = self._reported(lens, measure)[ALL_KINDS]
        effect = self._effect(row, row.lift, measure)
        answer = effect.judge_lift()
        thought = "thought" if self.reasoning == "native" else "prompted reasoning"
        said = LIFT_VERDICTS[measure]
        claim = {"yes": said.yes, "no": said.no}.get(answer) or _UNDECIDED[answer].format(
            said.whether
        )
        claim = claim.format(lens=lens_phrase(lens), thought=thought)
        sentence = (
            f"{capitalised(claim)}: its {measure.metric} lift at layer {row.layer} is "
            f"{_figure(effect)}.{caveat(effect, answer, self.questions)}"
        )
        return _verdict(measure.metric, answer, sentence, effect, lens, metric=measure.metric)

    def on_differences(self) -> Iterator[Verdict]:
        for measure in headline_measures(self.study.horizons):
            for row in measure.rows(self.comparisons).itertuples():
                lifts = (self._reported(lens, measure) for lens in (row.lens, row.against))
                effect = self._effect(row, row.difference, measure)
                answer = effect.judge_difference(
                    either_beats_floor=any(lift[ALL_KINDS].low > 0 for lift in lifts)
                )
                claim = difference_claim(
                    answer, lens_phrase(row.lens), lens_phrase(row.against), measure
                )
                sentence = (
                    f"{claim}: the difference in lift is "
                    f"{_figure(effect)}.{caveat(effect, answer, self.questions)}"
                )
                yield _verdict(
                    "special lens", answer, sentence, effect, row.lens, row.against, measure.metric
                )

    def on_kinds(self, lens: str) -> Verdict:
        effects = {
            kind: self._effect(row, row.lift, FORESIGHT)
            for kind, row in self._reported(lens, FORESIGHT).items()
        }
        overall = effects.pop(ALL_KINDS)
        answers = {kind: effect.judge_lift() for kind, effect in effects.items()}
        # One kind without foresight settles the question, whatever is unknown of the others.
        precedence = ["no", TOO_FEW, INCONCLUSIVE, "yes"]
        kinds = sorted(effects, key=lambda kind: precedence.index(answers[kind]))
        answer, subject = answers[kinds[0]], f"foresight through {lens_phrase(lens)}"
        if len(kinds) == 1 and answer != TOO_FEW:
            answer, claim = "one kind", f"there is only one kind of question to show {subject}"
        elif answer in _UNDECIDED:
            claim = _UNDECIDED[answer].format(f"whether {subject} holds for every kind")
        else:
            claim = f"{subject} {'holds' if answer == 'yes' else 'does not hold'} for every kind"
        lifts = listed([f"{shortened(kind)} {_figure(effects[kind])}" for kind in kinds], "; ")
        sentence = f"{capitalised(claim)}. Lift by kind: {lifts}."
        if answer == TOO_FEW:
            sentence += f" A verdict needs {LEAST_QUESTIONS} reported questions of each kind."
        elif answer == INCONCLUSIVE:
            unsettled = (effects[kind] for kind in kinds if answers[kind] == INCONCLUSIVE)
            sentence += caveat(max(unsettled, key=Effect.growth_to_settle), answer, self.questions)
        return _verdict("kinds", answer, sentence, overall, lens, metric=FORESIGHT.metric)

    def on_agreement(self, lens: str, other: str) -> Verdict:
        pair = self.agreement[(self.agreement["lens"] == lens) & (self.agreement["other"] == other)]
        rows = {row.measure: row for row in pair.itertuples()}
        top, hits = rows[TOP_TOKEN], rows[HITS]
        both = f"{lens_phrase(lens)} and {lens_phrase(other)}"
        if hits.questions < LEAST_QUESTIONS:
            answer = TOO_FEW
        else:
            answer = "yes" if hits.low > 0.5 else "no" if hits.high < 0.5 else "partly"
        claim = {
            "yes": f"{both} mostly hit the same target words",
            "no": f"{both} mostly hit different target words",
            "partly": f"{both} partly hit the same target words",
            TOO_FEW: f"there are too few questions with a hit to tell whether {both} agree",
        }[answer]
        sentence = (
            f"{capitalised(claim)}: the overlap of their hits is "
            f"{percentage(hits.value, hits.low, hits.high)}, and that of their top tokens is "
            f"{percentage(top.value, top.low, top.high)}."
        )
        figures = map(_finite, (hits.value, hits.low, hits.high))
        return Verdict("agreement", answer, sentence, lens, other, HITS, *figures)

    def _reported(self, lens: str, measure: Measure) -> dict[str, Any]:
        """A lens's row for each kind, at its chosen layer."""
        rows = measure.rows(self.scores[self.scores["chosen"]])
        rows = rows[(rows["split"] == REPORT) & (rows["lens"] == lens)]
        return {row.kind: row for row in rows.itertuples()}

    def _effect(self, row: Any, mean: float, measure: Measure) -> Effect:
        margin = margins(self.study)[measure.family]
        return Effect(mean, row.low, row.high, row.questions, row.targets, margin)


def difference_claim(answer: str, lens: str, against: str, measure: Measure) -> str:
    """What `Effect.judge_difference` found between two named readouts."""
    claim = _DIFFERENCE_CLAIMS.get(answer) or _UNDECIDED[answer].format(
        "whether {lens} differs from {against} on {measure}"
    )
    return capitalised(claim.format(lens=lens, against=against, measure=measure.phrase))


def caveat(effect: Effect, answer: str, questions: int) -> str:
    """Any sentences that qualify an answer: how small the effect is, or what would settle it."""
    margin = f"the margin of {effect.margin:g}"
    if answer == TOO_FEW:
        return (
            f" That rests on {counted(effect.questions, 'reported question')}, and a verdict "
            f"needs {LEAST_QUESTIONS}."
        )
    if answer == INCONCLUSIVE:
        needed = max(questions * effect.growth_to_settle(), questions + 1)
        scarce = f" That is inside {margin}, but on only {counted(effect.targets, 'target')}."
        return (
            f"{scarce if effect.inside_margin else ''} "
            f"A run of about {roughly(needed)} questions would settle it."
        )
    if not effect.inside_margin:
        return ""
    if answer in ("yes", "better", "worse"):
        return f" The effect is small: inside {margin}."
    return f" That is inside {margin}."


def _figure(effect: Effect) -> str:
    return effect_phrase(effect.mean, effect.low, effect.high)


def _finite(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def _verdict(
    topic: str,
    answer: str,
    sentence: str,
    effect: Effect,
    lens: str,
    against: str | None = None,
    metric: str | None = None,
) -> Verdict:
    figures = map(_finite, (effect.mean, effect.low, effect.high))
    return Verdict(topic, answer, sentence, lens, against, metric, *figures)
