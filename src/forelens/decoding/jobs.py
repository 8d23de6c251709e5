"""What the engine is asked for, and each job's progress through it. There are no tensors here.

A `Job` is a prompt with one branch for each edit. In the engine, a job is a `Task`, and each of
its branches is a `Row` of the batch.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
from torch import Tensor

from forelens.decoding.kv_cache import Demand, Prefix
from forelens.errors import SettingsError
from forelens.model.anatomy import StateHook
from forelens.model.edits import Edit
from forelens.records import Ending


@dataclass(frozen=True)
class Job:
    """One prompt, continued once for each edit. The branches share a prefix and random numbers."""

    prompt_ids: Sequence[int]
    max_new_tokens: int = 0
    seed: int = 0
    edits: Sequence[Edit | None] = (None,)
    score_from: int | None = None
    """Record the log probability of each prompt token from this position on."""
    live_from: int | None = None
    """The first position that a `LiveEdit` acts on; by default the prompt's last."""
    begun: Sequence[Sequence[int]] = ()
    """What each branch had written before an interruption."""
    independent: bool = False
    """Each branch has random numbers of its own."""

    def __post_init__(self) -> None:
        if not self.prompt_ids:
            raise SettingsError("The prompt is empty. Give at least one token.")
        for edit in self.edits:
            if edit is not None and edit.clamps:
                if None not in self.edits:
                    raise ValueError("A swap needs an unedited branch to take its values from.")
                if edit.positions and edit.positions[-1] >= len(self.prompt_ids):
                    raise SettingsError(
                        "A swap is clamped to the unedited run, so it can act only on the given "
                        f"text: positions 0 to {len(self.prompt_ids) - 1}."
                    )


@dataclass
class Branch:
    """What one edit of a job has written and scored."""

    output_ids: list[int] = field(default_factory=list)
    """With the stop token, if one ended it."""
    log_probs: list[float] = field(default_factory=list)
    ending: Ending | None = None
    """None while it is running."""


class LiveEdit(Protocol):
    """An edit that is worked out afresh at every step, with an unedited twin to look at."""

    @property
    def layers(self) -> Sequence[int]: ...

    def label(self, job: int) -> str:
        """Names what is done to this job, so that its text is never taken for another's."""

    def step(self, jobs: Sequence[int], twin: Tensor) -> StateHook:
        """The hook for one step, given each token's job index and unedited final norm's output."""


class Task:
    """A job with its results so far, which outlast an eviction from the cache."""

    def __init__(
        self, index: int, job: Job, context: int | None, stop_ids: Set[int], live: bool
    ) -> None:
        self.index, self.job, self.stop_ids, self._live = index, job, stop_ids, live
        self.branches = [Branch(list(ids)) for ids in job.begun or [()] * len(job.edits)]
        self.budget = job.max_new_tokens
        if context is not None:
            self.budget = max(0, min(self.budget, context - len(job.prompt_ids)))
        for branch in self.branches:
            branch.ending = self.ending_of(branch)

    @cached_property
    def uniforms(self) -> np.ndarray:
        """[branch, token]: the random number behind it, whatever the batch that it is drawn in."""
        shape = len(self.branches) if self.job.independent else 1, self.budget
        drawn = np.random.default_rng(self.job.seed).random(shape, np.float32)
        return np.broadcast_to(drawn, (len(self.branches), self.budget))

    @cached_property
    def first_step(self) -> int | None:
        """The first position that is edited or scored, and so can't be prefilled."""
        job = self.job
        firsts = [edit.first_change for edit in job.edits if edit is not None]
        firsts += [job.live_from, None if job.score_from is None else job.score_from - 1]
        return min((first for first in firsts if first is not None), default=None)

    @property
    def finished(self) -> bool:
        return all(branch.ending for branch in self.branches)

    def is_written(self, branch: Branch) -> bool:
        """Whether the branch has drawn its last token."""
        written = branch.output_ids
        return len(written) >= self.budget or (bool(written) and written[-1] in self.stop_ids)

    def ending_of(self, branch: Branch) -> Ending | None:
        """How the branch has ended, if it has nothing more to write or score."""
        job, written = self.job, branch.output_ids
        if job.score_from and job.score_from + len(branch.log_probs) < len(job.prompt_ids):
            return None
        if not self.is_written(branch):
            return None
        return "stop" if written and written[-1] in self.stop_ids else "length"

    def demand(self) -> Demand:
        prompt, written = len(self.job.prompt_ids), max(len(b.output_ids) for b in self.branches)
        return Demand(len(self.branches), self._prefilled(), prompt + written, prompt + self.budget)

    def start(self, slots: Sequence[int]) -> tuple[Prefix, list["Row"]]:
        """The prefix to prefill, and a row for each branch, all at the prefix's end.

        After an eviction they retrace their tokens, those of finished branches too, since others
        may take their edits from them.
        """
        position = self._prefilled()
        each = zip(self.branches, self.job.edits, self.uniforms, slots, strict=True)
        rows = [
            Row(
                self,
                branch,
                edit,
                uniforms,
                slot,
                position,
                [*self.job.prompt_ids, *branch.output_ids],
            )
            for branch, edit, uniforms, slot in each
        ]
        for row in rows:
            row.siblings = rows
        return Prefix(tuple(rows[0].ids[:position]), slots), rows

    def _prefilled(self) -> int:
        known = len(self.job.prompt_ids)
        if len(self.branches) == 1 and not self._live:
            known += len(self.branches[0].output_ids)
        return known - 1 if self.first_step is None else min(known - 1, self.first_step)


@dataclass(eq=False)
class Row:
    """One branch, while it is in the batch."""

    task: Task
    branch: Branch
    edit: Edit | None
    uniforms: np.ndarray
    slot: int
    position: int
    """Of the token that it is fed next."""
    ids: list[int]
    """The prompt, and what has been written."""
    siblings: Sequence["Row"] = ()
    writes: bool = field(init=False)
    """Whether it has more tokens to draw."""
    ahead: int = field(init=False)
    """How many known tokens it has yet to be fed. A last token is fed only to draw another."""
    _characters: str = ""

    def __post_init__(self) -> None:
        self._take_stock()

    def searchable(self) -> str:
        """Its tokens as one character each, in which a search runs at the speed of C."""
        self._characters += "".join(map(chr, self.ids[len(self._characters) :]))
        return self._characters

    def edited_at(self, position: int) -> bool:
        return self.edit is not None and position in self.edit.positions

    def to_score(self, fed: int) -> range:
        """Of the next `fed` positions, those whose following token lacks its log probability."""
        job = self.task.job
        if job.score_from is None:
            return range(0)
        first = job.score_from - 1 + len(self.branch.log_probs)
        return range(first, min(self.position + fed, len(job.prompt_ids) - 1))

    def advance(self, fed: Sequence[int], drawn: Sequence[int]) -> int:
        """Take the tokens `drawn` after the last ones `fed`, up to the first wrong guess.

        Gives how many guesses were right.
        """
        guesses = fed[len(fed) - len(drawn) + 1 :]
        right = 0
        for token in drawn:
            self.ids.append(token)
            self.branch.output_ids.append(token)
            if (
                right == len(guesses)
                or token != guesses[right]
                or self.task.is_written(self.branch)
            ):
                break
            right += 1
        self.position += len(fed) - len(guesses) + right
        self._take_stock()
        self.branch.ending = None if self.writes else self.task.ending_of(self.branch)
        return right

    def _take_stock(self) -> None:
        # A GPU waits while every row is looked at, several times a step.
        self.writes = not self.task.is_written(self.branch)
        self.ahead = len(self.ids) - self.position - (not self.writes)
