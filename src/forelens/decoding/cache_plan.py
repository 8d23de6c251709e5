"""Pick the KV cache that suits a model, and size it from the free memory."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache

from forelens.console import notify
from forelens.decoding.kv_cache import (
    Cache,
    Demand,
    Feed,
    Hooks,
    PagedCache,
    PlainCache,
    Prefix,
    pages_wanted,
)
from forelens.decoding.paged_attention import (
    PAGE,
    BagStep,
    PagedStep,
    Pool,
    RunStep,
    Variant,
    pages_for,
)
from forelens.model.device import free_bytes, is_out_of_memory
from forelens.model.kernels import has_triton
from forelens.model.model import Model

# The share of the free memory that a cache may take. The rest is for the steps' own work.
CACHE_SHARE = 0.6
# `BagStep` has its scores in the cache's dtype. If they would be coarser than this, it is fp32.
MOST_ROUNDING = 1 / 8
PROBED_WINDOW = 8

_plans: WeakKeyDictionary[Model, "CachePlan"] = WeakKeyDictionary()


@dataclass(frozen=True)
class CachePlan:
    """Which KV cache and attention kernel a model decodes with."""

    layout: list[Tensor] | None
    """A sample of each layer's keys; None where the model needs transformers' own cache."""
    kernel: type[PagedStep] = BagStep
    graphs: bool = False
    decodes: bool = True
    """False if no cache reproduces the model, which can then only be read."""

    def tokens_for(self, demands: Sequence[Demand]) -> int:
        """How large a cache must be for these jobs to finish side by side."""
        if self.layout is None:
            return sum(each.rows for each in demands) * max(each.most for each in demands)
        return PAGE * sum(pages_wanted(each, pages_for(each.most)) + each.rows for each in demands)

    def affordable_tokens(self, model: Model) -> int:
        if self.layout is None:
            most_bytes_each = 2 * model.blocks * model.width * model.dtype.itemsize
            # Growing and reordering a plain cache copies it.
            return free_bytes(model.device) // (2 * most_bytes_each)
        bytes_each: Counter[torch.device] = Counter()
        for keys in self.layout:
            bytes_each[keys.device] += 2 * keys[0, :, 0].nbytes
        return min(int(CACHE_SHARE * free_bytes(on)) // each for on, each in bytes_each.items())

    def build(self, model: Model, tokens: int) -> Cache:
        return PlainCache(model, tokens) if self.layout is None else self.paged(model, tokens)

    def paged(self, model: Model, tokens: int) -> PagedCache:
        assert self.layout is not None
        return PagedCache(model, tokens, self.layout, self.kernel, graphs=self.graphs)


def plan_cache(model: Model) -> CachePlan:
    """The quickest cache that has reproduced the model's own states on this device."""
    if model not in _plans:
        _plans[model] = _checked_plan(model)
    return _plans[model]


@torch.no_grad()
def _checked_plan(model: Model) -> CachePlan:
    model.unwire()
    ids = tuple(model.probe_ids(min(PAGE + 3, model.chat.context or PAGE)))
    computed = DynamicCache() if model.anatomy.routes.paged_cache else None
    with model.anatomy.with_window(PROBED_WINDOW):
        plain = model.forward(model.padded([ids]), computed)[0]
    if computed is not None:
        model.rewire(fuse_blocks=True)
        for plan in paged_plans(model, [layer.keys[:, :, :1].clone() for layer in computed.layers]):
            if plan.kernel is BagStep and _score_rounding(model, plan, ids, plain) > MOST_ROUNDING:
                plan = CachePlan([keys.float() for keys in plan.layout or ()])
            if _reproduces(model, plan, ids, plain):
                return plan
            instead = "transformers' own cache" if plan.kernel is BagStep else "a plainer kernel"
            notify(f"The fast decoding step did not reproduce this model; using {instead}.")
    model.rewire(fuse_blocks=False)
    # There is nothing to fall back on, so rounding gets a wide margin.
    decodes = _reproduces(model, CachePlan(None), ids, plain, half_precision_error=0.5)
    return CachePlan(None, decodes=decodes)


