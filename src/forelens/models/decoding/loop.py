"""Decode many jobs in one batch, refilling it as rows finish."""

from collections import deque
from collections.abc import Iterator, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from forelens.models.decoding.cache import Demand, Hooks
from forelens.models.decoding.choosing import cache_plan
from forelens.models.decoding.jobs import Branch, Job, LiveEdit
from forelens.models.decoding.paged_attention import PAGE
from forelens.models.decoding.paged_cache import padded_rows
from forelens.models.decoding.rows import Row, Task
from forelens.models.decoding.sampling import sample
from forelens.models.editor import Aim, Editor
from forelens.models.head import require_finite
from forelens.models.memory import halved, is_out_of_memory
from forelens.models.model import Model
from forelens.study import Sampling

Finished = list[tuple[int, list[Branch]]]

# Past these, a larger batch adds work at risk and little speed.
MOST_ROWS = {"cpu": 128, "mps": 64, "cuda": 256}
# Prefilling interrupts decoding, so new rows wait until they are this share of the batch.
REFILL_SHARE = 1 / 8


def decode(
    model: Model,
    jobs: Sequence[Job],
    sampling: Sampling,
    *,
    stop_ids: Set[int] | None = None,
    live: LiveEdit | None = None,
    rows: int | None = None,
) -> Iterator[Finished]:
    """After every step, yield the jobs that it finished: each one's index and branches.

    `stop_ids` are by default the model's. `rows` caps the batch.
    """
    stop_ids = model.chat.stop_ids if stop_ids is None else stop_ids
    waiting = deque(Task(index, job, model.chat.context) for index, job in enumerate(jobs))
    size = min(rows or MOST_ROWS.get(model.device.type, 64), sum(len(job.edits) for job in jobs))
    share, batch = 1.0, None
    while waiting or (batch is not None and batch.rows):
        try:
            with torch.no_grad():
                batch = batch or _Batch(model, waiting, size, share, live)
                finished = batch.step(sampling, stop_ids)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            waiting.extendleft(reversed(batch.tasks if batch else []))
            batch = None
        else:
            yield finished
        if batch is None:
            size, share = halved(size), share / 2


def decode_all(
    model: Model, jobs: Sequence[Job], sampling: Sampling, **options: Any
) -> list[list[Branch]]:
    """Each job's branches, in the order of `jobs`."""
    done = dict(result for step in decode(model, jobs, sampling, **options) for result in step)
    return [done[index] for index in range(len(jobs))]


