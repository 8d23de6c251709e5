"""A GPU in which nothing is computed: meta tensors, whose memory and host traffic are counted.

It shows what a real GPU would be asked to do. It can't show fragmentation, or a kernel's own
workspace.
"""

import weakref
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from forelens.decoding import cache_plan, engine, kv_cache, sampling
from forelens.model import device, head
from forelens.model.model import Model
from tests.support.plain_attention import TritonStep

aten = torch.ops.aten


def on_gpu(value):
    return torch.is_tensor(value) and value.device.type == "meta"


class PretendGpu(TorchDispatchMode):
    def __init__(self, capacity):
        super().__init__()
        self.capacity, self.used, self.peak = capacity, 0, 0
        self.host_traffic = []
        """Each operation that read from the GPU, or mixed its tensors with the host's."""
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, operation, _types, arguments=(), named=None):
        result = self._run(operation, arguments, named or {})
        given = [leaf for leaf in tree_leaves((arguments, named, result)) if torch.is_tensor(leaf)]
        # A scalar on the host is passed to a kernel by value.
        if any(map(on_gpu, given)) and any(each.ndim and not on_gpu(each) for each in given):
            self.host_traffic.append(operation)
        for storage in (each.untyped_storage() for each in given if on_gpu(each)):
            if storage not in self._storages:
                self._storages.add(storage)
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, size):
        self.used += size
        self.peak = max(self.peak, self.used)

    def _run(self, operation, arguments, named):
        """What is read back is all zeros, or true."""
        kind, first = operation.overloadpacket, arguments[0] if arguments else None
        if on_gpu(first) and kind in (aten._local_scalar_dense, aten.is_nonzero, aten.nonzero):
            self.host_traffic.append(operation)
            nothing = torch.empty(0, first.ndim, dtype=torch.long, device="meta")
            return nothing if kind is aten.nonzero else True
        if on_gpu(first) and kind is aten._to_copy and named.get("device") == torch.device("cpu"):
            return torch.zeros(first.shape, dtype=named.get("dtype") or first.dtype)
        if kind is aten.copy_ and on_gpu(arguments[1]) and not on_gpu(first):
            return first.zero_()
        return operation(*arguments, **named)


@contextmanager
def pretend_gpu(capacity):
    """Within this, forelens treats the meta device as an Ampere card with `capacity` bytes."""
    gpu, host_free = PretendGpu(capacity), device.free_bytes

    def free_bytes(on):
        return int(gpu.capacity - gpu.used) if on.type == "meta" else host_free(on)

    def paged_plans(model, layout):
        return [cache_plan.CachePlan(layout, TritonStep)]

    tables = (engine.MOST_ROWS, kv_cache.LONG_RUN, sampling.FREE_TOKENS)
    patches = [
        *(mock.patch.dict(table, meta=table["cuda"]) for table in tables),
        *(mock.patch.object(each, "free_bytes", free_bytes) for each in (device, cache_plan)),
        *(mock.patch.object(each, "has_bfloat16", lambda _: True) for each in (device, head)),
        mock.patch.object(cache_plan, "paged_plans", paged_plans),
        mock.patch.object(torch.Tensor, "is_cuda", property(on_gpu), create=True),
        mock.patch("forelens.model.anatomy._is_offloaded", lambda _: False),
        mock.patch("forelens.model.model.weight_fingerprint", lambda _: "none"),
        mock.patch.object(Model, "agree", lambda *_, **__: True),
        # The flash and memory-efficient kernels allocate their output alone.
        mock.patch(
            "torch.nn.functional.scaled_dot_product_attention",
            lambda query, *_, **__: torch.empty_like(query),
        ),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield stack.enter_context(gpu)
