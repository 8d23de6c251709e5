"""Whether the middle entity and the answer are read before they are written, in `thinking`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from forelens.experiments.base import Trials
from forelens.experiments.effects import (
    EffectColumn,
    effect_of,
    effect_rows,
)
from forelens.questions.quantities import number_forms
from forelens.records import JACOBIAN, LOGIT, OUTPUT, Verdict, Vocabulary
from forelens.scoring.following import TokenText, spellings
from forelens.scoring.intervals import INCONCLUSIVE
from forelens.scoring.positions import DonorGroups
from forelens.scoring.verdicts import PRECEDENCE, UNDECIDED, caveat, verdict_on, worded
from forelens.settings import FORESIGHT_LAGS

READABILITY = "readability"
EARLY = FORESIGHT_LAGS.start
MARGIN = 0.1

TOP_COLUMNS = {JACOBIAN: "jacobian_ids", LOGIT: "logit_ids", OUTPUT: "next_token_ids"}
"""Where a trial holds each readout's top tokens."""

_SUBJECTS = {"middle": "middle entity", "answer": "answer"}
_WHEN = {1: "before it is written", EARLY: f"{EARLY} or more tokens before it is written"}
_CLAIMS = {
    "yes": "The Jacobian lens reads the {} before it is written",
    "no": "The Jacobian lens reads the {} beforehand no better than its controls",
}


@dataclass(frozen=True)
class _Reply:
    """One question in one mode."""

    row: Any
    vocabulary: Vocabulary

    def first_written(self, word: str, tokens: list[int]) -> int:
        """Where it first appears, as one of its tokens or spelled out; or else the end."""
        spelled = min(self._text.written_at(word), default=len(self._ids))
        return int(np.flatnonzero(np.isin(self._ids, tokens)).min(initial=spelled))

    def writes(self, word: str, tokens: list[int]) -> bool:
        return self.first_written(word, tokens) < len(self._ids)

    def first_read(self, lens: str, tokens: list[int]) -> float:
        """How many read positions come before the first that has one of `tokens`."""
        found = np.flatnonzero(np.isin(self.tops[lens], tokens).any(1))
        return found[0] if len(found) else np.inf

    @cached_property
    def _ids(self) -> np.ndarray:
        return np.concatenate([self.row.prompt_ids, self.row.output_ids])

    @cached_property
    def _text(self) -> TokenText:
        return TokenText(self._ids.tolist(), self.vocabulary)

    @cached_property
    def tops(self) -> dict[str, np.ndarray]:
        stored = {name: getattr(self.row, column, None) for name, column in TOP_COLUMNS.items()}
        return {
            name: np.stack(list(ids)) for name, ids in stored.items() if isinstance(ids, np.ndarray)
        }


def add_readability(trials: Trials, rows: pd.DataFrame) -> None:
    """How often, and how early, the middle entity and the answer are read before they are written.

    A word is **read** if it is in a readout's top 10 at some position from the question's last
    tokens to the one before it is first written. A reply that never writes it is counted apart. The
    floor is a donor's readouts scored for the same word. A longer stretch gives more chances, so
    each pair is scored on the same number of positions, which end where either text writes the
    word. Any late layer knows the next token, so the verdicts count only what is read 4 or more
    tokens ahead, and more often than by the model's own output.
    """
    vocabulary = trials.run.vocabulary
    replies = {(r.question_id, r.condition): _Reply(r, vocabulary) for r in rows.itertuples()}
    for field, subject in _SUBJECTS.items():
        found = pd.DataFrame(_measured(trials, replies, field))
        if found.empty:
            continue
        written, unwritten = found[found["written"]], found[~found["written"]]
        for lag, when in _WHEN.items():
            _add_shares(trials, written[written["lag"] == lag], f"the {subject} is read {when}")
        unspoken = f"the {subject} is read, of the replies that never write it"
        _add_shares(trials, unwritten[unwritten["lag"] == 1], unspoken)
        lead = EffectColumn("lead", f"tokens from first reading the {subject} to writing it")
        trials.rows += effect_rows(READABILITY, written[written["lag"] == 1], lead)
        for mode, some in found[found["lag"] == EARLY].groupby("condition", sort=False):
            trials.verdicts.append(_verdict(subject, mode, some.set_index("question_id")))


