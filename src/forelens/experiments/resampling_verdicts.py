"""What resampling shows: which words can be predicted, and when the answer is decided."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from forelens.experiments.answer_cuts import PARTS, CutThought, why_not_cut
from forelens.experiments.answer_table import answer_table, cut_thoughts
from forelens.experiments.base import Experiment, Topic, Trials
from forelens.experiments.effects import NONE, EffectColumn, effect_of, effect_rows
from forelens.experiments.resampled_words import RESAMPLED, score_resampled
from forelens.records import ALL_KINDS, OUTPUT, Verdict
from forelens.scoring.intervals import INCONCLUSIVE, LEAST_QUESTIONS, TOO_FEW, Effect
from forelens.scoring.verdicts import UNDECIDED, caveat, in_brackets, verdict_on
from forelens.settings import TOP_K
from forelens.wording import counted, lens_phrase, percentage

WORDS, FORCED, HELD, CONTINUED = "words", "forced", "held", "continued"
ANSWERS = "answers"
PREDICTABLE, DECIDED, CHANGED = "predictable", "decided", "changed"

CONTINUED_AT = (0, 3 / 8, 6 / 8)
"""The shares of a thought from which continuations finish it."""
# An answer is called decided only if at least this share of the continuations then reach it.
LEAST_AGREEMENT = 0.75
MARGIN = 0.05

LIFT, CURVES = "foresight lift", "how often the final answer is there"
_PER_THOUGHT = (
    EffectColumn("early", "share decided before it is written", share=True),
    EffectColumn("after", "share of the thought after the decision", share=True),
    EffectColumn("changed", "share whose final answer is not the first", share=True),
    EffectColumn("wavers", "share whose answer differs at some cut", share=True),
    EffectColumn("mended", "share mended by thinking", share=True),
    EffectColumn("spoilt", "share spoilt by thinking", share=True),
)


def judge(trials: Trials) -> None:
    planned = trials.settings["questions"]
    for part, name in {WORDS: WORDS, FORCED: ANSWERS}.items():
        if part in planned:
            trials.count_unasked(part, trials.questions, name)
    if WORDS in planned and (rows := trials.finished(WORDS, PREDICTABLE)) is not None:
        _words(trials, rows)
    if FORCED in planned:
        parts = []
        for part in (FORCED, HELD, CONTINUED):
            if (rows := trials.finished(part, DECIDED)) is None:
                return
            parts.append(rows)
        _answers(trials, *parts)
    trials.note_samples()


def _words(trials: Trials, rows: pd.DataFrame) -> None:
    question = "how many of the coming words can be predicted"
    used = rows.dropna(subset="cut") if len(rows) else rows
    unread = len(trials.planned(WORDS)) - used["question_id"].nunique()
    trials.counts[f"thoughts with no position that has a target, in {WORDS}"] = unread
    if used["question_id"].nunique() < 2:
        trials.verdicts.append(
            Verdict(PREDICTABLE, TOO_FEW, f"{UNDECIDED[TOO_FEW].format(question)}.")
        )
        return
    names, outcomes = score_resampled(trials.run, trials.chosen_layers, used)
    sizes = int(np.count_nonzero(outcomes.positions)), int(outcomes.targets.sum())
    intervals = np.transpose(outcomes.lift_interval()).tolist()
    lifts = {
        name: Effect(mean, low, high, *sizes, trials.run.manifest.study.margin)
        for name, (mean, low, high) in zip(names, intervals, strict=True)
    }
    trials.rows += [
        (WORDS, "", name, np.nan, LIFT, *interval, sizes[1], sizes[0])
        for name, interval in zip(names, intervals, strict=True)
    ]
    own, lens = lifts[RESAMPLED], trials.settings["lens"]
    answer = own.judge_lift()
    claim = {
        "yes": "Letting the model run on predicts some of the coming words",
        "no": "Letting the model run on predicts the coming words no better than its floor",
    }.get(answer) or UNDECIDED[answer].format(question)
    words = counted(min(TOP_K, trials.run.depth.words), "word")
    sentence = (
        f"{claim}: at {words}, fresh continuations have a foresight lift of "
        f"{in_brackets(own)}, and {lens_phrase(lens)} {in_brackets(lifts[lens])}."
        f"{caveat(own, answer)}"
    )
    trials.verdicts.append(verdict_on(own, PREDICTABLE, answer, sentence, RESAMPLED))


def _answers(
    trials: Trials, forced: pd.DataFrame, held: pd.DataFrame, continued: pd.DataFrame
) -> None:
    run, traces = trials.run, trials.run.first_traces
    reasons = (why_not_cut(traces[id_]) for id_ in trials.planned(FORCED))
    trials.counts.update(f"{why}, in {ANSWERS}" for why in reasons if why)
    thoughts = cut_thoughts(forced, run.questions, traces, run.vocabulary)
    usable = {id_: each for id_, each in thoughts.items() if each.final}
    trials.counts["traces whose last forced answer isn't their own"] = len(thoughts) - len(usable)
    unended = sum(each.forced.count("") for each in thoughts.values())
    trials.counts["forced answers that were empty or never ended"] = unended
    if thoughts:
        trials.tables[ANSWERS] = table = answer_table(trials, thoughts, held, continued)
    if not usable:
        sentence = UNDECIDED[TOO_FEW].format(
            "when the answer is decided: no thought could be used."
        )
        trials.verdicts.append(Verdict(DECIDED, TOO_FEW, sentence))
        return
    table = table[table["question_id"].isin(usable)]
    curves = pd.DataFrame(_curves(usable, table, trials.settings["lens"]))
    # Late in a thought, few answers are still unwritten.
    enough = min(LEAST_QUESTIONS, len(usable)) / 2
    known = curves.groupby(["direction", "dose"])["value"].transform("count")
    curves = curves[(known >= enough) | (curves["direction"] == CONTINUED)]
    trials.rows += effect_rows(ANSWERS, curves, EffectColumn("value", CURVES, share=True))
    summary = pd.DataFrame(map(_summary, usable.values()))
    grades = summary["correct"].map({True: "right answers", False: "wrong answers"})
    groups = [summary.assign(condition=ALL_KINDS), summary.assign(condition=grades)]
    if summary["kind"].nunique() > 1:
        groups.append(summary.assign(condition=summary["kind"].map(run.kind_labels)))
    trials.rows += effect_rows(ANSWERS, pd.concat(groups).dropna(subset="condition"), *_PER_THOUGHT)
    table, summary = table.set_index("question_id"), summary.set_index("question_id")
    trials.verdicts += [_decided(trials, summary, table), _changed(summary), _holds(trials, table)]


def _curves(
    thoughts: Mapping[str, CutThought], table: pd.DataFrame, lens: str
) -> Iterator[dict[str, Any]]:
    """Each thought's curves at even shares of it. Between two cuts, a curve runs straight."""
    marks = np.linspace(0, 1, PARTS + 1)
    columns = {"forced": "forced_is_final", "written": "written", "held: floor": f"floor_{lens}"}
    columns |= {f"held: {name}": f"held_{name}" for name in (lens, OUTPUT)}
    for id_, rows in table.groupby("question_id"):
        thought, points = thoughts[id_], {}
        for curve, column in columns.items():
            if len(known := rows.dropna(subset=column)):
                shares, values = known["share_of_thought"], known[column].astype(float)
                points[curve] = marks, np.interp(marks, shares, values, right=np.nan)
        nearest = rows["continued"].iloc[thought.nearest_cuts(CONTINUED_AT)]
        points[CONTINUED] = np.array(CONTINUED_AT), nearest.to_numpy()
        for curve, (places, heights) in points.items():
            for place, value in zip(places, heights, strict=True):
                yield {"question_id": id_, "direction": curve, "dose": place, "value": value}


