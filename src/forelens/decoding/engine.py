"""The one decoding loop, behind thinking and every experiment.

It does continuous batching: a finished row's place is refilled at once. In a step, each row is fed
one token or several, which are known text to score or edit, or guesses to check.
"""

from collections import deque
from collections.abc import Iterator, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from forelens.decoding.cache_plan import plan_cache
from forelens.decoding.jobs import Branch, Job, LiveEdit, Row, Task
from forelens.decoding.kv_cache import Demand, Feed, Hooks, padded_tokens
from forelens.decoding.paged_attention import PAGE
from forelens.decoding.sampling import Guess, Guesser, draw
from forelens.model.device import stream_retrying_smaller
from forelens.model.edits import Editor, RowEdit
from forelens.model.model import Model
from forelens.settings import Sampling

Advanced = dict[int, list[Branch]]
"""The branches of each job that a step worked on, by the job's index."""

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
) -> Iterator[Advanced]:
    """Run jobs, and after every pass through the model, yield those that it advanced.

    A job is finished when all its branches have ended.

    `stop_ids` are by default the model's. `rows` caps the batch.
    """
    stops = model.chat.stop_ids if stop_ids is None else stop_ids
    context = model.chat.context
    tasks = {n: Task(n, job, context, stops, live is not None) for n, job in enumerate(jobs)}
    size = min(rows or MOST_ROWS.get(model.device.type, 64), sum(len(job.edits) for job in jobs))

    def in_batches(smaller: int) -> Iterator[list[Task]]:
        # Some were finished when they came, or just as memory ran out.
        if finished := [task for task in tasks.values() if task.finished]:
            yield finished
        if waiting := deque(task for task in tasks.values() if not task.finished):
            yield from _Batch(model, waiting, smaller, smaller / size, live).run(sampling)

    for advanced in stream_retrying_smaller(in_batches, size):
        yield {task.index: task.branches for task in advanced}
        for task in advanced:
            if task.finished:
                del tasks[task.index]


def decode_all(
    model: Model, jobs: Sequence[Job], sampling: Sampling, **options: Any
) -> list[list[Branch]]:
    """Each job's branches, in the order of `jobs`."""
    found: Advanced = {}
    for advanced in decode(model, jobs, sampling, **options):
        found |= advanced
    return [found[index] for index in range(len(jobs))]


