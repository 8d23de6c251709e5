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
            most_bytes_each = 2 * model.blocks * model.width * model.dtype.itemsize
            # Growing and reordering a plain cache copies it.
            return free_bytes(model.device) // (2 * most_bytes_each)
        bytes_each: Counter[torch.device] = Counter()
        for keys in self.layout:
            bytes_each[keys.device] += 2 * keys[0, :, 0].nbytes
        return min(int(0.6 * free_bytes(device)) // each for device, each in bytes_each.items())

    def build(self, model: Model, tokens: int) -> Cache:
        if self.layout is None:
            return PlainCache(model, tokens)
        return PagedCache(model, tokens, self.layout)


def cache_plan(model: Model) -> CachePlan:
    """A cache is used only once it has reproduced the model's own states on this device."""
    if model not in _plans:
        layout = _checked_layout(model) if model.anatomy.routes.paged_cache else None
        if layout is None:
            _check_plain_cache(model)
        _plans[model] = CachePlan(layout)
    return _plans[model]


def _checked_layout(model: Model) -> list[Tensor] | None:
    computed = DynamicCache()
    model.forward(model.padded([model.probe_ids(1)]), computed)
    layout = [layer.keys for layer in computed.layers]
    if _reproduces(model, CachePlan(layout)):
        return layout
    notify("The fast decoding step did not reproduce this model; using transformers' own cache.")
    return None


def _check_plain_cache(model: Model) -> None:
    # There is nothing to fall back on, so rounding gets a wide margin.
    if not _reproduces(model, CachePlan(None), half_precision_error=0.5):
        raise model.anatomy.refusal("its cached, padded steps don't give the states of a full pass")


def _reproduces(model: Model, plan: CachePlan, **tolerance: float) -> bool:
    lengths = [min(PAGE + 2, (model.chat.context or PAGE) - 1), 3]
    ids = model.probe_ids(lengths[0] + 1)
    plain = model.forward(model.padded([ids]))[0, lengths]
    try:
        cache = plan.build(model, 4 * PAGE)
        cache.add([Prefix(ids[:length], [slot]) for slot, length in enumerate(lengths)])
        stepped = cache.step([0, 1], [ids[length] for length in lengths], lengths, Hooks.NONE)
    except (RuntimeError, TypeError) as error:
        if is_out_of_memory(error):
            raise
        return False
    return model.agree(stepped, plain, **tolerance)
