"""The KV caches. A row of the batch is known by its slot number.

`PagedCache` is preallocated. Rows come and go at any step, and share the pages of a common prefix.
`PlainCache` is transformers' own, for any architecture: rows start together, padded on the left.
"""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from functools import partial
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from forelens.decoding.cuda_graphs import GraphReplayer
from forelens.decoding.paged_attention import NAME, PAGE, PagedStep, Pool, RunStep, pages_for
from forelens.model.model import Model

# Pages kept free for each row to grow into, so that a new row isn't evicted at once.
HEADROOM = 2
# From this many tokens a row, gathering its pages for SDPA is quicker than reading them in place.
LONG_RUN = {"cpu": 48, "cuda": 96}
# A larger step takes so long that launching its kernels one by one costs nothing.
MOST_REPLAYED_TOKENS = 512


class Hooks(Enum):
    """What is hooked into the blocks during a step. Live hooks can't be replayed."""

    NONE, FIXED, LIVE = range(3)


class Prefix(NamedTuple):
    """Unedited tokens that are computed once, for every row that starts with them."""

    ids: tuple[int, ...]
    slots: Sequence[int]


class Demand(NamedTuple):
    """The room that a job's rows ask for, in tokens."""

    rows: int
    prefix: int
    now: int
    """What each row is known to need, the prefix included."""
    most: int


class Feed(NamedTuple):
    """The tokens that one row takes in one step."""

    slot: int
    start: int
    tokens: Sequence[int]


class Cache(Protocol):
    """What the engine needs of a KV cache."""

    def has_room(self, demands: Sequence[Demand]) -> bool:
        """Whether these jobs can join those that it holds."""

    def add(self, prefixes: Sequence[Prefix]) -> Iterator[None]:
        """Prefill new rows, yielding after each pass."""

    def remove(self, slots: Sequence[int]) -> None: ...

    def longest_feed(self, wanted: Sequence[int]) -> int:
        """The most tokens that a row may take in the next step, given what each would like."""

    def can_step(self, feeds: Sequence[Feed]) -> bool: ...

    def step(self, feeds: Sequence[Feed], hooks: Hooks) -> Tensor:
        """Feed every row that it holds. Gives the final norm's output [token, width].

        A feed may start before the end of the row's last one, whose rest is then forgotten.
        """


class PageTable:
    """Which pages hold each row. Page 0 belongs to none.

    Rows that start alike share their full pages, by reference count.
    """

    def __init__(self, pages: int) -> None:
        self.rows: dict[int, list[int]] = {}
        self._references = [0] * pages
        # The lowest free page goes first, as pages that are never touched cost a CPU nothing.
        self._free = list(range(1, pages))
        self.touched = 1

    @property
    def free(self) -> int:
        return len(self._free)

    def shortfall(self, slot: int, tokens: int) -> int:
        return max(0, pages_for(tokens) - len(self.rows.get(slot, ())))

    def grow(self, slot: int, tokens: int) -> list[int]:
        """The row's pages, once it has enough for `tokens`."""
        pages = self.rows.setdefault(slot, [])
        while len(pages) * PAGE < tokens:
            pages.append(page := heapq.heappop(self._free))
            self._references[page] = 1
            self.touched = max(self.touched, page + 1)
        return pages

    def fork(self, source: int, slot: int, tokens: int) -> list[tuple[int, int]]:
        """Start a row with the first `tokens` of another. Gives the page to copy, and where to.

        A page that is partly filled is copied, as both rows will write to it.
        """
        full = tokens // PAGE
        self.rows[slot] = self.rows[source][:full]
        for page in self.rows[slot]:
            self._references[page] += 1
        return list(zip(self.rows[source][full:], self.grow(slot, tokens)[full:], strict=False))

    def release(self, slot: int) -> None:
        for page in self.rows.pop(slot):
            self._references[page] -= 1
            if not self._references[page]:
                heapq.heappush(self._free, page)