def _summary(thought: CutThought) -> dict[str, Any]:
    at, first_right = thought.decided_at, bool(thought.forced_correct[0])
    has_first = bool(thought.forced[0])
    is_graded = has_first and thought.correct is not None
    return {
        "question_id": thought.question.id,
        "kind": thought.question.kind,
        "correct": thought.correct,
        "early": at < len(thought.cuts) - 1 and not thought.is_written[at],
        "after": 1 - thought.shares[at],
        "changed": not thought.is_final[0] if has_first else np.nan,
        "wavers": at > 0,
        "mended": (thought.correct and not first_right) if is_graded else np.nan,
        "spoilt": (first_right and not thought.correct) if is_graded else np.nan,
    }


def _decided(trials: Trials, summary: pd.DataFrame, cuts: pd.DataFrame) -> Verdict:
    early, after = _share(summary["early"]), _share(summary["after"])
    agreement, reached = _share(cuts.loc[cuts["decided"], "continued"]), _share(cuts["reached"])
    for label, each in {
        "share of continuations that reach a decided answer": agreement,
        "share of forced answers that a continuation reaches": reached,
    }.items():
        if each.targets:
            figures = each.mean, each.low, each.high, each.targets, each.questions
            trials.rows.append((ANSWERS, ALL_KINDS, NONE, np.nan, label, *figures))
    answer, question = _usually(early), "whether the answer usually settles before it is written"
    claim = {
        "yes": "The answer is usually decided before it is written",
        "no": "The forced answer does not usually settle before it is written",
    }.get(answer) or UNDECIDED[answer].format(question)
    if answer == "yes" and not (agreement.mean >= LEAST_AGREEMENT and agreement.low > 0.5):
        answer = INCONCLUSIVE
        claim = "The forced answer usually settles early, but continuations don't bear that out"
    sentence = (
        f"{claim}: it is fixed while still unwritten in {_percent(early)} of "
        f"{counted(len(summary), 'thought')}, and {after.mean:.0%} of a thought comes after it "
        f"is fixed. From there, {_percent(agreement)} of fresh continuations reach it."
    )
    return verdict_on(early, DECIDED, answer, sentence)