class _Batch:
    def __init__(
        self, model: Model, waiting: deque[Task], size: int, share: float, live: LiveEdit | None
    ) -> None:
        """Use up to `size` rows, and `share` of the memory that is free for a cache."""
        self.model, self.waiting, self.live = model, waiting, live
        self.tasks: list[Task] = []
        self.rows: list[Row] = []
        widest = max(len(task.branches) for task in waiting)
        size = max(size, widest)
        self.free_slots = list(range(size))
        edits = [edit for task in waiting for edit in task.job.edits if edit is not None]
        self.editor = Editor(model, edits, size, padded_rows(size))

        plan, copies = cache_plan(model), 1 if live is None else 2
        longest = max(len(task.job.prompt_ids) + task.budget for task in waiting) + 2 * PAGE
        affordable = int(share * plan.affordable_tokens(model)) // copies
        tokens = max(widest * longest, min(size * longest, affordable))
        # With a live edit, the first cache is the unedited twin's.
        self.caches = [plan.build(model, tokens) for _ in range(copies)]

    def step(self, sampling: Sampling, stop_ids: Set[int]) -> Finished:
        self._refill()
        while not self.caches[0].can_step(*self._places()):
            evicted = self.tasks.pop()
            self.waiting.appendleft(evicted)
            self._remove([row for row in self.rows if row.task is evicted])
        normed = self._forward()
        self._score(normed)
        self._sample(normed, sampling)
        for row in self.rows:
            row.advance(stop_ids)
        ended = [row for row in self.rows if row.branch.ending]
        if not ended:
            return []
        self._remove(ended)
        finished = [(task.index, task.branches) for task in self.tasks if task.finished]
        self.tasks = [task for task in self.tasks if not task.finished]
        return finished

    def _places(self) -> tuple[list[int], list[int]]:
        return [row.slot for row in self.rows], [row.position for row in self.rows]

    def _refill(self) -> None:
        joining = 0
        demands: list[Demand] = []
        for task in self.waiting:
            wanted = demands + task.demands()
            if len(wanted) > len(self.free_slots) or not self.caches[0].has_room(wanted):
                break
            joining, demands = joining + 1, wanted
        worthwhile = joining == len(self.waiting) or len(demands) >= REFILL_SHARE * len(self.rows)
        if not (joining and worthwhile):
            return
        prefixes, rows = [], []
        for _ in range(joining):
            task = self.waiting.popleft()
            self.tasks.append(task)
            slots = [self.free_slots.pop() for _ in task.branches]
            prefix, started = task.start(slots, live=self.live is not None)
            prefixes.append(prefix)
            rows += started
        self.rows += rows
        self.editor.load([row.slot for row in rows], [row.edit for row in rows])
        for cache in self.caches:
            cache.add(prefixes)

    def _remove(self, leaving: list[Row]) -> None:
        slots = [row.slot for row in leaving]
        for cache in self.caches:
            cache.remove(slots)
        self.free_slots += slots
        self.rows = [row for row in self.rows if row.slot not in slots]

    def _forward(self) -> Tensor:
        slots, positions = self._places()
        tokens = [row.token_at(row.position) for row in self.rows]
        hooked = self.model.anatomy.hooked
        if self.live is not None:
            twin = self.caches[0].step(slots, tokens, positions, Hooks.NONE)
            jobs = [row.task.index for row in self.rows]
            hook = self.live.step(jobs, positions, self.model.head.next_token_logits(twin))
            with hooked(self.live.layers, hook):
                return self.caches[1].step(slots, tokens, positions, Hooks.LIVE)
        if not any(row.edited for row in self.rows):
            return self.caches[0].step(slots, tokens, positions, Hooks.NONE)
        index = {row: number for number, row in enumerate(self.rows)}
        self.editor.aim([_aim(row, index) for row in self.rows])
        with hooked(self.editor.layers, self.editor):
            return self.caches[0].step(slots, tokens, positions, Hooks.FIXED)

    def _logits(self, normed: Tensor, numbers: list[int]) -> Tensor:
        everyone = len(numbers) == len(normed)
        return self.model.head.next_token_logits(normed if everyone else normed[numbers])

    def _score(self, normed: Tensor) -> None:
        if scoring := {number: row for number, row in enumerate(self.rows) if row.scores}:
            following = [row.token_at(row.position + 1) for row in scoring.values()]
            log_probs = self._logits(normed, list(scoring)).log_softmax(-1)
            log_probs = log_probs[range(len(following)), following]
            require_finite(log_probs)
            for row, log_prob in zip(scoring.values(), log_probs.tolist(), strict=True):
                row.branch.log_probs.append(log_prob)

    def _sample(self, normed: Tensor, sampling: Sampling) -> None:
        if drawing := {number: row for number, row in enumerate(self.rows) if row.samples}:
            uniforms = torch.tensor(
                [row.task.uniforms.item(row.written) for row in drawing.values()]
            )
            logits = self._logits(normed, list(drawing))
            tokens = sample(logits, uniforms.to(logits.device), sampling)
            for row, token in zip(drawing.values(), tokens.tolist(), strict=True):
                row.branch.output_ids.append(token)


def _aim(row: Row, index: dict[Row, int]) -> Aim:
    if row.edit is None or not row.edited:
        return Aim()
    clean = next((index.get(other, 0) for other in row.siblings if other.edit is None), 0)
    if row.edit.as_large_as is None:
        return Aim(row.slot, True, clean)
    # A leader that has finished changes nothing any more.
    leader = index.get(row.siblings[row.edit.as_large_as], -1)
    return Aim(row.slot, leader >= 0, clean, leader)