class PagedCache:
    """A KV cache of fixed-size pages."""

    def __init__(
        self,
        model: Model,
        tokens: int,
        layout: Sequence[Tensor],
        kernel: type[PagedStep],
        *,
        graphs: bool,
    ) -> None:
        """`layout` holds a sample of each layer's keys, for their shape, dtype and device."""
        self._model, self._kernel = model, kernel
        self._pages = pages = pages_for(tokens) + 1
        self._table = PageTable(pages)
        self._pools = [_pool(keys, pages) for keys in layout]
        self._devices = {keys.device for keys in layout}
        self._cleared = 0
        self._prefixes: dict[int, tuple[int, ...]] = {}
        self._step_tokens = model.batch_tokens()
        self.replayer = GraphReplayer(model.device, model.agree) if graphs else None

    def has_room(self, demands: Sequence[Demand]) -> bool:
        wanted = sum(pages_wanted(each, HEADROOM) for each in demands)
        return len(self._table.rows) + wanted <= self._table.free or (
            not self._table.rows and wanted <= self._table.free
        )

    def add(self, prefixes: Sequence[Prefix]) -> Iterator[None]:
        """Prefill new rows, computing no token twice. In rounds, each copies what it can.

        Of those that would go on alike from there, the longest is computed and the others wait.
        """
        waiting = sorted(
            ((prefix.ids, slot) for prefix in prefixes for slot in prefix.slots),
            key=lambda row: -len(row[0]),
        )
        while waiting:
            held = sorted((ids, slot) for slot, ids in self._prefixes.items())
            computed: dict[tuple[int, ...], Feed] = {}
            started, later, copies = {}, [], []
            for ids, slot in waiting:
                shared, source = _longest_shared(ids, held)
                if shared < len(ids):
                    if ids[: shared + 1] in computed:
                        later.append((ids, slot))
                        continue
                    computed[ids[: shared + 1]] = Feed(slot, shared, ids[shared:])
                if shared:
                    copies += self._table.fork(source, slot, shared)
                self._table.grow(slot, len(ids))
                started[slot] = ids
            self._copy_pages(copies)
            for feeds in in_steps(list(computed.values()), self._step_tokens):
                self.step(feeds, Hooks.NONE)
                yield
            self._prefixes |= started
            waiting = later

    def remove(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self._table.release(slot)
            del self._prefixes[slot]

    def longest_feed(self, wanted: Sequence[int]) -> int:
        single = wanted.count(1)
        return max(1, (self._step_tokens - single) // max(1, len(wanted) - single))

    def can_step(self, feeds: Sequence[Feed]) -> bool:
        more = sum(self._table.shortfall(f.slot, f.start + len(f.tokens)) for f in feeds)
        return more <= self._table.free

    @torch.no_grad()
    def step(self, feeds: Sequence[Feed], hooks: Hooks) -> Tensor:
        """Run these feeds through the model. A row with no feed is left as it is."""
        runs = [range(feed.start, feed.start + len(feed.tokens)) for feed in feeds]
        held = [self._table.grow(f.slot, run.stop) for f, run in zip(feeds, runs, strict=True)]
        self._clear_new_pages()
        count, columns = sum(map(len, runs)), pages_for(max(run.stop for run in runs))
        long = count >= LONG_RUN.get(self._model.device.type, 16) * len(runs)
        replayable = hooks is not Hooks.LIVE and not long and count <= MOST_REPLAYED_TOKENS
        replayer, size = self.replayer if replayable else None, count
        if replayer is not None:  # Few shapes mean few graphs.
            size, columns = padded_tokens(count), _round_up(max(columns, 128), 1)

        fed, table = np.zeros((2, size), np.int64), np.zeros((size, columns), np.int64)
        fed[:, :count] = list(chain(*(feed.tokens for feed in feeds))), list(chain(*runs))
        first = 0
        for run, pages in zip(runs, held, strict=True):
            table[first : (first := first + len(run)), : len(pages)] = pages[:columns]
        inputs = [torch.from_numpy(fed), torch.from_numpy(table)]
        by_run = partial(RunStep, runs=runs, by_token=self._kernel)
        forward = partial(self._forward, by_run if long else self._kernel)
        return forward(*inputs) if replayer is None else replayer(forward, inputs, hooks)[:count]

    def _forward(self, kernel: Callable[..., PagedStep], fed: Tensor, table: Tensor) -> Tensor:
        """Each token goes in as a text of its own, and finds its row through `table`."""
        model = self._model
        steps = {on: kernel(self._pools, fed[1].to(on), table.to(on)) for on in self._devices}
        ids, positions = fed.to(model.device)[:, :, None]
        with model.anatomy.attending_with(NAME):
            return model.forward(ids, position_ids=positions, paged_steps=steps)[:, 0]

    def _copy_pages(self, copies: Sequence[tuple[int, int]]) -> None:
        self._clear_new_pages()
        if copies:
            pairs = {on: torch.tensor(copies, device=on).T for on in self._devices}
            for pages in chain(*self._pools):
                sources, targets = pairs[pages.device]
                pages.index_copy_(0, targets, pages.index_select(0, sources))

    def _clear_new_pages(self) -> None:
        """Zero the pages that are used for the first time. No mask hides a NaN."""
        if self._table.touched > self._cleared:
            # A GPU clears them all in less time than it would take to be told again.
            end = self._table.touched if self._model.device.type == "cpu" else self._pages
            for pages in chain(*self._pools):
                pages[self._cleared : end] = 0
            self._cleared = end


def pages_wanted(demand: Demand, headroom: int) -> int:
    """The pages of a job's rows, with up to `headroom` for each to grow into."""
    shared = demand.prefix // PAGE
    each = min(pages_for(demand.now) + headroom, pages_for(demand.most))
    return shared + demand.rows * (each - shared)


def in_steps(feeds: Sequence[Feed], tokens: int) -> Iterator[list[Feed]]:
    """`feeds` in order, cut into even steps of at most `tokens`."""
    total = sum(len(feed.tokens) for feed in feeds)
    size = -(-total // -(-total // tokens)) if total else 0
    step: list[Feed] = []
    room = size
    for slot, start, rest in feeds:
        while rest:
            step.append(Feed(slot, start, rest[:room]))
            start, rest, room = start + room, rest[room:], room - len(step[-1].tokens)
            if not room:
                yield step
                step, room = [], size
    if step:
        yield step


def padded_tokens(tokens: int) -> int:
    """A small step costs the reading of the weights whatever its size, so is padded coarsely."""
    return _round_up(max(tokens, 32), 4 if tokens > 128 else 1)


def _round_up(size: int, steps_per_doubling: int) -> int:
    step = max(1, 2 ** (size.bit_length() - 1) // steps_per_doubling)
    return -(-size // step) * step


def _pool(sample: Tensor, pages: int) -> Pool:
    _, heads, _, width = sample.shape
    shapes = (pages, heads, width, PAGE), (pages, heads, PAGE, width)
    return Pool(*(sample.new_empty(shape) for shape in shapes))


def _longest_shared(
    ids: tuple[int, ...], held: Sequence[tuple[tuple[int, ...], int]]
) -> tuple[int, int]:
    """How many first tokens `ids` has in common with one of the sorted `held`, and its slot."""
    at, best = bisect_left(held, (ids,)), (0, 0)
    for other, slot in held[max(0, at - 1) : at + 1]:
        lengths = range(min(len(ids), len(other)))
        shared = bisect_left(lengths, True, key=lambda n: ids[: n + 1] != other[: n + 1])
        best = max(best, (shared, slot))
    return best


class PlainCache:
    """transformers' own KV cache."""

    def __init__(self, model: Model, tokens: int) -> None:
        self._model, self._tokens = model, tokens
        self._slots: list[int] = []

    def has_room(self, demands: Sequence[Demand]) -> bool:
        rows, most = sum(each.rows for each in demands), max(each.most for each in demands)
        can_share = len(demands) == 1 or most <= self._model.anatomy.routes.longest_batched
        return not self._slots and rows * most <= self._tokens and can_share

    def add(self, prefixes: Sequence[Prefix]) -> Iterator[None]:
        self._cache = DynamicCache(config=self._model.anatomy.config)
        ids = self._model.padded([prefix.ids for prefix in prefixes], side="left")
        self._mask = self._model.padded([[1] * len(prefix.ids) for prefix in prefixes], side="left")
        if ids.numel():
            self._forward(ids, (self._mask.cumsum(1) - 1).clamp(min=0))
        self._keep([row for row, prefix in enumerate(prefixes) for _ in prefix.slots])
        self._slots = [slot for prefix in prefixes for slot in prefix.slots]
        yield

    def remove(self, slots: Sequence[int]) -> None:
        self._keep([row for row, slot in enumerate(self._slots) if slot not in slots])
        self._slots = [slot for slot in self._slots if slot not in slots]

    def longest_feed(self, wanted: Sequence[int]) -> int:
        """A recurrent layer takes several tokens only at the start of its text."""
        return 1 if self._mask.shape[1] else min(wanted)

    def can_step(self, feeds: Sequence[Feed]) -> bool:
        return True

    def step(self, feeds: Sequence[Feed], hooks: Hooks) -> Tensor:
        ids = self._model.padded([feed.tokens for feed in feeds])
        positions = self._model.padded([range(f.start, f.start + len(f.tokens)) for f in feeds])
        self._mask = torch.cat([self._mask, torch.ones_like(ids)], 1)
        return self._forward(ids, positions).flatten(0, 1)

    def _forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self._model.forward(
            ids, self._cache, attention_mask=self._mask, position_ids=positions
        )

    def _keep(self, rows: list[int]) -> None:
        index = torch.tensor(rows, dtype=torch.long, device=self._model.device)
        if self._mask.shape[1]:
            self._cache.reorder_cache(index)
        self._mask = self._mask[index]
