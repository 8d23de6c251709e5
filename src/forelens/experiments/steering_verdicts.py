"""Whether what the Jacobian lens reads is used: `remove`, `plant` and `swap`, against controls."""

from dataclasses import replace

import numpy as np
import pandas as pd

from forelens.experiments.base import Experiment, Topic, Trials
from forelens.experiments.effects import (
    NONE,
    RANDOM,
    UNRELATED,
    EffectColumn,
    against_logit,
    band_notes,
    by_direction,
    effect_of,
    effect_rows,
    joint_verdict,
    too_weak,
)
from forelens.questions.grading import grade
from forelens.records import JACOBIAN, LOGIT, Question, Verdict
from forelens.scoring.intervals import LEAST_QUESTIONS, TOO_FEW, Effect
from forelens.settings import FORESIGHT_LAGS
from forelens.wording import counted

REMOVE, PLANT, SWAP = "remove", "plant", "swap"

PLANT_LAGS = range(FORESIGHT_LAGS.start, 49)
# An effect inside these is called small: nats for `remove`, shares for the others.
MARGINS = {REMOVE: 0.1, PLANT: 0.05, SWAP: 0.1}

OWN_CHANGE = "change in the word's log probability"
LATER = "share written later, and not at once"
FOLLOWS = "share of answers that follow the swap"

_CONTROLS = {UNRELATED: "an unrelated word", RANDOM: "a random direction"}
_CLAIMS = {
    REMOVE: (
        "The model uses a foreseen word's Jacobian direction to write it",
        "Removing a foreseen word's Jacobian direction does not hurt it beyond the controls",
        "whether the model uses a foreseen word's Jacobian direction to write it",
    ),
    PLANT: (
        "A word planted along its Jacobian direction is written later",
        "A word planted along its Jacobian direction is not written later beyond the controls",
        "whether a word planted along its Jacobian direction is written later",
    ),
    SWAP: (
        "The answer follows a middle entity that is swapped along Jacobian directions",
        "The answer does not follow a swapped middle entity beyond the controls",
        "whether the answer follows a middle entity that is swapped along Jacobian directions",
    ),
}


def can_swap(question: Question) -> bool:
    return None not in (question.answer, question.middle, question.swap_to, question.swap_answer)


def judge(trials: Trials) -> None:
    trials.notes += band_notes(trials)
    for experiment, score in {REMOVE: _remove, PLANT: _plant, SWAP: _swap}.items():
        if experiment not in trials.settings["questions"]:
            continue
        eligible = [q.id for q in trials.questions.values() if experiment != SWAP or can_swap(q)]
        trials.count_unasked(experiment, eligible)
        if (rows := trials.finished(experiment, topic=experiment)) is None:
            continue
        if len(rows):
            trials.counts.update(f"{why}, in {experiment}" for why in rows["skipped"].dropna())
            rows = rows[rows["skipped"].isna()]
        if len(rows):
            score(trials, rows)
        else:
            none = _why_no_trial(trials, experiment)
            sentence = f"There are too few questions to tell {_CLAIMS[experiment][2]}: {none}."
            trials.verdicts.append(Verdict(experiment, TOO_FEW, sentence, JACOBIAN))
    trials.note_samples()


def _why_no_trial(trials: Trials, experiment: str) -> str:
    if trials.planned(experiment):
        return "none of them gave a trial"
    if experiment == SWAP:
        return "no reported question has the columns answer, middle, swap_to and swap_answer"
    return "none is suitable"


def _remove(trials: Trials, rows: pd.DataFrame) -> None:
    log_probs = [np.asarray(each, float) for each in rows["log_probs"]]
    lags = rows["lag"].astype(int)
    rows = rows.assign(
        own=[each[lag - 1] for each, lag in zip(log_probs, lags, strict=True)],
        others=[np.delete(each, lag - 1).mean() for each, lag in zip(log_probs, lags, strict=True)],
    )
    rows = rows.assign(**{name: rows[name] - _unedited(rows, name) for name in ("own", "others")})
    whole = rows[rows["dose"] == 1]
    trials.rows += effect_rows(
        REMOVE,
        _curves(rows),
        EffectColumn("own", OWN_CHANGE),
        EffectColumn("others", "change in the other tokens' log probability"),
    )
    trials.rows += effect_rows(
        REMOVE,
        whole.assign(condition=whole["foreseen_by"]).sort_values("condition", kind="stable"),
        EffectColumn("own", "change in the word's log probability, by the lens that foresaw it"),
    )
    loss, others = (-by_direction(whole, name, ["trial"]) for name in ("own", "others"))
    contrasts = {
        "at dose 1, the Jacobian edit changes the word's log probability by": loss[JACOBIAN],
        "beyond the other tokens, by": loss[JACOBIAN] - others[JACOBIAN],
    }
    _add_verdicts(trials, REMOVE, contrasts, loss)


