"""Attention over a paged KV cache, for the tokens of one step. Any row may feed several.

A layer's keys are [page, key head, head width, PAGE] and its values [page, key head, PAGE, head
width]. So a page's scores are a weighted sum of rows of keys, and a head's output a weighted sum
of rows of values. `embedding_bag` computes both where they lie: nothing is gathered or converted,
a page may belong to many rows, and a short row pays little for a long neighbour.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

PAGE = 64

NAME = "forelens_paged"
# Larger temporaries are handed back to the system, and cost a page fault for every 4 KiB.
SCORES_AT_ONCE = 2**20


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Pool(NamedTuple):
    """One layer's pages."""

    keys: Tensor
    values: Tensor


class Variant(NamedTuple):
    """How a layer's attention departs from the plain causal kind."""

    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    """[head]: a score that takes its share of the softmax, and gives nothing back."""


class PagedStep(ABC):
    """Where the tokens of one step are. Page 0 is no row's, and fills the table's empty cells."""

    def __init__(self, pools: Sequence[Pool], positions: Tensor, table: Tensor) -> None:
        """`positions` is [token], and `table` [token, column] has the pages of each token's row."""
        self.pools, self.positions, self.table = pools, positions, table
        self._page = table.gather(1, positions[:, None] // PAGE)[:, 0]
        self._offset = positions % PAGE
        self.dtype = pools[0].keys.dtype
        self.rotation: tuple[Tensor, Tensor] | None = None
        """Kept here by the first fused block, for the others."""

    def attend(
        self,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scaling: float,
        *variant: Any,
    ) -> Tensor:
        """Store the tokens' keys and values, and attend. All are [token, head, head width]."""
        pool = self.pools[layer]
        pool.keys[self._page, :, :, self._offset] = keys.to(self.dtype)
        pool.values[self._page, :, self._offset] = values.to(self.dtype)
        return self.read(pool, queries, scaling, Variant(*variant)).to(queries.dtype)

    @abstractmethod
    def read(self, pool: Pool, queries: Tensor, scaling: float, variant: Variant) -> Tensor: ...


class BagStep(PagedStep):
    """Each token attends by itself, through `embedding_bag`. It suits any device."""

    def __init__(self, pools: Sequence[Pool], positions: Tensor, table: Tensor) -> None:
        super().__init__(pools, positions, table)
        self._bags: dict[tuple[Any, ...], list[_Bags]] = {}

    def read(self, pool: Pool, queries: Tensor, scaling: float, variant: Variant) -> Tensor:
        heads = queries.shape[1]
        kind = (variant.window, heads, pool.keys.shape)
        if kind not in self._bags:
            tokens = max(1, SCORES_AT_ONCE // (heads * self.table.shape[1] * PAGE))
            parts = zip(self.positions.split(tokens), self.table.split(tokens), strict=True)
            self._bags[kind] = [_Bags(*part, pool, heads, variant.window) for part in parts]
        bags, queries = self._bags[kind], queries.to(pool.keys.dtype) * scaling
        if len(bags) == 1:
            return bags[0].attend(pool, queries, variant)
        chunks = zip(bags, queries.split(bags[0].tokens), strict=True)
        return torch.cat([each.attend(pool, some, variant) for each, some in chunks])


class _Bags:
    """The indices for some tokens, which serve every layer. A cell is a (token, head, column)."""

    def __init__(
        self, positions: Tensor, table: Tensor, pool: Pool, heads: int, window: int | None
    ) -> None:
        _, key_heads, width, _ = pool.keys.shape
        self.tokens, columns = len(positions), pages_for(int(positions.max()) + 1)

        def count(size: int) -> Tensor:
            return torch.arange(size, dtype=torch.int32, device=table.device)

        hidden = hidden_keys(positions, count(columns * PAGE), window)
        self._mask = torch.where(hidden, -torch.inf, 0.0).to(pool.keys.dtype)[:, None]
        seen = ~hidden.view(self.tokens, 1, columns, PAGE).all(-1)
        seen = seen.expand(-1, heads, -1).flatten()
        self._cells = seen.nonzero()[:, 0]
        self._queries = self._cells // columns
        key_head = count(heads)[:, None] // (heads // key_heads)
        blocks = (table[:, None, :columns].int() * key_heads + key_head).flatten()[
            self._cells, None
        ]
        before = seen.cumsum(0, dtype=torch.int32) - seen.int()
        self._key_rows = (blocks * width + count(width)).flatten(), before * width
        self._value_rows = (blocks * PAGE + count(PAGE)).flatten(), before[::columns] * PAGE

    def attend(self, pool: Pool, queries: Tensor, variant: Variant) -> Tensor:
        width = queries.shape[2]
        by_cell = queries.reshape(-1, width).index_select(0, self._queries)
        scores = _weighted_sums(pool.keys.view(-1, PAGE), *self._key_rows, by_cell)
        scores = scores.view(*queries.shape[:2], -1)
        if variant.softcap:
            scores = torch.tanh(scores / variant.softcap) * variant.softcap
        weights = scores.add_(self._mask).softmax(-1)
        if variant.sinks is not None:
            weights *= torch.sigmoid(scores.float().logsumexp(-1) - variant.sinks)[:, :, None]
        by_cell = weights.view(-1, PAGE).index_select(0, self._cells)
        return _weighted_sums(pool.values.view(-1, width), *self._value_rows, by_cell).view_as(
            queries
        )


class RunStep(PagedStep):
    """Long runs of tokens, as in prefilling: each row's pages are gathered, and go through SDPA."""

    def __init__(
        self,
        pools: Sequence[Pool],
        positions: Tensor,
        table: Tensor,
        runs: Sequence[range],
        by_token: type[PagedStep] = BagStep,
    ) -> None:
        """`runs` has the positions that each row feeds. `by_token` does what SDPA can't."""
        super().__init__(pools, positions, table)
        self._runs, self._lengths = runs, [len(run) for run in runs]
        self._pages = [
            rows[0, : pages_for(run.stop)]
            for run, rows in zip(runs, table.split(self._lengths), strict=True)
        ]
        self._masks: dict[tuple[range, int | None], Tensor] = {}
        self._by_token = cache(partial(by_token, pools, positions, table))

    def read(self, pool: Pool, queries: Tensor, scaling: float, variant: Variant) -> Tensor:
        if variant.softcap or variant.sinks is not None:  # SDPA has neither.
            return self._by_token().read(pool, queries, scaling, variant)
        # On a CPU, SDPA is quickest in fp32. Elsewhere, only one of its kernels takes groups.
        dtype, grouped = (torch.float32, True) if queries.is_cpu else (queries.dtype, False)
        copies = 1 if grouped else queries.shape[1] // pool.keys.shape[1]
        attended = []
        for run, pages, own in zip(
            self._runs, self._pages, queries.split(self._lengths), strict=True
        ):
            keys, values = (
                part.to(dtype, memory_format=torch.contiguous_format).flatten(1, 2)[:, : run.stop]
                for part in (
                    pool.keys[pages].permute(1, 0, 3, 2),
                    pool.values[pages].transpose(0, 1),
                )
            )
            if copies > 1:
                keys, values = (
                    keys.repeat_interleave(copies, 0),
                    values.repeat_interleave(copies, 0),
                )
            causal = run.start == 0 and run.stop <= (variant.window or run.stop)
            found = functional.scaled_dot_product_attention(
                own.to(dtype).transpose(0, 1)[None],
                keys[None],
                values[None],
                None if causal else self._mask(run, variant.window, dtype),
                is_causal=causal,
                scale=scaling,
                enable_gqa=grouped,
            )
            attended.append(found[0].transpose(0, 1))
        return torch.cat(attended)

    def _mask(self, run: range, window: int | None, dtype: torch.dtype) -> Tensor:
        if (run, window) not in self._masks:
            keys = torch.arange(run.stop, device=self.table.device)
            hidden = hidden_keys(keys[run.start :], keys, window)
            self._masks[run, window] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(
                hidden, -torch.inf
            )
        return self._masks[run, window]


def hidden_keys(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """[query, key], from their positions: whether the key is ahead, or beyond the window."""
    ahead = keys > queries[:, None]
    return ahead | (keys <= queries[:, None] - window) if window else ahead


def _weighted_sums(rows: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    return torch.embedding_bag(rows, indices, offsets, per_sample_weights=weights.view(-1))[0]


def _transformers_attention(
    module: Any,
    query: Tensor,  # [token, head, 1, head width]
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    paged_steps: dict[torch.device, PagedStep],
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = query[:, :, 0], key[:, :, 0], value[:, :, 0]
    step, variant = paged_steps[query.device], (sliding_window, softcap, s_aux)
    return step.attend(module.layer_idx, query, key, value, scaling, *variant)[:, None], None


AttentionInterface.register(NAME, _transformers_attention)
