"""The verdicts on each lens, in a word and a sentence. `conclusions` sums them up."""

import math
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import pandas as pd

from forelens.records import ALL_KINDS, LOGIT, OUTPUT, REPORT, TEXT, Verdict
from forelens.scoring.intervals import INCONCLUSIVE, LEAST_QUESTIONS, TOO_FEW, Effect
from forelens.scoring.metrics import (
    FORESIGHT,
    LIFT_VERDICTS,
    Measure,
    headline_measures,
    margins,
)
from forelens.scoring.summary import HITS, TOP_TOKEN, competing
from forelens.settings import Study
from forelens.store.manifest import Manifest
from forelens.wording import (
    capitalised,
    counted,
    effect_phrase,
    lens_phrase,
    listed,
    percentage,
    shortened,
    with_interval,
)

_DIFFERENCE_CLAIMS = {
    "better": "{lens} does better than {against} on {measure}",
    "worse": "{lens} does worse than {against} on {measure}",
    "equivalent": "{lens} and {against} are equivalent on {measure}",
    "neither beats its floor": "neither {lens} nor {against} beats its floor on {measure}",
}
UNDECIDED = {
    TOO_FEW: "There are too few questions to tell {}",
    INCONCLUSIVE: "It is inconclusive {}",
}
# Where several things must all hold, one that doesn't settles it, whatever is unknown of the rest.
PRECEDENCE = ("no", TOO_FEW, INCONCLUSIVE, "yes")
ONE_KIND = "one kind"
TOPICS = {
    **{measure.metric: verdict.question for measure, verdict in LIFT_VERDICTS.items()},
    TEXT: "Is that more than the text alone tells?",
    "special lens": "Does it take a special lens?",
    "kinds": "Does it hold for every kind of question?",
    "agreement": "Do the lenses agree?",
}


