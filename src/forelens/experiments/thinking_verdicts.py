"""Thinking against not thinking: accuracy, length, readability, and the harm of ablation."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial
from itertools import accumulate, product
from typing import Any

import numpy as np
import pandas as pd

from forelens.experiments.base import Experiment, Trials
from forelens.experiments.effects import (
    JACOBIAN,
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
    with_figures,
    worded,
)
from forelens.questions.grading import NUMBER, as_number, is_correct, value_of
from forelens.records import LOGIT, Question, Verdict, Vocabulary
from forelens.scoring.intervals import INCONCLUSIVE, LEAST_QUESTIONS, TOO_FEW
from forelens.scoring.positions import DonorGroups
from forelens.scoring.verdicts import caveat
from forelens.settings import FORESIGHT_LAGS
from forelens.wording import counted, listed

THINKING = "thinking"
MODES, REMOVAL = "modes", "removal"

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

READABILITY = "readability"
EARLY = FORESIGHT_LAGS.start

_SUBJECTS = {"middle": "middle entity", "answer": "answer"}
_WHEN = {1: "before it is written", EARLY: f"{EARLY} or more tokens before it is written"}
_READABILITY_CLAIMS = {
    "yes": "The Jacobian lens reads the {} before it is written",
    "no": "The Jacobian lens reads the {} beforehand no more often than its floor",
    INCONCLUSIVE: "It is inconclusive whether the Jacobian lens reads the {} before it is written",
    TOO_FEW: "There are too few questions to tell whether the {} is read before it is written",
}

Meaning = str | Fraction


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
    answered = rows[~rows["cut_off"]]
    trials.counts["thoughts cut off, and not graded"] = rows["cut_off"].sum()
    if unended := (answered["ending"] == "length").sum():
        trials.notes.append(
            f"The token budget ended {counted(unended, 'answer')}, graded as far as written."
        )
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


@dataclass(frozen=True)
class _Reply:
    """One question in one mode."""

    row: Any
    vocabulary: Vocabulary

    def first_written(self, meaning: Meaning, tokens: list[int]) -> int:
        """Where it first appears, as one of its tokens or spelled out; or else the end."""
        if isinstance(meaning, str):
            found = re.finditer(rf"\b{re.escape(meaning)}\b", self._text, re.IGNORECASE)
        else:
            found = (each for each in NUMBER.finditer(self._text) if value_of(each) == meaning)
        spelled = next(found, None)
        end = bisect_right(self._edges, spelled.start()) if spelled else len(self._ids)
        return int(np.flatnonzero(np.isin(self._ids, tokens)).min(initial=end))

    def first_read(self, lens: str, tokens: list[int]) -> float:
        """How many read positions come before the first that has one of `tokens`."""
        found = np.flatnonzero(np.isin(self._tops[lens], tokens).any(1))
        return found[0] if len(found) else np.inf

    @cached_property
    def _ids(self) -> np.ndarray:
        return np.concatenate([self.row.prompt_ids, self.row.output_ids])

    @cached_property
    def _tops(self) -> dict[str, np.ndarray]:
        return {lens: np.stack(getattr(self.row, f"{lens}_ids")) for lens in (JACOBIAN, LOGIT)}

    @cached_property
    def _text(self) -> str:
        return "".join(map(self.vocabulary.label, self._ids))

    @cached_property
    def _edges(self) -> list[int]:
        return list(accumulate(len(self.vocabulary.label(token)) for token in self._ids))


def add_readability(trials: Trials, rows: pd.DataFrame) -> None:
    """How often, and how early, the middle entity and the answer are read before they are written.

    A word is **read** if it is in a lens's top 10 at some position from the question's last tokens
    to the one before it is first written, or to the end if it never is. The floor is a donor's
    readouts scored for the same word. A longer stretch gives more chances, so each pair is scored
    on the same number of positions, which end where either text writes the word. Any late layer
    knows the next token, so the verdicts count only what is read 4 or more tokens ahead.
    """
    tokens_of: dict[Meaning, list[int]] = defaultdict(list)
    vocabulary = trials.run.vocabulary
    for token in range(len(vocabulary)):
        tokens_of[_meaning(vocabulary.label(token))].append(token)
    replies = {(r.question_id, r.condition): _Reply(r, vocabulary) for r in rows.itertuples()}
    for field, subject in _SUBJECTS.items():
        found = pd.DataFrame(_measured(trials, replies, tokens_of, field))
        if found.empty:
            continue
        floors = found.assign(condition=found["condition"] + ", floor", read=found["floor"])
        both = pd.concat([found, floors]).sort_values("thinking", ascending=False, kind="stable")
        for lag, when in _WHEN.items():
            read = EffectColumn("read", f"share in which the {subject} is read {when}", share=True)
            trials.rows += effect_rows(READABILITY, both[both["lag"] == lag], read)
        lead = EffectColumn("lead", f"tokens from first reading the {subject} to writing it")
        trials.rows += effect_rows(READABILITY, found[found["lag"] == 1], lead)
        early = found[(found["lag"] == EARLY) & (found["direction"] == JACOBIAN)]
        for mode, some in early.set_index("question_id").groupby("condition", sort=False):
            trials.verdicts.append(_readability_verdict(trials, subject, mode, some))


def _measured(
    trials: Trials,
    replies: dict[tuple[str, str], _Reply],
    tokens_of: dict[Meaning, list[int]],
    field: str,
) -> Iterator[dict[str, Any]]:
    """A row for each lens, least lag and reply whose question's `field` can be followed."""
    questions = [trials.questions[each] for each in dict.fromkeys(key[0] for key in replies)]
    donors_of = DonorGroups(questions, trials.run.split, trials.run.manifest.study).donors_of
    for (question_id, mode), reply in replies.items():
        if (word := getattr(trials.questions[question_id], field)) is None:
            continue
        meaning = _meaning(word)
        tokens = tokens_of.get(meaning, [])
        own = _chances(reply, meaning, tokens)
        donors = [replies[donor, mode] for donor in donors_of[question_id]] if own else []
        pairs = [(d, min(own, most)) for d in donors if (most := _chances(d, meaning, tokens))]
        if not pairs:
            reason = (
                "has no donor" if own else "is in the prompt" if tokens else "is several tokens"
            )
            trials.counts[f"replies whose {_SUBJECTS[field]} {reason}, in {READABILITY}"] += 1
            continue
        for lens, lag in product((JACOBIAN, LOGIT), _WHEN):
            first = reply.first_read(lens, tokens)
            yield {
                "question_id": question_id,
                "thinking": reply.row.thinking,
                "condition": mode,
                "direction": lens,
                "lag": lag,
                "read": np.mean([first + lag <= chances for _, chances in pairs]),
                "floor": np.mean([d.first_read(lens, tokens) + lag <= n for d, n in pairs]),
                "lead": own - first if first < own < len(reply.row.jacobian_ids) else np.nan,
            }