def _add_shares(trials: Trials, found: pd.DataFrame, event: str) -> None:
    floors = found.assign(condition=found["condition"] + ", floor", read=found["floor"])
    both = pd.concat([found, floors]).sort_values("thinking", ascending=False, kind="stable")
    read = EffectColumn("read", f"share in which {event}", share=True)
    trials.rows += effect_rows(READABILITY, both, read)


def _measured(
    trials: Trials,
    replies: dict[tuple[str, str], _Reply],
    field: str,
) -> Iterator[dict[str, Any]]:
    """A row for each lens, least lag and reply whose question's `field` can be followed."""
    questions = [trials.questions[each] for each in dict.fromkeys(key[0] for key in replies)]
    donors_of = DonorGroups(questions, trials.run.split, trials.run.manifest.study).donors_of
    for (question_id, mode), reply in replies.items():
        if (word := getattr(trials.questions[question_id], field)) is None:
            continue
        tokens = [t for form in number_forms(word) for t in spellings(form, reply.vocabulary)]
        own = _chances(reply, word, tokens)
        donors = [replies[donor, mode] for donor in donors_of[question_id]] if own else []
        pairs = [(d, min(own, most)) for d in donors if (most := _chances(d, word, tokens))]
        if not pairs:
            reason = (
                "has no donor" if own else "is in the prompt" if tokens else "is several tokens"
            )
            trials.counts[f"replies whose {_SUBJECTS[field]} {reason}, in {READABILITY}"] += 1
            continue
        if not (written := reply.writes(word, tokens)):
            trials.counts[f"replies that never write the {_SUBJECTS[field]}, in {READABILITY}"] += 1
        stored = [name for name in reply.tops if all(name in donor.tops for donor, _ in pairs)]
        for lens, lag in product(stored, _WHEN):
            first = reply.first_read(lens, tokens)
            yield {
                "question_id": question_id,
                "thinking": reply.row.thinking,
                "condition": mode,
                "direction": lens,
                "lag": lag,
                "written": written,
                "read": np.mean([first + lag <= chances for _, chances in pairs]),
                "floor": np.mean([d.first_read(lens, tokens) + lag <= n for d, n in pairs]),
                "lead": own - first if first < own else np.nan,
            }


def _chances(reply: _Reply, word: str, tokens: list[int]) -> int:
    """How many read positions come before the word; 0 if it can't be read, or is given."""
    written = reply.first_written(word, tokens) if tokens else 0
    return written - int(reply.row.read_from) if written >= len(reply.row.prompt_ids) else 0


def _verdict(subject: str, mode: str, found: pd.DataFrame) -> Verdict:
    written = found[found["written"]]
    lens, output = (written[written["direction"] == name] for name in (JACOBIAN, OUTPUT))
    lift = effect_of(lens["read"] - lens["floor"], MARGIN, share=True)
    lead = effect_of(lens["read"] - output["read"], MARGIN, share=True)
    answers, beyond = {lift.judge_lift(): lift}, f"{worded(lead)} over the model's own output."
    if len(output) == len(lens):
        answers[lead.judge_lift()] = lead
    else:
        answers.setdefault(INCONCLUSIVE, lift)
        beyond = (
            "no figure over the model's own output, which older trials lack. To get one, move "
            "trials/thinking away and run `forelens thinking` again."
        )
    answer = min(answers, key=PRECEDENCE.index)
    question = f"whether the Jacobian lens reads the {subject} before it is written"
    claim = (
        _CLAIMS[answer].format(subject) if answer in _CLAIMS else UNDECIDED[answer].format(question)
    )
    figures = "no reply writes it."
    if len(lens):
        figures = (
            f"it is read {EARLY} or more tokens ahead in {lens['read'].mean():.0%} of the "
            f"{len(lens):,} of {found.index.nunique():,} replies that write it, with "
            f"{worded(lift)} over its floor and {beyond}"
            f"{caveat(answers[answer], answer)}"
        )
    sentence = f"{claim}, when {mode}: {figures}"
    return verdict_on(lift, READABILITY, answer, sentence, JACOBIAN, metric=f"{subject}, {mode}")