def _plant(trials: Trials, rows: pd.DataFrame) -> None:
    word_of = trials.run.positions.words.of_token

    def first_lag(ids: np.ndarray, token: float) -> float:
        found = np.flatnonzero(word_of[ids] == word_of[int(token)])
        return found[0] + 1 if len(found) else np.inf

    lags = np.array(list(map(first_lag, rows["output_ids"], rows["token"])))
    rows = rows.assign(
        later=(lags >= PLANT_LAGS.start) & (lags < PLANT_LAGS.stop),
        at_once=lags < PLANT_LAGS.start,
        fluency=[np.mean(each, dtype=float) for each in rows["log_probs"]],
    )
    rows = rows.assign(fluency=rows["fluency"] - _unedited(rows, "fluency"))
    trials.rows += effect_rows(
        PLANT,
        _curves(rows),
        EffectColumn("later", LATER, share=True),
        EffectColumn("at_once", "share written at once", share=True),
        EffectColumn(
            "fluency", "change in fluency: log probability a token, to the unedited model"
        ),
    )
    # Every dose counts alike, so none is chosen by its result.
    dosed = rows.assign(gain=rows["later"].astype(float) - _unedited(rows, "later"))
    gain = by_direction(dosed[dosed["dose"] > 0], "gain", ["trial", "dose"])
    _add_verdicts(
        trials,
        PLANT,
        {"averaged over the doses, the share written later changes by": gain[JACOBIAN]},
        gain,
    )


def _swap(trials: Trials, rows: pd.DataFrame) -> None:
    questions = [trials.questions[each] for each in rows["question_id"]]
    replies = zip(rows["output_ids"], rows["ending"], questions, strict=True)
    right, implied = zip(
        *(_swap_grades(trials.reply(i), e == "stop", q) for i, e, q in replies), strict=True
    )
    rows = rows.assign(ungraded=[each is None for each in right], right=np.array(right, bool))
    rows = rows.assign(follows=np.array(implied, bool) & ~rows["right"])
    tried = rows["question_id"].nunique()
    rows = rows[_unedited(rows, "right") == 1]
    kept = rows["question_id"].nunique()
    trials.counts["questions answered wrongly unedited, in swap"] = tried - kept
    if ungraded := rows["ungraded"].sum():
        trials.notes.append(
            f"In swap, {ungraded:,} of {len(rows):,} replies commit to no single answer. They "
            "neither follow the swap nor stay right."
        )
    trials.rows += effect_rows(
        SWAP,
        _curves(rows),
        EffectColumn("follows", FOLLOWS, share=True),
        EffectColumn("right", "share of answers that stay right", share=True),
    )
    if kept < LEAST_QUESTIONS <= tried or not kept:
        reason = (
            f"unedited, it answers {kept:,} of {counted(tried, 'question')} rightly, and swapping "
            f"needs {LEAST_QUESTIONS}"
        )
        trials.verdicts.append(too_weak(SWAP, reason))
        return
    follows = by_direction(rows[rows["dose"] == 1], "follows", ["trial"])
    _add_verdicts(
        trials, SWAP, {"at dose 1, the share that follows it is": follows[JACOBIAN]}, follows
    )


def _swap_grades(reply: str, is_whole: bool, question: Question) -> tuple[bool | None, bool | None]:
    """Whether a reply gives the right answer, and whether it gives that which the swap implies."""
    swapped = replace(question, answer=question.swap_answer, aliases=())
    right, implied = (grade(reply, each, is_whole=is_whole).correct for each in (question, swapped))
    return right, implied


def _curves(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows of each direction's dose curve. All of them start from the one arm of dose 0."""
    edited = rows[rows["direction"] != NONE]
    start = edited[edited["dose"] == 0]
    curves = edited[edited["dose"] > 0].groupby("direction", sort=False)
    return pd.concat([edited[:0], *(pd.concat([start.assign(direction=d), c]) for d, c in curves)])


def _unedited(rows: pd.DataFrame, column: str) -> pd.Series:
    """For each row, the figure of its trial's unedited branch."""
    unedited = rows[column].astype(float).where(rows["direction"] == NONE)
    return unedited.groupby([rows["question_id"], rows["trial"]]).transform("first")


def _add_verdicts(
    trials: Trials, experiment: str, contrasts: dict[str, pd.Series], sizes: pd.DataFrame
) -> None:
    """Judge the Jacobian direction by `sizes` [trial, direction]: larger where an edit worked."""

    def effect(values: pd.Series) -> Effect:
        return effect_of(values, MARGINS[experiment], share=experiment != REMOVE)

    for control, phrase in _CONTROLS.items():
        contrasts[f"beyond {phrase}, by"] = sizes[JACOBIAN] - sizes[control]
    falls = experiment == REMOVE
    evidence = {phrase: effect(values) for phrase, values in contrasts.items()}
    trials.verdicts.append(joint_verdict(experiment, _CLAIMS[experiment], evidence, falls))
    gap = effect(sizes[JACOBIAN] - sizes[LOGIT])
    trials.verdicts += against_logit(experiment, gap, effect(sizes[LOGIT]), falls)


EXPERIMENT = Experiment(
    command="steer",
    judge=judge,
    title="Is what the lens reads used?",
    introduction=(
        "These experiments edit the state along a word’s direction, as each lens defines it. The "
        "controls are an unrelated word’s direction, and a random one that moves the state as far."
    ),
    topics={
        REMOVE: Topic(
            "Does the model use a word that it holds?",
            REMOVE,
            OWN_CHANGE,
            "Where a lens foresaw a word, its direction is taken out of the state at that token "
            "and the three before it. A word that the model was using should become less likely. "
            "The dose is the share removed, and changes are in nats.",
        ),
        PLANT: Topic(
            "Is a planted word written later?",
            PLANT,
            LATER,
            "The direction of a word that the trace never uses is added at four tokens in a row. "
            "If such directions carry plans, the word should turn up 4 to 48 tokens on, and not "
            "before. The dose is in units of the state’s usual size.",
        ),
        SWAP: Topic(
            "Does the answer follow a swapped entity?",
            SWAP,
            FOLLOWS,
            "In a question of two steps that the model answers rightly, the unspoken middle entity "
            "is exchanged for another inside the state. The dose is the share exchanged.",
        ),
    },
)
