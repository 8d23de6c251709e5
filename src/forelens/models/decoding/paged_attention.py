"""One step of attention over keys and values that are kept in pages.

Each page belongs to one row. Its scores are one product with that row's queries, whose grouped
heads take the place of the query length, so the cache is read once and never copied, and a short
row pays nothing for a long neighbour. Only the scores are gathered into rows, for the softmax.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from forelens.models.kernels import product_in_float32

NAME = "forelens_paged"
PAGE = 32


class PagedStep:
    """Where each row's pages are. Page 0 belongs to no row, and fills the table's empty cells."""

    def __init__(
        self,
        pools: Sequence[Tensor],  # by layer: [key or value, page, key head, PAGE, head width]
        positions: Tensor,  # [row]
        table: Tensor,  # [row, column]: the page that holds each stretch of the row
        cells: Tensor,  # [page]: its index in the flattened table
        heads: int,
    ) -> None:
        self.pools, self.positions, self.table = pools, positions, table
        columns = table.shape[1]
        self.owners = cells // columns
        self.written = table.gather(1, positions[:, None] // PAGE).squeeze(1), positions % PAGE
        head = torch.arange(heads, device=table.device)
        self.into_rows = (table[:, None, :] * heads + head[:, None]).flatten()
        in_row = (self.owners[:, None] * heads + head) * columns + (cells % columns)[:, None]
        self.into_pages = in_row.flatten()
        self._masks: dict[int | None, Tensor] = {}

    def mask(self, window: int | None) -> Tensor:
        """[row, 1, key]: 0 where the row may attend, minus infinity elsewhere."""
        if window not in self._masks:
            keys = torch.arange(self.table.shape[1] * PAGE, device=self.table.device)
            distance = self.positions[:, None, None] - keys
            hidden = (distance < 0) | (distance >= (window or len(keys)))
            self._masks[window] = torch.where(hidden, -torch.inf, 0.0)
        return self._masks[window]


def paged_attention(
    module: Any,
    query: Tensor,  # [row, head, 1, head width]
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
    step = paged_steps[query.device]
    rows, heads, width = query[:, :, 0].shape
    pages, group = len(step.owners), heads // key.shape[1]
    keys, values = step.pools[module.layer_idx][:, :pages]
    page, offset = step.written
    keys[page, :, offset], values[page, :, offset] = key[:, :, 0], value[:, :, 0]

    queries = query.flatten(1).index_select(0, step.owners).view(-1, group, width)
    scores = product_in_float32(queries, keys.flatten(0, 1).mT)
    scores = scores.view(-1, PAGE).index_select(0, step.into_rows).view(rows, heads, -1)
    if softcap:
        scores, scaling = torch.tanh(scores * (scaling / softcap)), softcap
    scores = torch.add(step.mask(sliding_window), scores, alpha=scaling)
    weights = scores.softmax(-1)
    if s_aux is not None:  # A sink takes its share of the softmax and gives nothing back.
        weights *= torch.sigmoid(scores.logsumexp(-1) - s_aux)[:, :, None]

    weights = weights.view(-1, PAGE).index_select(0, step.into_pages).to(values.dtype)
    by_page = product_in_float32(weights.view(-1, group, PAGE), values.flatten(0, 1))
    by_row = functional.embedding_bag(
        step.table, by_page.view(pages, -1), mode="sum", padding_idx=0
    )
    return by_row.to(query.dtype).view(rows, 1, heads, -1), None


AttentionInterface.register(NAME, paged_attention)
