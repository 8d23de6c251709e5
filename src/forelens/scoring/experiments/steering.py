"""Whether what the Jacobian lens reads is used: `remove`, `plant` and `swap`, against controls."""

import numpy as np
import pandas as pd

from forelens.questions import is_correct, matches
from forelens.records import Question, Verdict
from forelens.scoring.experiments.estimates import (
    JACOBIAN,
    LOGIT,
    NONE,
    RANDOM,
    UNRELATED,
    Outcome,
    against_logit,
    by_direction,
    effect_of,
    effect_rows,
    joint_verdict,
    too_weak,
)
from forelens.scoring.experiments.trials import PLANT, REMOVE, SWAP, Trials
from forelens.scoring.scorecard import Findings
from forelens.scoring.verdicts.effects import LEAST_QUESTIONS, TOO_FEW, Effect
from forelens.scoring.verdicts.wording import counted
from forelens.study import FORESIGHT_LAGS

PLANT_LAGS = range(FORESIGHT_LAGS.start, 49)
# An effect inside these is called small: nats for `remove`, shares for the others.
MARGINS = {REMOVE: 0.1, PLANT: 0.05, SWAP: 0.1}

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


def steering_findings(trials: Trials) -> Findings:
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
    traces = trials.survey.traces
    if len(traces) > len({trace.question_id for trace in traces}):
        trials.notes.append("Of a question's several samples, the first is used.")
    return trials.findings()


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
        Outcome("own", "change in the word's log probability"),
        Outcome("others", "change in the other tokens' log probability"),
    )
    trials.rows += effect_rows(
        REMOVE,
        whole.assign(condition=whole["foreseen_by"]).sort_values("condition", kind="stable"),
        Outcome("own", "change in the word's log probability, by the lens that foresaw it"),
    )
    loss, others = (-by_direction(whole, name, ["trial"]) for name in ("own", "others"))
    contrasts = {
        "removing it lowers the word's log probability, in nats, by": loss[JACOBIAN],
        "beyond the other tokens, by": loss[JACOBIAN] - others[JACOBIAN],
    }
    _judge(trials, REMOVE, contrasts, loss)


def _plant(trials: Trials, rows: pd.DataFrame) -> None:
    word_of = trials.survey.sites.words.of_token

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
        Outcome("later", "share written later, and not at once", share=True),
        Outcome("at_once", "share written at once", share=True),
        Outcome("fluency", "change in fluency: log probability a token, to the unedited model"),
    )
    # Every dose counts alike, so none is chosen by its result.
    dosed = rows.assign(gain=rows["later"].astype(float) - _unedited(rows, "later"))
    gain = by_direction(dosed[dosed["dose"] > 0], "gain", ["trial", "dose"])
    _judge(trials, PLANT, {"over all doses, the share rises by": gain[JACOBIAN]}, gain)


def _swap(trials: Trials, rows: pd.DataFrame) -> None:
    questions = [trials.questions[each] for each in rows["question_id"]]
    replies = [trials.reply(ids) for ids in rows["output_ids"]]
    right = np.array(list(map(is_correct, replies, questions)), bool)
    implied = [matches(r, q.swap_answer or "") for r, q in zip(replies, questions, strict=True)]
    rows = rows.assign(right=right, follows=np.array(implied) & ~right)
    tried = rows["question_id"].nunique()
    rows = rows[_unedited(rows, "right") == 1]
    kept = rows["question_id"].nunique()
    trials.counts["questions answered wrongly unedited, in swap"] = tried - kept
    if cut := (rows["ending"] == "length").sum():
        trials.notes.append(
            f"In swap, {cut:,} of {len(rows):,} replies were cut short, and graded as they stood."
        )
    trials.rows += effect_rows(
        SWAP,
        _curves(rows),
        Outcome("follows", "share of answers that follow the swap", share=True),
        Outcome("right", "share of answers that stay right", share=True),
    )
    if kept < LEAST_QUESTIONS <= tried or not kept:
        reason = (
            f"unedited, it answers {kept:,} of {counted(tried, 'question')} rightly, and swapping "
            f"needs {LEAST_QUESTIONS}"
        )
        trials.verdicts.append(too_weak(SWAP, reason))
        return
    follows = by_direction(rows[rows["dose"] == 1], "follows", ["trial"])
    _judge(trials, SWAP, {"the share that follows it is": follows[JACOBIAN]}, follows)


def _curves(rows: pd.DataFrame) -> pd.DataFrame:
    """An edit of dose 0 is the same in any direction, so every curve starts from the one run."""
    edited = rows[rows["direction"] != NONE]
    start = edited[edited["dose"] == 0]
    curves = edited[edited["dose"] > 0].groupby("direction", sort=False)
    return pd.concat([edited[:0], *(pd.concat([start.assign(direction=d), c]) for d, c in curves)])


def _unedited(rows: pd.DataFrame, column: str) -> pd.Series:
    """For each row, the figure of its trial's unedited branch."""
    unedited = rows[column].astype(float).where(rows["direction"] == NONE)
    return unedited.groupby([rows["question_id"], rows["trial"]]).transform("first")


def _judge(
    trials: Trials, experiment: str, contrasts: dict[str, pd.Series], sizes: pd.DataFrame
) -> None:
    """`sizes` [trial, direction] are larger where the edit worked better."""

    def effect(values: pd.Series) -> Effect:
        return effect_of(values, MARGINS[experiment], share=experiment != REMOVE)

    for control, phrase in _CONTROLS.items():
        contrasts[f"beyond {phrase}, by"] = sizes[JACOBIAN] - sizes[control]
    evidence = {phrase: effect(values) for phrase, values in contrasts.items()}
    questions = trials.run_size(experiment)
    trials.verdicts.append(joint_verdict(experiment, _CLAIMS[experiment], evidence, questions))
    gap = effect(sizes[JACOBIAN] - sizes[LOGIT])
    trials.verdicts += against_logit(experiment, gap, effect(sizes[LOGIT]))