@dataclass(frozen=True)
class Evidence:
    """A run's tables, from which verdicts are read."""

    manifest: Manifest
    study: Study
    scores: pd.DataFrame
    comparisons: pd.DataFrame
    agreement: pd.DataFrame

    @property
    def lenses(self) -> list[str]:
        return self.manifest.lens_names

    def verdicts(self) -> list[Verdict]:
        """Those on each lens, in the order of `TOPICS`."""
        lenses = self.lenses
        pairs = list(combinations(lenses, 2)) or [(lens, OUTPUT) for lens in lenses]
        with_text = [(lens, text) for lens in lenses if (text := self.text_for(lens))]
        return [
            *(self.on_lift(lens, measure) for measure in LIFT_VERDICTS for lens in lenses),
            *(self.on_difference(TEXT, *pair, FORESIGHT) for pair in with_text),
            *(
                self.on_difference("special lens", lens, against, measure)
                for measure in headline_measures(self.study.horizons)
                for against in (LOGIT, OUTPUT)
                for lens in lenses
                if lens != against
                if against in (*lenses, OUTPUT)
            ),
            *map(self.on_kinds, lenses),
            *(self.on_agreement(lens, other) for lens, other in pairs),
        ]

    def text_for(self, lens: str) -> str | None:
        """The `text` baseline that a lens is set against: its own, or else the run's first."""
        names = self.manifest.text_baselines
        return names.get(lens, TEXT) if names else None

    def rows(self, readout: str, measure: Measure, half: str = REPORT) -> dict[str, Any]:
        """A readout's row for each kind, at its chosen layer."""
        rows = measure.rows(self.scores[self.scores["chosen"]])
        rows = rows[(rows["split"] == half) & (rows["lens"] == readout)]
        return {row.kind: row for row in rows.itertuples()}

    def lift(self, readout: str, measure: Measure) -> Effect:
        row = self.rows(readout, measure)[ALL_KINDS]
        return self._effect(row, row.lift, measure)

    def lifts_by_kind(self, lens: str) -> dict[str, Effect]:
        rows = self.rows(lens, FORESIGHT)
        return {k: self._effect(r, r.lift, FORESIGHT) for k, r in rows.items() if k != ALL_KINDS}

    def difference(self, lens: str, against: str, measure: Measure = FORESIGHT) -> Effect:
        rows = measure.rows(self.comparisons)
        (row,) = rows[(rows["lens"] == lens) & (rows["against"] == against)].itertuples()
        return self._effect(row, row.difference, measure)

    def unknown_training(self, lens: str) -> str:
        """A sentence for a lens that may have been trained on the reported questions."""
        (record,) = (each for each in self.manifest.lenses if each.name == lens)
        return " forelens can't tell what this lens was trained on." if record.may_leak else ""

    def on_lift(self, lens: str, measure: Measure) -> Verdict:
        effect, layer = self.lift(lens, measure), self.rows(lens, measure)[ALL_KINDS].layer
        answer, said = effect.judge_lift(), LIFT_VERDICTS[measure]
        thought = "thought" if self.manifest.model.reasoning == "native" else "prompted reasoning"
        claim = {"yes": said.yes, "no": said.no}.get(answer) or UNDECIDED[answer].format(
            said.whether
        )
        claim = claim.format(lens=lens_phrase(lens), thought=thought)
        sentence = (
            f"{capitalised(claim)}: its {measure.metric} lift at layer {layer} is "
            f"{worded(effect)}.{caveat(effect, answer)}{self._on_choice(lens, measure)}"
            f"{self.unknown_training(lens)}"
        )
        return verdict_on(effect, measure.metric, answer, sentence, lens, metric=measure.metric)

    def on_difference(self, topic: str, lens: str, against: str, measure: Measure) -> Verdict:
        effect = self.difference(lens, against, measure)
        lifts = [self.lift(each, measure).judge_lift() for each in (lens, against)]
        answer = effect.judge_difference(lifts)
        claim = difference_claim(answer, lens_phrase(lens), lens_phrase(against), measure)
        sentence = f"{claim}: the difference in lift is {worded(effect)}.{caveat(effect, answer)}"
        return verdict_on(effect, topic, answer, sentence, lens, against, measure.metric)

    def on_kinds(self, lens: str) -> Verdict:
        effects = self.lifts_by_kind(lens)
        answers = {kind: effect.judge_lift() for kind, effect in effects.items()}
        kinds = sorted(effects, key=lambda kind: PRECEDENCE.index(answers[kind]))
        answer, subject = answers[kinds[0]], f"foresight through {lens_phrase(lens)}"
        if len(kinds) == 1 and answer != TOO_FEW:
            answer, claim = ONE_KIND, f"there is only one kind of question to show {subject}"
        elif answer in UNDECIDED:
            claim = UNDECIDED[answer].format(f"whether {subject} holds for every kind")
        else:
            claim = f"{subject} {'holds' if answer == 'yes' else 'does not hold'} for every kind"
        lifts = listed([f"{shortened(kind)} {worded(effects[kind])}" for kind in kinds], "; ")
        sentence = f"{capitalised(claim)}. Lift by kind: {lifts}."
        if answer == TOO_FEW:
            sentence += f" A verdict needs {LEAST_QUESTIONS} reported questions of each kind."
        overall = self.lift(lens, FORESIGHT)
        return verdict_on(overall, "kinds", answer, sentence, lens, metric=FORESIGHT.metric)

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

    def _on_choice(self, lens: str, measure: Measure) -> str:
        if (measure.rows(competing(self.scores, self.manifest, lens))["low"] > 0).any():
            return ""
        return " No layer beat its floor on the select half, so the choice of layer means nothing."

    def _effect(self, row: Any, mean: float, measure: Measure) -> Effect:
        margin = margins(self.study)[measure.family]
        return Effect(mean, row.low, row.high, row.questions, row.targets, margin)


def difference_claim(answer: str, lens: str, against: str, measure: Measure) -> str:
    """What `Effect.judge_difference` found between two named readouts."""
    claim = _DIFFERENCE_CLAIMS.get(answer) or UNDECIDED[answer].format(
        "whether {lens} differs from {against} on {measure}"
    )
    return capitalised(claim.format(lens=lens, against=against, measure=measure.phrase))


def caveat(effect: Effect, answer: str) -> str:
    """Any sentence that qualifies an answer: how small the effect is, or how thin the evidence."""
    margin = f"the margin of {effect.margin:g}"
    if answer == TOO_FEW:
        return (
            f" That rests on {counted(effect.questions, 'reported question')}, and a verdict "
            f"needs {LEAST_QUESTIONS}."
        )
    if not effect.inside_margin:
        return ""
    if answer == INCONCLUSIVE and not effect.enough_targets:
        return f" That is inside {margin}, but on only {counted(effect.targets, effect.unit)}."
    if answer in ("yes", "better", "worse"):
        return f" The effect is small: inside {margin}."
    return f" That is inside {margin}."


def worded(effect: Effect) -> str:
    return effect_phrase(effect.mean, effect.low, effect.high)


def in_brackets(effect: Effect) -> str:
    return with_interval(effect.mean, effect.low, effect.high)


def _finite(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def verdict_on(
    effect: Effect,
    topic: str,
    answer: str,
    sentence: str,
    lens: str | None = None,
    against: str | None = None,
    metric: str | None = None,
) -> Verdict:
    figures = map(_finite, (effect.mean, effect.low, effect.high))
    return Verdict(topic, answer, sentence, lens, against, metric, *figures)
