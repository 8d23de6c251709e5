"""How often, and how early, the middle entity and the answer are read before they are written.

A word is **read** if it is in a lens's top 10 at some position from the question's last tokens to
the one before it is first written, or to the end if it never is. The floor is a donor's readouts
scored for the same word. A longer stretch gives more chances, so each pair is scored on the same
number of positions, which end where either text writes the word.

Any late layer knows the next token, so the verdicts count only what is read 4 or more tokens ahead.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, product
from typing import Any

import numpy as np
import pandas as pd

from forelens.questions.grading.numbers import NUMBER, as_number, value_of
from forelens.records import Verdict
from forelens.runs.vocabulary import Vocabulary
from forelens.scoring.experiments.estimates import (
    JACOBIAN,
    LOGIT,
    Outcome,
    effect_of,
    effect_rows,
    with_figures,
    worded,
)
from forelens.scoring.experiments.trials import MODES, Trials
from forelens.scoring.material.donors import Pools
from forelens.scoring.verdicts.effects import INCONCLUSIVE, TOO_FEW
from forelens.scoring.verdicts.judge import caveat
from forelens.study import FORESIGHT_LAGS

READABILITY = "readability"
MARGIN = 0.1
EARLY = FORESIGHT_LAGS.start

_SUBJECTS = {"middle": "middle entity", "answer": "answer"}
_WHEN = {1: "before it is written", EARLY: f"{EARLY} or more tokens before it is written"}
_CLAIMS = {
    "yes": "The Jacobian lens reads the {} before it is written",
    "no": "The Jacobian lens reads the {} beforehand no more often than its floor",
    INCONCLUSIVE: "It is inconclusive whether the Jacobian lens reads the {} before it is written",
    TOO_FEW: "There are too few questions to tell whether the {} is read before it is written",
}

Meaning = str | Fraction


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
    tokens_of: dict[Meaning, list[int]] = defaultdict(list)
    vocabulary = trials.survey.vocabulary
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
            read = Outcome("read", f"share in which the {subject} is read {when}", share=True)
            trials.rows += effect_rows(READABILITY, both[both["lag"] == lag], read)
        lead = Outcome("lead", f"tokens from first reading the {subject} to writing it")
        trials.rows += effect_rows(READABILITY, found[found["lag"] == 1], lead)
        early = found[(found["lag"] == EARLY) & (found["direction"] == JACOBIAN)]
        for mode, some in early.set_index("question_id").groupby("condition", sort=False):
            trials.verdicts.append(_verdict(trials, subject, mode, some))


def _measured(
    trials: Trials,
    replies: dict[tuple[str, str], _Reply],
    tokens_of: dict[Meaning, list[int]],
    field: str,
) -> Iterator[dict[str, Any]]:
    """A row for each lens, least lag and reply whose question's `field` can be followed."""
    questions = [trials.questions[each] for each in dict.fromkeys(key[0] for key in replies)]
    donors_of = Pools(questions, trials.survey.split, trials.survey.manifest.study).donors_of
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


def _verdict(trials: Trials, subject: str, mode: str, rows: pd.DataFrame) -> Verdict:
    lift = effect_of(rows["read"] - rows["floor"], MARGIN, share=True)
    answer = lift.judge_lift()
    sentence = (
        f"{_CLAIMS[answer].format(subject)}, when {mode}: it is read {EARLY} or more tokens ahead "
        f"in {rows['read'].mean():.0%} of replies, a lift of {worded(lift)} over its floor."
        f"{caveat(lift, answer, trials.run_size(MODES))}"
    )
    verdict = Verdict(READABILITY, answer, sentence, JACOBIAN, metric=f"{subject}, {mode}")
    return with_figures(verdict, lift)