def paged_plans(model: Model, layout: list[Tensor]) -> Iterator[CachePlan]:
    """The quickest first."""
    if all(has_triton(keys.device) for keys in layout):
        from forelens.decoding.triton_attention import TritonStep

        spread = len({model.device, *model.anatomy.block_devices}) > 1
        yield CachePlan(layout, TritonStep, model.anatomy.routes.cuda_graphs and not spread)
    # Sums of rows come out in the rows' dtype. float16 holds these as well, and rounds 8× finer.
    coarse = layout[0].dtype == torch.bfloat16 and not layout[0].is_cuda
    yield CachePlan([keys.half() for keys in layout] if coarse else layout)


def _score_rounding(model: Model, plan: CachePlan, ids: tuple[int, ...], plain: Tensor) -> float:
    """How coarsely the plan holds the largest attention score. Biases take some into thousands."""
    found = [0.0]

    class Watched(BagStep):
        def attend(
            self,
            layer: int,
            queries: Tensor,
            keys: Tensor,
            values: Tensor,
            scaling: float,
            *variant: Any,
        ) -> Tensor:
            own = keys.repeat_interleave(queries.shape[1] // keys.shape[1], 1)
            score = scaling * float((queries.float() * own).sum(-1).abs().max())
            found.append(score * torch.finfo(self.dtype).eps)
            return super().attend(layer, queries, keys, values, scaling, *variant)

    if model.dtype != torch.float32:
        _reproduces(model, CachePlan(plan.layout, Watched), ids[:6], plain)
    return max(found)


def _reproduces(
    model: Model, plan: CachePlan, ids: tuple[int, ...], plain: Tensor, **tolerance: float
) -> bool:
    lengths = [len(ids) - 1, 3]
    try:
        if plan.layout is not None and not _sees_every_key(plan.kernel, plan.layout[0]):
            return False
        with model.anatomy.with_window(PROBED_WINDOW):
            cache = plan.build(model, 4 * PAGE)
            list(cache.add([Prefix(ids[:length], [slot]) for slot, length in enumerate(lengths)]))
            feeds = [Feed(slot, length, [ids[length]]) for slot, length in enumerate(lengths)]
            stepped = cache.step(feeds, Hooks.NONE)
    except Exception as error:  # Triton's compiler raises classes of its own.
        if is_out_of_memory(error):
            raise
        return False
    return model.agree(stepped, plain[lengths], **tolerance)


def _sees_every_key(kernel: type[PagedStep], sample: Tensor) -> bool:
    """Whether a kernel attends to exactly the right keys, which half precision would hide.

    With no queries, attention is a plain mean. Each value here is a unit vector, so the output
    counts the keys that were seen.
    """
    (_, heads, _, width), device = sample.shape, sample.device
    axis = torch.arange(3 * PAGE, device=device) % width
    values = functional.one_hot(axis, width).to(sample.dtype)
    pages = values.view(3, 1, PAGE, width).expand(-1, heads, -1, -1)
    pool = Pool(sample.new_zeros(4, heads, width, PAGE), torch.cat([pages[:1] * 0, pages]))
    run = range(2 * PAGE - 2, 2 * PAGE + 2)
    positions = torch.tensor(run, device=device)
    table = torch.arange(1, 4, device=device).repeat(len(run), 1)
    queries = sample.new_zeros(len(run), heads, width)
    steps = kernel([pool], positions, table), RunStep([pool], positions, table, [run])
    for step, window in product(steps, (None, PAGE + 1)):
        seen = [values[max(0, at + 1 - (window or 3 * PAGE)) : at + 1].float() for at in run]
        means = step.read(pool, queries, 1.0, Variant(window)).float()
        counts = means * torch.tensor([len(each) for each in seen], device=device)[:, None, None]
        if not ((counts - torch.stack([each.sum(0) for each in seen])[:, None]).abs() < 0.4).all():
            return False
    return True