def _changed(summary: pd.DataFrame) -> Verdict:
    changed = _share(summary["changed"])
    answer = _usually(changed)
    claim = {
        "yes": "Thinking usually changes the answer",
        "no": "Thinking usually leaves the answer as it was",
    }.get(answer) or UNDECIDED[answer].format("whether thinking usually changes the answer")
    mended, spoilt = (int(summary[name].astype(float).sum()) for name in ("mended", "spoilt"))
    sentence = (
        f"{claim}: the answer that is forced before the thought is not the final one in "
        f"{_percent(changed)} of {counted(changed.questions, 'thought')}."
    )
    if summary["correct"].notna().any():
        sentence += f" Thinking mended {mended:,} and spoilt {spoilt:,}."
    return verdict_on(changed, CHANGED, answer, sentence)


def _holds(trials: Trials, cuts: pd.DataFrame) -> Verdict:
    lens, names = trials.settings["lens"], (*trials.settings["readouts"], OUTPUT)
    held = {name: cuts[f"held_{name}"].astype(float) for name in names}
    lifts = pd.DataFrame({name: held[name] - cuts[f"floor_{name}"] for name in names})
    label = "lift in how often the unwritten answer comes first"
    long = lifts.reset_index().melt("question_id", var_name="direction")
    trials.rows += effect_rows(HELD, long, EffectColumn("value", label, share=True, signed=True))
    lift, outputs = (effect_of(lifts[name], MARGIN, share=True) for name in (lens, OUTPUT))
    answer = lift.judge_lift()
    claim = {
        "yes": "The state holds the answer before it is written",
        "no": "The state tells the unwritten answer from its rivals no better than its floor",
    }.get(answer) or UNDECIDED[answer].format("whether the state holds the unwritten answer")
    figures = (
        f"{lens_phrase(lens)} puts it first among the candidates at "
        f"{effect_of(held[lens]).mean:.0%} of unwritten cuts, a lift of {in_brackets(lift)}; the "
        f"output's is {in_brackets(outputs)}. Knowing the topic can give a lift"
        if lift.targets
        else "no answer had a rival to be told from"
    )
    return verdict_on(lift, HELD, answer, f"{claim}: {figures}.", lens)


def _share(values: pd.Series) -> Effect:
    effect = effect_of(values, share=True)
    return replace(effect, low=float(np.maximum(effect.low, 0)))


def _usually(share: Effect) -> str:
    if share.questions < LEAST_QUESTIONS:
        return TOO_FEW
    return "yes" if share.low > 0.5 else "no" if share.high < 0.5 else INCONCLUSIVE


def _percent(share: Effect) -> str:
    if np.isnan(share.low):
        return percentage(share.mean, share.low, share.high)
    return f"{share.mean:.0%} [{share.low:.0%}, {share.high:.0%}]"


EXPERIMENT = Experiment(
    command="resample",
    judge=judge,
    title="What is already decided?",
    introduction="Each thought is cut short, and the model goes on afresh from the part before.",
    topics={
        PREDICTABLE: Topic(
            "Can the coming words be predicted by running on?",
            WORDS,
            LIFT,
            "At up to four positions of each thought, eight fresh continuations vote on the coming "
            "words. That is a lower bound on what the state fixes. Each lens is scored beside it, "
            f"on the same positions and {TOP_K} words.",
        ),
        DECIDED: Topic(
            "Is the answer usually decided before it is written?",
            ANSWERS,
            CURVES,
            "Forced: with the thought closed there, the model gives its final answer. Continued: "
            "fresh continuations reach that answer. Written: the thought has stated it. Held: "
            "while it is unwritten, a readout puts it first among the candidate answers.",
        ),
        CHANGED: Topic("Does thinking usually change the answer?"),
        HELD: Topic("Does the state hold the answer before it is written?"),
    },
    series="series",
    along="share_of_thought",
)