def _chances(reply: _Reply, meaning: Meaning, tokens: list[int]) -> int:
    """How many read positions come before the word; 0 if it can't be read, or is given."""
    written = reply.first_written(meaning, tokens) if tokens else 0
    return written - int(reply.row.read_from) if written >= len(reply.row.prompt_ids) else 0


def _meaning(text: str) -> Meaning:
    """A number is the same in digits and in words."""
    number = as_number(text)
    return text.strip().casefold() if number is None else number


def _readability_verdict(trials: Trials, subject: str, mode: str, rows: pd.DataFrame) -> Verdict:
    lift = effect_of(rows["read"] - rows["floor"], MARGIN, share=True)
    answer = lift.judge_lift()
    sentence = (
        f"{_READABILITY_CLAIMS[answer].format(subject)}, when {mode}: it is read {EARLY} or more "
        f"tokens ahead in {rows['read'].mean():.0%} of replies, a lift of {worded(lift)} over its "
        f"floor.{caveat(lift, answer, trials.run_size(MODES))}"
    )
    verdict = Verdict(READABILITY, answer, sentence, JACOBIAN, metric=f"{subject}, {mode}")
    return with_figures(verdict, lift)


EXPERIMENT = Experiment(
    command="thinking",
    judge=judge,
    title="Thinking against not thinking",
    introduction=(
        "The same questions are asked twice: once with room to think, and once for the answer "
        "alone."
    ),
    explanations={
        "accuracy": (
            "How often the final answer is right in each mode. Thoughts that the token budget cut "
            "off are left out."
        ),
        "length": "How much the model writes in each mode.",
        "readability": (
            "How often the answer, and the unspoken middle entity of a two-step question, are in "
            "a lens’s top 10 before they are first written. A floor is how often other questions’ "
            "readings hold the same word, over as many positions."
        ),
        "removal": (
            "From the question on, the top 10 words that a lens reads are taken out of the state, "
            "but for those that the model is about to write. If they stand in for written steps, "
            "that should hurt more without thinking. The interaction is that difference in harm. "
            "The random control moves the state as far as the Jacobian edit does, and none is "
            "the unedited model."
        ),
    },
    topics={
        "accuracy": "Does thinking help?",
        "readability": "Are the unspoken step and the answer held before they are written?",
        "thinking": "Does writing the steps down replace holding them?",
    },
)
