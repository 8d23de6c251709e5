"""Pick the cache that suits a model, and size it from the free memory."""

from collections import Counter
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import DynamicCache

from forelens.models.decoding.cache import Cache, Hooks, Prefix
from forelens.models.decoding.paged_attention import PAGE
from forelens.models.decoding.paged_cache import PagedCache
from forelens.models.decoding.plain_cache import PlainCache
from forelens.models.memory import free_bytes, is_out_of_memory
from forelens.models.model import Model
from forelens.progress import notify

_plans: WeakKeyDictionary[Model, "CachePlan"] = WeakKeyDictionary()


@dataclass(frozen=True)
class CachePlan:
    layout: list[Tensor] | None
    """A sample of each layer's keys; None where the model needs transformers' own cache."""

    def affordable_tokens(self, model: Model) -> int:
        if self.layout is None:
            # Growing and reordering a plain cache copies it.
            return free_bytes(model.device) // (8 * model.blocks * model.width)
        bytes_each: Counter[torch.device] = Counter()
        for keys in self.layout:
            bytes_each[keys.device] += 2 * keys[0, :, 0].nbytes
        return min(int(0.6 * free_bytes(device)) // each for device, each in bytes_each.items())

    def build(self, model: Model, tokens: int) -> Cache:
        if self.layout is None:
            return PlainCache(model, tokens)
        return PagedCache(model, tokens, self.layout)


def cache_plan(model: Model) -> CachePlan:
    """Pages are used only once they have reproduced the model's own states on this device."""
    if model not in _plans:
        paged = model.anatomy.routes.paged_cache
        _plans[model] = CachePlan(_checked_layout(model) if paged else None)
    return _plans[model]


def _checked_layout(model: Model) -> list[Tensor] | None:
    lengths = [min(PAGE + 2, (model.chat.context or PAGE) - 1), 3]
    ids, computed = model.probe_ids(lengths[0] + 1), DynamicCache()
    plain = model.forward(model.padded([ids]), computed)[0, lengths]
    layout = [layer.keys[:, :, :1].clone() for layer in computed.layers]
    try:
        cache = PagedCache(model, 4 * PAGE, layout)
        cache.add([Prefix(ids[:length], [slot]) for slot, length in enumerate(lengths)])
        paged = cache.step([0, 1], [ids[length] for length in lengths], lengths, Hooks.NONE)
        if model.agree(paged, plain):
            return layout
    except (RuntimeError, TypeError) as error:
        if is_out_of_memory(error):
            raise
    notify("The fast decoding step did not reproduce this model; using transformers' own cache.")
    return None
