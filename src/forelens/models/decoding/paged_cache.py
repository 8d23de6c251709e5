"""A preallocated KV cache of pages, in which rows come and go at any step and share prefixes."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from forelens.models.decoding import paged_attention
from forelens.models.decoding.cache import Demand, Feed, Hooks, Prefix
from forelens.models.decoding.graphs import Replayer
from forelens.models.decoding.page_table import PAGE, PageTable, pages_for
from forelens.models.decoding.paged_attention import PagedStep, Pool, RunStep
from forelens.models.model import Model

# Pages kept free for each row to grow into, so that a new row isn't evicted at once.
HEADROOM = 2
# From this many tokens a row, gathering its pages for SDPA is quicker than reading them in place.
LONG_RUN = {"cpu": 48, "cuda": 96}
# A larger step takes so long that launching its kernels one by one costs nothing.
MOST_REPLAYED_TOKENS = 512


class PagedCache:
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
        pages = pages_for(tokens) + 1
        self._table = PageTable(pages)
        self._pools = [_pool(keys, pages) for keys in layout]
        self._devices = {keys.device for keys in layout}
        self._cleared = 0
        self._prefixes: dict[int, tuple[int, ...]] = {}
        self._step_tokens = model.batch_tokens()
        self.replayer = Replayer(model.device, model.agree) if graphs else None

    def has_room(self, demands: Sequence[Demand]) -> bool:
        wanted = sum(pages_wanted(each, HEADROOM) for each in demands)
        return len(self._table.rows) + wanted <= self._table.free or (
            not self._table.rows and wanted <= self._table.free
        )

    def add(self, prefixes: Sequence[Prefix]) -> Iterator[None]:
        """No token is computed twice: in rounds, each prefix takes all it can from another row.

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
        """Rows that have no feed are left as they are."""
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
        forward = partial(self._forward, partial(RunStep, runs=runs) if long else self._kernel)
        return forward(*inputs) if replayer is None else replayer(forward, inputs, hooks)[:count]

    def _forward(self, kernel: Callable[..., PagedStep], fed: Tensor, table: Tensor) -> Tensor:
        """Each token goes in as a text of its own, and finds its row through `table`."""
        model = self._model
        steps = {on: kernel(self._pools, fed[1].to(on), table.to(on)) for on in self._devices}
        ids, positions = fed.to(model.device)[:, :, None]
        with model.anatomy.attending_with(paged_attention.NAME):
            return model.forward(ids, position_ids=positions, paged_steps=steps)[:, 0]

    def _copy_pages(self, copies: Sequence[tuple[int, int]]) -> None:
        self._clear_new_pages()
        if copies:
            pairs = {on: torch.tensor(copies, device=on).T for on in self._devices}
            for pages in chain(*self._pools):
                sources, targets = pairs[pages.device]
                pages.index_copy_(0, targets, pages.index_select(0, sources))

    def _clear_new_pages(self) -> None:
        """Fresh memory may hold NaN, which no mask hides."""
        if self._table.touched > self._cleared:
            for pages in chain(*self._pools):
                pages[self._cleared : self._table.touched] = 0
            self._cleared = self._table.touched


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
    # Sums of rows come out in the rows' dtype. float16 holds these as well, and rounds 8× finer.
    dtype = torch.float16 if sample.dtype == torch.bfloat16 and not sample.is_cuda else sample.dtype
    shapes = (pages, heads, width, PAGE), (pages, heads, PAGE, width)
    return Pool(*(sample.new_empty(shape, dtype=dtype) for shape in shapes))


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
