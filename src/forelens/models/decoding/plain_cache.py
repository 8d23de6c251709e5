"""transformers' own cache, for any architecture: rows start together, padded on the left."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import DynamicCache

from forelens.models.decoding.cache import Demand, Hooks, Prefix
from forelens.models.model import Model


class PlainCache:
    def __init__(self, model: Model, tokens: int) -> None:
        self._model, self._tokens = model, tokens
        self._slots: list[int] = []

    def has_room(self, rows: Sequence[Demand]) -> bool:
        return not self._slots and len(rows) * max(row.most for row in rows) <= self._tokens

    def add(self, prefixes: Sequence[Prefix]) -> None:
        self._cache = DynamicCache(config=self._model.anatomy.config)
        ids = self._model.padded([prefix.ids for prefix in prefixes], side="left")
        self._mask = self._model.padded([[1] * len(prefix.ids) for prefix in prefixes], side="left")
        if ids.numel():
            self._forward(ids, (self._mask.cumsum(1) - 1).clamp(min=0))
        self._keep([row for row, prefix in enumerate(prefixes) for _ in prefix.slots])
        self._slots = [slot for prefix in prefixes for slot in prefix.slots]

    def remove(self, slots: Sequence[int]) -> None:
        self._keep([row for row, slot in enumerate(self._slots) if slot not in slots])
        self._slots = [slot for slot in self._slots if slot not in slots]

    def can_step(self, slots: Sequence[int], positions: Sequence[int]) -> bool:
        return True

    def step(
        self, slots: Sequence[int], tokens: Sequence[int], positions: Sequence[int], hooks: Hooks
    ) -> Tensor:
        ids, places = torch.tensor([tokens, positions], device=self._model.device)[:, :, None]
        self._mask = torch.cat([self._mask, torch.ones_like(ids)], 1)
        return self._forward(ids, places)[:, 0]

    def _forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self._model.forward(
            ids, self._cache, attention_mask=self._mask, position_ids=positions
        )

    def _keep(self, rows: list[int]) -> None:
        index = torch.tensor(rows, dtype=torch.long, device=self._model.device)
        if self._mask.shape[1]:
            self._cache.reorder_cache(index)
        self._mask = self._mask[index]
