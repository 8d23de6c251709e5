"""The progress of one job through the loop. There are no tensors here."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from forelens.models.decoding.cache import Demand, Prefix
from forelens.models.decoding.jobs import Branch, Job
from forelens.models.edits import Edit


class Task:
    """A job with its results so far, which outlast an eviction from the cache."""

    def __init__(self, index: int, job: Job, context: int | None) -> None:
        self.index, self.job = index, job
        self.branches = [Branch() for _ in job.edits]
        self.budget = job.max_new_tokens
        if context is not None:
            self.budget = max(0, min(self.budget, context - len(job.prompt_ids)))

    @cached_property
    def uniforms(self) -> np.ndarray:
        """The random number behind each new token, whatever the batch that it is drawn in."""
        return np.random.default_rng(self.job.seed).random(self.budget, np.float32)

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

    def demands(self) -> list[Demand]:
        prompt = len(self.job.prompt_ids)
        return [Demand(prompt + len(b.output_ids), prompt + self.budget) for b in self.branches]

    def start(self, slots: Sequence[int], live: bool) -> tuple[Prefix, list["Row"]]:
        """Rows in step with each other, from the end of what they all have in common.

        After an eviction they retrace their tokens, those of finished branches too, since others
        may take their edits from them.
        """
        known = list(self.job.prompt_ids)
        if len(self.branches) == 1 and not live:
            # The last token is retraced, as it may be the one that ended the branch.
            known += self.branches[0].output_ids[:-1]
        position = len(known) - 1
        if self.first_step is not None:
            position = min(position, self.first_step)
        rows = [
            Row(self, branch, edit, slot, position)
            for branch, edit, slot in zip(self.branches, self.job.edits, slots, strict=True)
        ]
        for row in rows:
            row.siblings = rows
            row.branch.ending = None
        return Prefix(known[:position], slots), rows


@dataclass(eq=False)
class Row:
    task: Task
    branch: Branch
    edit: Edit | None
    slot: int
    position: int
    """Of the token that it is fed next."""
    siblings: Sequence["Row"] = ()

    @property
    def written(self) -> int:
        """How many generated tokens lie up to `position`; negative within the prompt."""
        return self.position + 1 - len(self.task.job.prompt_ids)

    def token_at(self, position: int) -> int:
        prompt = self.task.job.prompt_ids
        inside = position < len(prompt)
        return prompt[position] if inside else self.branch.output_ids[position - len(prompt)]

    @property
    def edited(self) -> bool:
        return self.edit is not None and self.position in self.edit.positions

    @property
    def samples(self) -> bool:
        return self.written == len(self.branch.output_ids) < self.task.budget

    @property
    def scores(self) -> bool:
        first = self.task.job.score_from
        due = first is not None and self.position + 1 == first + len(self.branch.log_probs)
        return due and self.written < 0

    def advance(self, stop_ids: Set[int]) -> None:
        self.position += 1
        if self.written > 0 and self.token_at(self.position) in stop_ids:
            self.branch.ending = "stop"
        elif self.written >= self.task.budget:
            self.branch.ending = "length"
