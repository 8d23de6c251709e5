"""transformers' own cache, for any architecture: rows start together, padded on the left."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from transformers import DynamicCache

from forelens.models.decoding.cache import Demand, Feed, Hooks, Prefix
from forelens.models.model import Model


class PlainCache:
    def __init__(self, model: Model, tokens: int) -> None:
        self._model, self._tokens = model, tokens
        self._slots: list[int] = []

    def has_room(self, demands: Sequence[Demand]) -> bool:
        rows, most = sum(each.rows for each in demands), max(each.most for each in demands)
        return not self._slots and rows * most <= self._tokens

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
