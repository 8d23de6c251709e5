"""The study's four answers. Each rests on one lens, which is chosen on the `select` half."""

import math
from collections.abc import Callable

from forelens.records import ALL_KINDS, FUTURE, JACOBIAN, LOGIT, OUTPUT, SELECT, Verdict
from forelens.scoring.intervals import INCONCLUSIVE, LEAST_QUESTIONS, TOO_FEW, Effect
from forelens.scoring.metrics import FORESIGHT, TIMING, Measure
from forelens.scoring.verdicts import (
    ONE_KIND,
    PRECEDENCE,
    UNDECIDED,
    Evidence,
    caveat,
    in_brackets,
    verdict_on,
)
from forelens.wording import lens_phrase, shortened

NOT_TESTED = "not tested"

QUESTIONS = {
    "holds words": "Does the state hold words before they are written?",
    "beyond the text": "Is that more than the topic and the recent words?",
    "special lens": "Does it take a special lens?",
    "kinds": "Does it hold for every kind of question?",
    "used": "Does the model use these words?",
}
"""By topic. `steer` answers the last."""

# The claim if yes, the claim if no, and the question if neither.
_CLAIMS = {
    "holds words": (
        "The state holds words before they are written",
        "No lens reads words before they are written",
        "whether the state holds words before they are written",
    ),
    "beyond the text": (
        "The state holds more than the topic and the recent words",
        "No lens reads more than the topic and the recent words",
        "whether the state holds more than the topic and the recent words",
    ),
    "special lens": (
        "It takes a special lens",
        "It takes no special lens",
        "whether it takes a special lens",
    ),
    "kinds": (
        "It holds for every kind of question",
        "It does not hold for every kind of question",
        "whether it holds for every kind of question",
    ),
}


def study_conclusions(evidence: Evidence) -> list[Verdict]:
    lens = _best(evidence.lenses, lambda each: _on_select(evidence, each, FORESIGHT))
    return [
        _holds_words(evidence, lens),
        _beyond_the_text(evidence),
        _special_lens(evidence),
        _kinds(evidence, lens),
    ]


def _holds_words(evidence: Evidence, lens: str) -> Verdict:
    lift = evidence.lift(lens, FORESIGHT)
    figures = f"{lens_phrase(lens)} has a foresight lift of {in_brackets(lift)}"
    if text := evidence.text_for(lens):
        figures += f", and the text alone {in_brackets(evidence.lift(text, FORESIGHT))}"
    answer = lift.judge_lift()
    figures += f".{caveat(lift, answer)}{evidence.unknown_training(lens)}"
    return _conclusion("holds words", answer, figures, lift, lens, metric=FORESIGHT.metric)


def _beyond_the_text(evidence: Evidence) -> Verdict:
    def weaker_half(lens: str) -> float:
        timing, text = _on_select(evidence, lens, TIMING), evidence.text_for(lens)
        if text is None:
            return timing
        lead = _on_select(evidence, lens, FORESIGHT) - _on_select(evidence, text, FORESIGHT)
        return min(timing, lead)

    lens = _best(evidence.lenses, weaker_half)
    timing, text = evidence.lift(lens, TIMING), evidence.text_for(lens)
    figures = f"{lens_phrase(lens)} has a timing lift of {in_brackets(timing)}"
    if text is None:
        answers = [timing.judge_lift(), INCONCLUSIVE]
        figures += ", but with no future lens there is no text baseline: see `forelens fit future`."
    else:
        lead = evidence.difference(lens, text)
        answers = [timing.judge_lift(), _judge_gain(lead)]
        figures += f", and its foresight differs from the text alone's by {in_brackets(lead)}."
    figures += evidence.unknown_training(lens)
    answer = min(answers, key=PRECEDENCE.index)
    return _conclusion("beyond the text", answer, figures, timing, lens, text, TIMING.metric)


def _special_lens(evidence: Evidence) -> Verdict:
    def of_kind(kind: str) -> list[str]:
        return [lens.name for lens in evidence.manifest.lenses if lens.kind == kind]

    def best_of(kind: str) -> str:
        return _best(of_kind(kind), lambda lens: _on_select(evidence, lens, FORESIGHT))

    clause = ""
    if of_kind(FUTURE):
        gain = in_brackets(evidence.difference(future := best_of(FUTURE), OUTPUT))
        clause = f" Trained for it, {lens_phrase(future)} differs from the output by {gain}."
    if not (of_kind(JACOBIAN) and LOGIT in evidence.lenses):
        sentence = f"That was not tested: it needs a Jacobian lens, beside the logit lens.{clause}"
        return Verdict("special lens", NOT_TESTED, sentence)
    lens = best_of(JACOBIAN)
    leads = {against: evidence.difference(lens, against) for against in (LOGIT, OUTPUT)}
    weakest = min(leads, key=lambda a: (PRECEDENCE.index(_judge_gain(leads[a])), leads[a].low))
    figures = (
        f"the foresight of {lens_phrase(lens)} differs from the logit lens's by "
        f"{in_brackets(leads[LOGIT])}, and from the output's by "
        f"{in_brackets(leads[OUTPUT])}.{clause}"
    )
    lead = leads[weakest]
    return _conclusion(
        "special lens", _judge_gain(lead), figures, lead, lens, weakest, FORESIGHT.metric
    )


def _kinds(evidence: Evidence, lens: str) -> Verdict:
    lifts, answer = evidence.lifts_by_kind(lens), evidence.on_kinds(lens).answer
    kind = min(lifts, key=lambda k: (PRECEDENCE.index(lifts[k].judge_lift()), lifts[k].low))
    if answer == ONE_KIND:
        sentence = f"There is only one kind of question: {shortened(kind)}."
        return verdict_on(lifts[kind], "kinds", answer, sentence, lens, metric=FORESIGHT.metric)
    figures = (
        f"through {lens_phrase(lens)}, the weakest is {shortened(kind)}, with a lift of "
        f"{in_brackets(lifts[kind])}."
    )
    if answer == TOO_FEW:
        figures += f" A verdict needs {LEAST_QUESTIONS} reported questions of each kind."
    return _conclusion("kinds", answer, figures, lifts[kind], lens, metric=FORESIGHT.metric)


def _judge_gain(lead: Effect) -> str:
    """Whether one readout beats another. A lead that can't reach the margin is none."""
    answer = lead.judge_lift()
    ruled_out = answer == INCONCLUSIVE and lead.high < lead.margin and lead.enough_targets
    return "no" if ruled_out else answer


def _on_select(evidence: Evidence, readout: str, measure: Measure) -> float:
    return evidence.rows(readout, measure, SELECT)[ALL_KINDS].lift


def _best(lenses: list[str], merit: Callable[[str], float]) -> str:
    """Ties, and lenses with no figure, go by the run's order."""
    return max(lenses, key=lambda lens: -math.inf if math.isnan(m := merit(lens)) else round(m, 12))


def _conclusion(
    topic: str,
    answer: str,
    figures: str,
    effect: Effect,
    lens: str,
    against: str | None = None,
    metric: str | None = None,
) -> Verdict:
    yes, no, question = _CLAIMS[topic]
    claim = {"yes": yes, "no": no}.get(answer) or UNDECIDED[answer].format(question)
    return verdict_on(effect, topic, answer, f"{claim}: {figures}", lens, against, metric)
