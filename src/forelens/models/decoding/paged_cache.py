"""A preallocated cache of pages, in which rows come and go at any step."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache

from forelens.models.decoding import paged_attention
from forelens.models.decoding.cache import Demand, Hooks, Prefix
from forelens.models.decoding.graphs import Replayer
from forelens.models.decoding.page_table import PageTable, pages_for
from forelens.models.decoding.paged_attention import PAGE, PagedStep
from forelens.models.model import Model, batches_by_length

# Pages kept free for each row to grow into, so that a new row isn't evicted at once.
HEADROOM = 4


class PagedCache:
    def __init__(self, model: Model, tokens: int, layout: Sequence[Tensor]) -> None:
        """`layout` holds a sample of each layer's keys, for their shape, dtype and device."""
        self._model, self._table = model, PageTable()
        self._pages = pages_for(tokens) + 1
        self._pools = [
            keys.new_empty(2, self._pages, keys.shape[1], PAGE, keys.shape[3]) for keys in layout
        ]
        self._cleared = 0
        self._devices = {pool.device for pool in self._pools}
        spread = len({weight.device for weight in model.anatomy.decoder.parameters()}) > 1
        graphs = model.anatomy.routes.cuda_graphs and model.device.type == "cuda" and not spread
        self.replayer = Replayer(model.device, model.agree) if graphs else None

    def has_room(self, rows: Sequence[Demand]) -> bool:
        wanted = sum(min(pages_for(row.now) + HEADROOM, pages_for(row.most)) for row in rows)
        return self._table.used + len(self._table.rows) + wanted <= self._pages

    def add(self, prefixes: Sequence[Prefix]) -> None:
        for prefix in prefixes:
            for slot in prefix.slots:
                self._table.grow(slot, len(prefix.ids))
        self._clear_up_to(self._table.used)
        texts = _covering_texts(prefixes)
        for batch in batches_by_length([len(ids) for ids, _ in texts], self._model.batch_tokens()):
            self._prefill([texts[index] for index in batch])

    def remove(self, slots: Sequence[int]) -> None:
        moved, gaps = (
            torch.tensor(pages, dtype=torch.long) for pages in self._table.release(slots)
        )
        self._copy_pages(self._pools, moved, gaps)

    def can_step(self, slots: Sequence[int], positions: Sequence[int]) -> bool:
        rows = zip(slots, positions, strict=True)
        more = sum(self._table.shortfall(slot, position + 1) for slot, position in rows)
        return self._table.used + more <= self._pages

    def step(
        self, slots: Sequence[int], tokens: Sequence[int], positions: Sequence[int], hooks: Hooks
    ) -> Tensor:
        held = [self._table.grow(slot, at + 1) for slot, at in zip(slots, positions, strict=True)]
        rows, columns, pages = len(held), max(map(len, held)), self._table.used
        replayer = None if hooks is Hooks.LIVE else self.replayer
        if replayer is not None:  # Few shapes mean few graphs.
            rows, columns = padded_rows(rows), _round_up(max(columns, 8), 2)
            pages = min(_round_up(max(pages, 256), 4), self._pages)
        self._clear_up_to(pages)
        fed = np.zeros((2, rows), np.int64)
        fed[:, : len(held)] = tokens, positions
        table, cells = np.zeros((rows, columns), np.int64), np.zeros(pages, np.int64)
        for row, own in enumerate(held):
            table[row, : len(own)] = own
        cells[table.ravel()] = np.arange(table.size)
        inputs = [torch.from_numpy(array) for array in (fed, table, cells)]
        if replayer is None:
            return self._forward(*inputs)
        return replayer(self._forward, inputs, hooks)[: len(held)]

    def _forward(self, fed: Tensor, table: Tensor, cells: Tensor) -> Tensor:
        model, heads = self._model, self._model.anatomy.config.num_attention_heads
        steps = {
            device: PagedStep(
                self._pools, fed[1].to(device), table.to(device), cells.to(device), heads
            )
            for device in self._devices
        }
        ids, positions = fed.to(model.device)[:, :, None]
        with model.anatomy.attending_with(paged_attention.NAME):
            return model.forward(ids, position_ids=positions, paged_steps=steps)[:, 0]

    def _prefill(self, texts: Sequence[tuple[Sequence[int], list[int]]]) -> None:
        """Compute each text with the model's own attention, and copy it to its rows' pages."""
        ids, computed = self._model.padded([text for text, _ in texts]), DynamicCache()
        # A system message and the template's opening are the same in every text.
        alike = (ids == ids[:1]).all(0)[: min(len(text) for text, _ in texts) - 1]
        shared = int(alike.cumprod(0).sum()) if len(texts) > 1 else 0
        if shared:
            self._model.forward(ids[:1, :shared], computed)
            computed.batch_repeat_interleave(len(texts))
        self._model.forward(ids[:, shared:], computed)

        columns = pages_for(ids.shape[1])
        copies = [
            (text * columns + column, page)
            for text, (_, slots) in enumerate(texts)
            for slot in slots
            for column, page in enumerate(self._table.rows[slot])
        ]

        def as_pages(keys: Tensor, values: Tensor) -> Tensor:
            both = functional.pad(torch.stack([keys, values]), (0, 0, 0, -ids.shape[1] % PAGE))
            return both.unflatten(3, (columns, PAGE)).transpose(2, 3).flatten(1, 2)

        layers = (as_pages(layer.keys, layer.values) for layer in computed.layers)
        self._copy_pages(layers, *torch.tensor(copies).T)

    def _copy_pages(self, sources: Iterable[Tensor], taken: Tensor, filled: Tensor) -> None:
        on = {device: (taken.to(device), filled.to(device)) for device in self._devices}
        for pool, source in zip(self._pools, sources, strict=True):
            pool[:, on[pool.device][1]] = source[:, on[pool.device][0]]

    def _clear_up_to(self, pages: int) -> None:
        """Fresh memory may hold NaN, which no mask hides. Untouched pages cost a CPU nothing."""
        if pages > self._cleared:
            for pool in self._pools:
                pool[:, self._cleared : pages] = 0
            self._cleared = pages


def padded_rows(rows: int) -> int:
    """A small batch costs the reading of the weights whatever its size, so is padded coarsely."""
    return _round_up(max(rows, 32), 4 if rows > 128 else 1)


def _round_up(size: int, steps_per_doubling: int) -> int:
    step = max(1, 2 ** (size.bit_length() - 1) // steps_per_doubling)
    return -(-size // step) * step


def _covering_texts(prefixes: Sequence[Prefix]) -> list[tuple[Sequence[int], list[int]]]:
    """The fewest texts that start with every prefix, each with the slots that it serves."""
    texts: list[tuple[Sequence[int], list[int]]] = []
    for ids, slots in sorted(((list(ids), slots) for ids, slots in prefixes if ids), reverse=True):
        if not texts or texts[-1][0][: len(ids)] != ids:
            texts.append((ids, []))
        texts[-1][1].extend(slots)
    return texts
