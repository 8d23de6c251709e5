"""Thinking against not thinking: accuracy, length, and the harm of removing silent content."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd

from forelens.questions import is_correct
from forelens.records import Question, Verdict
from forelens.runs.vocabulary import Vocabulary
from forelens.scoring.experiments.estimates import (
    JACOBIAN,
    LOGIT,
    NONE,
    RANDOM,
    Outcome,
    against_logit,
    by_direction,
    effect_of,
    effect_rows,
    joint_verdict,
    too_weak,
    with_figures,
    worded,
)
from forelens.scoring.experiments.readability import add_readability
from forelens.scoring.experiments.trials import MODES, REMOVAL, THINKING, Trials
from forelens.scoring.scorecard import Findings
from forelens.scoring.verdicts.effects import INCONCLUSIVE, LEAST_QUESTIONS, TOO_FEW
from forelens.scoring.verdicts.wording import counted, listed

MODE_NAMES = {True: "thinking", False: "not thinking"}
MARGIN = 0.1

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
    """`rows` with `cut_off`, and with `right`, for which only what follows the thought counts."""

    def right(row: pd.Series) -> bool:
        if pd.isna(row["answer_start"]):
            return False
        ids = row["output_ids"][int(row["answer_start"]) - len(row["prompt_ids"]) :]
        reply = vocabulary.text(ids, keep_special=False)
        return bool(is_correct(reply, questions[row["question_id"]]))

    return rows.assign(
        condition=rows["thinking"].map(MODE_NAMES),
        cut_off=rows["answer_start"].isna() & (rows["ending"] == "length"),
        right=np.array([right(row) for _, row in rows.iterrows()], bool),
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


def thinking_findings(trials: Trials) -> Findings:
    answerable = [q.id for q in trials.questions.values() if q.answer is not None]
    trials.counts["questions with no answer to grade"] = len(trials.questions) - len(answerable)
    trials.count_unasked(MODES, answerable)
    if (rows := trials.finished(MODES, topic=THINKING)) is not None:
        unedited = graded(rows, trials.questions, trials.survey.vocabulary)
        _accuracy(trials, unedited)
        add_readability(trials, unedited)
        if trials.planned(REMOVAL):
            trials.count_unasked(REMOVAL, answerable)
            _removal(trials, unedited)
        else:
            reason = weakness(unedited) or "too few of the first questions were answered rightly"
            skipped = f"{reason}. The removals were skipped; --removals runs them all the same"
            trials.verdicts.append(_no_verdict(unedited, skipped))
    return trials.findings()


def _accuracy(trials: Trials, rows: pd.DataFrame) -> None:
    rows = rows.assign(length=rows["output_ids"].map(len))
    answered = rows[~rows["cut_off"]]
    trials.counts["thoughts cut off, and not graded"] = rows["cut_off"].sum()
    if unended := (answered["ending"] == "length").sum():
        trials.notes.append(
            f"The token budget ended {counted(unended, 'answer')}, graded as far as written."
        )
    trials.rows += effect_rows("accuracy", answered, Outcome("right", "share right", share=True))
    trials.rows += effect_rows(
        "length",
        rows,
        Outcome("length", "tokens written"),
        Outcome("cut_off", "share of thoughts cut off", share=True),
    )
    right = answered.pivot(index="question_id", columns="thinking", values="right")
    right = right.reindex(columns=[True, False]).astype(float).dropna()
    gain = effect_of(right[True] - right[False], MARGIN, share=True)
    answer = gain.judge_difference()
    sentence = (
        f"{_ACCURACY_CLAIMS[answer]}: of {counted(len(right), 'question')} whose thought was not "
        f"cut off, it answers {right[True].sum():.0f} rightly with it and {right[False].sum():.0f} "
        f"without, a difference in share of {worded(gain)}."
    )
    trials.verdicts.append(with_figures(Verdict("accuracy", answer, sentence), gain))


def _removal(trials: Trials, unedited: pd.DataFrame) -> None:
    if (rows := trials.finished(REMOVAL, topic=THINKING)) is None:
        return
    unedited = unedited[unedited["question_id"].isin(rows["question_id"])]
    rows = pd.concat([unedited, graded(rows, trials.questions, trials.survey.vocabulary)])
    right = by_direction(rows, "right", ["thinking"])
    harm = right.drop(columns=NONE).rsub(right[NONE], axis=0)
    interaction = harm.xs(False, level="thinking") - harm.xs(True, level="thinking")
    trials.rows += effect_rows(
        REMOVAL,
        rows,
        Outcome("right", "share that reach the right answer", share=True),
        Outcome("cut_off", "share of thoughts cut off", share=True),
    )
    trials.rows += effect_rows(
        REMOVAL,
        interaction.reset_index().melt("question_id", value_name="interaction"),
        Outcome(
            "interaction",
            "interaction: extra harm when not thinking",
            share=True,
            signed=True,
        ),
    )
    layers = trials.settings["removal_layers"]
    trials.notes.append(
        f"The removals were run on {counted(len(interaction), 'question')}, at "
        f"{counted(len(layers), 'layer')} of the band: {listed(list(map(str, layers)))}. There, a "
        "thought that is cut off counts as not right, since an edit can cause that."
    )
    if reason := weakness(unedited):
        trials.verdicts.append(_no_verdict(unedited, reason))
        return
    effect, own = partial(effect_of, margin=MARGIN, share=True), interaction[JACOBIAN]
    evidence = {
        "the share right falls further without thinking by": effect(own),
        "beyond a random direction, by": effect(own - interaction[RANDOM]),
    }
    trials.verdicts.append(joint_verdict(THINKING, _CLAIMS, evidence, trials.run_size(REMOVAL)))
    logit = interaction[LOGIT]
    trials.verdicts += against_logit(THINKING, effect(own - logit), effect(logit))


def _no_verdict(unedited: pd.DataFrame, reason: str) -> Verdict:
    """The model is blamed only if it was asked questions enough to do better."""
    if unedited["question_id"].nunique() >= LEAST_QUESTIONS:
        return too_weak(THINKING, reason)
    sentence = f"There are too few questions for a verdict: {reason}."
    return Verdict(THINKING, TOO_FEW, sentence, JACOBIAN)
