"""Thinking against not thinking: accuracy, length, readability, and the harm of ablation."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd

from forelens.experiments.base import Experiment, Topic, Trials
from forelens.experiments.effects import (
    NONE,
    RANDOM,
    EffectColumn,
    against_logit,
    band_notes,
    by_direction,
    effect_of,
    effect_rows,
    joint_verdict,
    too_weak,
)
from forelens.experiments.readability import EARLY, READABILITY, add_readability
from forelens.questions.grading import grade
from forelens.records import JACOBIAN, LOGIT, Question, Verdict, Vocabulary
from forelens.scoring.intervals import INCONCLUSIVE, LEAST_QUESTIONS, TOO_FEW
from forelens.scoring.verdicts import in_brackets, verdict_on
from forelens.wording import counted, listed

THINKING = "thinking"
MODES, REMOVAL = "modes", "removal"

MODE_NAMES = {True: "thinking", False: "not thinking"}
MARGIN = 0.1
PAIRED_RIGHT = "share right, of the questions graded in both modes"
INTERACTION = "interaction: extra harm when not thinking"
NO_ANSWER = "replies that commit to no single answer, and are not graded"

_CLAIMS = (
    "Removing silent content hurts more when the model can't write its steps down",
    "Removing silent content hurts no more when the model can't write its steps down",
    "whether removing silent content hurts more when the model can't write its steps down",
)
_ACCURACY_CLAIMS = {
    "better": "The model is right more often with thinking than without",
    "worse": "The model is right less often with thinking than without",
    "equivalent": "The model is right about as often with thinking as without",
    INCONCLUSIVE: "It is inconclusive whether thinking makes the model right more often",
    TOO_FEW: "There are too few questions to tell whether thinking helps",
}


def graded(
    rows: pd.DataFrame, questions: Mapping[str, Question], vocabulary: Vocabulary
) -> pd.DataFrame:
    """`rows` with `cut_off`, `ungraded` and `right`. Only what follows the thought counts."""

    def correct(row: pd.Series) -> bool | None:
        if pd.isna(row["answer_start"]):
            return None
        ids = row["output_ids"][int(row["answer_start"]) - len(row["prompt_ids"]) :]
        reply, question = vocabulary.text(ids, keep_special=False), questions[row["question_id"]]
        return grade(reply, question, is_whole=row["ending"] == "stop").correct

    grades = [correct(row) for _, row in rows.iterrows()]
    return rows.assign(
        condition=rows["thinking"].map(MODE_NAMES),
        cut_off=rows["answer_start"].isna() & (rows["ending"] == "length"),
        ungraded=np.array([each is None for each in grades], bool),
        right=np.array(grades, bool),
    )


def weakness(unedited: pd.DataFrame) -> str | None:
    """Why no drop could show on these graded replies, if none could."""
    right = unedited.groupby("thinking")["right"].sum().reindex([True, False], fill_value=0)
    if right.min() >= LEAST_QUESTIONS:
        return None
    return (
        f"of {counted(unedited['question_id'].nunique(), 'question')}, it answers {right[True]} "
        f"rightly with thinking and {right[False]} without, and a drop needs {LEAST_QUESTIONS} in "
        "each mode to show"
    )


def judge(trials: Trials) -> None:
    trials.notes += band_notes(trials)
    answerable = [q.id for q in trials.questions.values() if q.answer is not None]
    trials.counts["questions with no answer to grade"] = len(trials.questions) - len(answerable)
    trials.count_unasked(MODES, answerable)
    if (rows := trials.finished(MODES, topic=THINKING)) is not None:
        unedited = graded(rows, trials.questions, trials.run.vocabulary)
        _accuracy(trials, unedited)
        add_readability(trials, unedited)
        if trials.planned(REMOVAL):
            trials.count_unasked(REMOVAL, answerable)
            _removal(trials, unedited)
        else:
            reason = weakness(unedited) or "too few of the first questions were answered rightly"
            skipped = f"{reason}. The removals were skipped; --removals runs them all the same"
            trials.verdicts.append(_no_verdict(unedited, skipped))


def _accuracy(trials: Trials, rows: pd.DataFrame) -> None:
    rows = rows.assign(length=rows["output_ids"].map(len))
    answered = rows[~rows["ungraded"]]
    trials.counts["thoughts cut off, and not graded"] = rows["cut_off"].sum()
    trials.counts[NO_ANSWER] = (rows["ungraded"] & ~rows["cut_off"]).sum()
    trials.rows += effect_rows(
        "accuracy", answered, EffectColumn("right", "share right", share=True)
    )
    trials.rows += effect_rows(
        "length",
        rows,
        EffectColumn("length", "tokens written"),
        EffectColumn("cut_off", "share of thoughts cut off", share=True),
    )
    right = answered.pivot(index="question_id", columns="thinking", values="right")
    right = right.reindex(columns=[True, False]).astype(float).dropna()
    paired = answered[answered["question_id"].isin(right.index)]
    trials.rows += effect_rows("accuracy", paired, EffectColumn("right", PAIRED_RIGHT, share=True))
    gain = effect_of(right[True] - right[False], MARGIN, share=True)
    answer = gain.judge_difference()
    sentence = (
        f"{_ACCURACY_CLAIMS[answer]}: of {counted(len(right), 'question')} graded in both modes, "
        f"it answers {right[True].sum():.0f} rightly with it and {right[False].sum():.0f} without, "
        f"a difference in share of {in_brackets(gain)}."
    )
    trials.verdicts.append(verdict_on(gain, "accuracy", answer, sentence))


def _removal(trials: Trials, unedited: pd.DataFrame) -> None:
    if (rows := trials.finished(REMOVAL, topic=THINKING)) is None:
        return
    unedited = unedited[unedited["question_id"].isin(rows["question_id"])]
    rows = pd.concat([unedited, graded(rows, trials.questions, trials.run.vocabulary)])
    right = by_direction(rows, "right", ["thinking"])
    harm = right.drop(columns=NONE).rsub(right[NONE], axis=0)
    interaction = harm.xs(False, level="thinking") - harm.xs(True, level="thinking")
    trials.rows += effect_rows(
        REMOVAL,
        rows,
        EffectColumn("right", "share that reach the right answer", share=True),
        EffectColumn("cut_off", "share of thoughts cut off", share=True),
    )
    trials.rows += effect_rows(
        REMOVAL,
        interaction.reset_index().melt("question_id", value_name="interaction"),
        EffectColumn(
            "interaction",
            INTERACTION,
            share=True,
            signed=True,
        ),
    )
    layers = trials.settings["removal_layers"]
    trials.notes.append(
        f"The removals were run on {counted(len(interaction), 'question')}, at "
        f"{counted(len(layers), 'layer')} of the band: {listed(list(map(str, layers)))}. There, a "
        "reply with no answer counts as not right, since an edit can cause that."
    )
    if reason := weakness(unedited):
        trials.verdicts.append(_no_verdict(unedited, reason))
        return
    effect, own = partial(effect_of, margin=MARGIN, share=True), interaction[JACOBIAN]
    evidence = {
        "the share right falls further without thinking by": effect(own),
        "beyond a random direction, by": effect(own - interaction[RANDOM]),
    }
    trials.verdicts.append(joint_verdict(THINKING, _CLAIMS, evidence))
    logit = interaction[LOGIT]
    trials.verdicts += against_logit(THINKING, effect(own - logit), effect(logit))


def _no_verdict(unedited: pd.DataFrame, reason: str) -> Verdict:
    """The model is blamed only if it was asked questions enough to do better."""
    if unedited["question_id"].nunique() >= LEAST_QUESTIONS:
        return too_weak(THINKING, reason)
    sentence = f"There are too few questions for a verdict: {reason}."
    return Verdict(THINKING, TOO_FEW, sentence, JACOBIAN)


EXPERIMENT = Experiment(
    command="thinking",
    judge=judge,
    title="Thinking against not thinking",
    introduction=(
        "The same questions are asked twice: once with room to think, and once for the answer "
        "alone."
    ),
    topics={
        "accuracy": Topic(
            "Does thinking help?",
            "accuracy",
            PAIRED_RIGHT,
            "Replies that were cut off, or commit to no answer, are not graded.",
        ),
        READABILITY: Topic(
            "Are the unspoken step and the answer held before they are written?",
            READABILITY,
            f"share in which the answer is read {EARLY} or more tokens before it is written",
            "How often the answer is in a readout’s top 10, among the replies that write it. A "
            "floor is how often other questions’ readings hold it, over as many positions.",
        ),
        THINKING: Topic(
            "Does writing the steps down replace holding them?",
            REMOVAL,
            INTERACTION,
            "The top 10 words that a lens reads are taken out of the state, but for those that the "
            "model is about to write. If they stand in for written steps, that should hurt more "
            "without thinking. The random control moves the state as far.",
        ),
    },
)