class _Batch:
    """The rows that are being decoded, and the tasks that wait for a place among them."""

    def __init__(
        self, model: Model, waiting: deque[Task], size: int, share: float, live: LiveEdit | None
    ) -> None:
        """Use up to `size` rows, and `share` of the memory that is free for a cache."""
        plan, copies = plan_cache(model), 1 if live is None else 2
        if not plan.decodes:
            raise model.anatomy.refusal("its cached, padded steps don't give a full pass's states")
        self.model, self.waiting, self.live = model, waiting, live
        self.tasks: list[Task] = []
        self.rows: list[Row] = []
        self.crowded = False
        """A task was evicted, and none has finished since."""
        size = max(size, *(len(task.branches) for task in waiting))
        self.free_slots = list(range(size))
        self.editor = Editor(
            model, [e for t in waiting for e in t.job.edits if e is not None], size
        )
        # transformers' cache can't take back a wrong guess.
        self.guesser = None if plan.layout is None else Guesser(model.device.type)

        each = sorted((plan.tokens_for([task.demand()]) for task in waiting), reverse=True)
        affordable = int(share * plan.affordable_tokens(model)) // copies
        tokens = max(each[0], min(each[0] * min(size, len(each)), affordable))
        # With a live edit, the first cache is the unedited twin's.
        self.caches = [plan.build(model, tokens) for _ in range(copies)]

    @torch.no_grad()
    def run(self, sampling: Sampling) -> Iterator[list[Task]]:
        """Yield the tasks that each pass advanced."""
        while self.waiting or self.rows:
            for _ in self._refill():
                yield []
            yield self.step(sampling)

    def step(self, sampling: Sampling) -> list[Task]:
        feeds, guesses = self._feeds()
        while not self.caches[0].can_step(feeds):
            evicted, self.crowded = self.tasks.pop(), True
            self.waiting.appendleft(evicted)
            self._remove([row for row in self.rows if row.task is evicted])
            feeds, guesses = self._feeds()
        normed = self._forward(feeds)
        self._score(feeds, normed)
        drawn = self._draw(feeds, normed, sampling)
        for row, feed, tokens in zip(self.rows, feeds, drawn, strict=True):
            right = row.advance(feed.tokens, tokens)
            if self.guesser is not None and row in guesses:
                self.guesser.learn(guesses[row][: len(tokens) - 1], right)
        finished = {row.task for row in self.rows if not row.writes and row.task.finished}
        self._remove([row for row in self.rows if not row.ahead or row.task in finished])
        advanced, self.tasks = self.tasks, [task for task in self.tasks if task not in finished]
        self.crowded &= len(self.tasks) == len(advanced)
        return advanced

    def _refill(self) -> Iterator[None]:
        if self.crowded or not self.waiting:
            return
        # Rows that are retracing their text are certain to need these pages too.
        owed = [Demand(1, 0, row.ahead, row.ahead) for row in self.rows if row.ahead > PAGE]
        demands: list[Demand] = []
        joining = 0
        for task in self.waiting:
            wanted = [*demands, task.demand()]
            has_slots = joining + wanted[-1].rows <= len(self.free_slots)
            if not (has_slots and self.caches[0].has_room(owed + wanted)):
                break
            demands, joining = wanted, joining + wanted[-1].rows
        worthwhile = len(demands) == len(self.waiting) or joining >= REFILL_SHARE * len(self.rows)
        if not (demands and worthwhile):
            return
        prefixes, rows = [], []
        for _ in demands:
            self.tasks.append(task := self.waiting.popleft())
            prefix, started = task.start([self.free_slots.pop() for _ in task.branches])
            prefixes.append(prefix)
            rows += started
        self.rows += rows
        self.editor.load([row.slot for row in rows], [row.edit for row in rows])
        for cache in self.caches:
            yield from cache.add(prefixes)

    def _remove(self, leaving: list[Row]) -> None:
        if slots := [row.slot for row in leaving]:
            for cache in self.caches:
                cache.remove(slots)
            self.free_slots += slots
            self.rows = [row for row in self.rows if row.slot not in slots]

    def _feeds(self) -> tuple[list[Feed], dict[Row, list[Guess]]]:
        """What each row is fed: known tokens, as many as its siblings are, and then guesses."""
        known: dict[Task, int] = {}
        for row in self.rows:
            known[row.task] = min(row.ahead, known.get(row.task, row.ahead))
        guesses = {}
        if self.guesser is not None:
            alone = [r for r in self.rows if len(r.siblings) == 1 == known[r.task] and r.writes]
            found = self.guesser.guesses([row.searchable for row in alone], len(self.rows))
            guesses = {row: some for row, some in zip(alone, found, strict=True) if some}
        wanted = []
        for row in self.rows:
            tokens = row.ids[row.position : row.position + known[row.task]]
            if row in guesses:
                room = row.task.budget - len(row.branch.output_ids) - 1
                tokens += [guess.token for guess in guesses[row][:room]]
            wanted.append(tokens)
        most = self.caches[0].longest_feed([len(tokens) for tokens in wanted])
        rows = zip(self.rows, wanted, strict=True)
        return [Feed(row.slot, row.position, tokens[:most]) for row, tokens in rows], guesses

    def _forward(self, feeds: Sequence[Feed]) -> Tensor:
        hooked = self.model.anatomy.hooked
        if self.live is None and not self.editor.layers:
            return self.caches[0].step(feeds, Hooks.NONE)
        places = [
            (row, feed.start + n)
            for row, feed in zip(self.rows, feeds, strict=True)
            for n in range(len(feed.tokens))
        ]
        if self.live is not None:
            twin = self.caches[0].step(feeds, Hooks.NONE)
            hook = self.live.step([row.task.index for row, _ in places], twin)
            with hooked(self.live.layers, hook):
                return self.caches[1].step(feeds, Hooks.LIVE)
        if not any(row.edited_at(position) for row, position in places):
            return self.caches[0].step(feeds, Hooks.NONE)
        index = {place: number for number, place in enumerate(places)}
        self.editor.assign(
            [_row_edit(*place, index) for place in places], padded_tokens(len(places))
        )
        with hooked(self.editor.layers, self.editor):
            return self.caches[0].step(feeds, Hooks.FIXED)

    def _score(self, feeds: Sequence[Feed], normed: Tensor) -> None:
        scored = [
            (row, first + position - feed.start, row.ids[position + 1])
            for row, feed, first in self._with_first_token(feeds)
            for position in row.to_score(len(feed.tokens))
        ]
        if scored:
            rows, numbers, following = zip(*scored, strict=True)
            log_probs = self.model.head.log_probs(normed[list(numbers)], following)
            for row, log_prob in zip(rows, log_probs, strict=True):
                row.branch.log_probs.append(log_prob)

    def _draw(self, feeds: Sequence[Feed], normed: Tensor, sampling: Sampling) -> list[list[int]]:
        """For each row, a token after its last known one if that was fed, and after each guess."""
        numbers: list[int] = []
        uniforms: list[float] = []
        counts = []
        for row, feed, first in self._with_first_token(feeds):
            fed = range(first, first + len(feed.tokens))
            drawing = fed[row.ahead - 1 :] if row.writes else fed[:0]
            written = len(row.branch.output_ids)
            numbers += drawing
            uniforms += row.uniforms[written : written + len(drawing)].tolist()
            counts.append(len(drawing))
        if not numbers:
            return [[] for _ in counts]
        normed = normed if len(numbers) == len(normed) else normed[numbers]
        tokens = iter(draw(self.model.head, normed, uniforms, sampling))
        return [[next(tokens) for _ in range(count)] for count in counts]

    def _with_first_token(self, feeds: Sequence[Feed]) -> Iterator[tuple[Row, Feed, int]]:
        """Each row and its feed, with where that starts among the tokens of the step."""
        first = 0
        for row, feed in zip(self.rows, feeds, strict=True):
            yield row, feed, first
            first += len(feed.tokens)


def _row_edit(row: Row, position: int, index: dict[tuple[Row, int], int]) -> RowEdit:
    if row.edit is None or not row.edited_at(position):
        return RowEdit()
    unedited = (other for other in row.siblings if other.edit is None)
    clean = next((index.get((other, position), 0) for other in unedited), 0)
    if row.edit.as_large_as is None:
        return RowEdit(row.slot, True, clean)
    # A leader that has finished changes nothing any more.
    leader = index.get((row.siblings[row.edit.as_large_as], position), -1)
    return RowEdit(row.slot, leader >= 0, clean, leader)
