"""What each device offers: its free memory, and its quickest exact matrix products.

On x86, torch sends fp32 products to MKL, which is half as fast as the oneDNN that it also ships,
on AMD processors. oneDNN gains again from weights laid out ahead of time.
Every private name of torch's kernels that forelens uses is here, and is tried before it is trusted.
"""

import ctypes
import gc
import mmap
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import TypeVar

import psutil
import torch
from torch import Tensor
from torch.nn import functional

from forelens.errors import MIB, ModelError

Result = TypeVar("Result")

CGROUP_ROOT, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def free_bytes(device: torch.device) -> int:
    """What this process can still allocate on `device`, within any cap set on it."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        cap = total * torch.cuda.get_per_process_memory_fraction(device)
        within_reach = min(cap, free + torch.cuda.memory_reserved(device))
        return int(within_reach - torch.cuda.memory_allocated(device))
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    within_limits = (limit - _unreclaimable(usage) for limit, usage in _job_limits())
    return min([psutil.virtual_memory().available, *within_limits])


@cache
def _job_limits() -> list[tuple[int, Path | None]]:
    """Each cap on this process's memory, with the file that says how much of it is in use."""
    limits: list[tuple[int, Path | None]] = []
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        # A cap on any enclosing group holds too. In a container, only the innermost is mounted.
        for folder in (own := Path(group.lstrip("/")), *own.parents):
            file = CGROUP_ROOT / controllers / folder / name
            if file.exists() and (limit := file.read_text().strip()).isdecimal():
                limits.append((int(limit), file.with_name("memory.stat")))
    # Slurm may enforce its limit by polling, with no cgroup. It gives 0 for the whole node.
    by_cpu = int(os.getenv("SLURM_MEM_PER_CPU", 0)) * int(os.getenv("SLURM_CPUS_ON_NODE", 1))
    if granted := int(os.getenv("SLURM_MEM_PER_NODE", by_cpu)):
        limits.append((granted * MIB, None))
    return limits


def _unreclaimable(usage: Path | None) -> int:
    """What counts against a cap. Cached files don't, but this process's mapped weights do."""
    lines = usage.read_text().splitlines() if usage and usage.exists() else []
    counts = dict(line.split() for line in lines)
    whole_job = int(counts.get("anon", counts.get("total_rss", 0)))
    return max(whole_job, psutil.Process().memory_info().rss)


def discard(tensor: torch.Tensor) -> None:
    """Hand a CPU tensor's memory back at once, and lose its contents.

    Weights are mapped from their file, and would stay resident while any other weight is in use.
    """
    if sys.platform == "linux" and tensor.is_contiguous():
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        madvise = ctypes.CDLL(None).madvise
        madvise(ctypes.c_void_p(start), ctypes.c_size_t(max(size, 0)), mmap.MADV_DONTNEED)


def rows_that_fit(device: torch.device, bytes_each: int, most: int, share: float = 0.25) -> int:
    """How many items, from 1 to `most`, fit in a `share` of the free memory."""
    return max(1, min(most, int(free_bytes(device) * share) // bytes_each))


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's allocator has an error class of its own.
    signs = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


def halved(size: int) -> int:
    """Free what a failed attempt held, and give the size to try next."""
    gc.collect()
    torch.cuda.empty_cache()
    if size <= 1:
        raise ModelError(
            "Memory ran out even with the smallest batch. Free the device, lower "
            "--max-new-tokens, or use a half-precision --dtype or a smaller model."
        )
    return size // 2


def retry_smaller(work: Callable[[int], Result], size: int) -> Result:
    """Return `work(size)`, halving `size` each time that memory runs out."""
    return next(stream_retrying_smaller(lambda smaller: [work(smaller)], size))


def stream_retrying_smaller(work: Callable[[int], Iterable[Result]], size: int) -> Iterator[Result]:
    """Yield from `work(size)`, calling it again with half the size when memory runs out."""
    while True:
        try:
            yield from work(size)
            return
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        size = halved(size)


@cache
def cpu_has_onednn() -> bool:
    """Whether oneDNN suits this processor, and torch still offers it under the names we know."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    square = torch.arange(4.0, dtype=torch.float32, device="cpu").view(2, 2)
    try:
        weight = _onednn_packed(square)
        product = _onednn_linear(square, weight, None)
        return torch.equal(product, square @ square.T) and torch.equal(weight.to_dense(), square)
    except (AttributeError, RuntimeError, TypeError):
        return False


@cache
def cpu_has_bfloat16() -> bool:
    features = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return cpu_has_onednn() and any(getattr(torch.cpu, name, bool)() for name in features)


def has_bfloat16(device: torch.device) -> bool:
    """Whether its products are quick there. Older GPUs only emulate them."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and cpu_has_bfloat16()


def suits_onednn(weight: Tensor) -> bool:
    if weight.dtype == torch.bfloat16:
        return weight.is_cpu and cpu_has_bfloat16()
    return weight.is_cpu and weight.dtype == torch.float32 and cpu_has_onednn()


def packed(weight: Tensor) -> Tensor:
    """`weight` [out, in] in the layout that `linear` takes fastest. `to_dense()` undoes it."""
    return _onednn_packed(weight.contiguous()) if suits_onednn(weight) else weight


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias`. Only a weight that is not packed passes gradients."""
    if weight.is_mkldnn or (
        suits_onednn(weight) and not (inputs.requires_grad or weight.requires_grad)
    ):
        return _onednn_linear(inputs, weight, bias)
    return functional.linear(inputs, weight, bias)


def widens_products(weight: Tensor) -> bool:
    """Whether `torch.mm` can give fp32 results from half-precision operands such as `weight`."""
    if not weight.is_cuda:
        return False
    return weight.dtype == torch.float16 or (
        weight.dtype == torch.bfloat16 and has_bfloat16(weight.device)
    )


def float32_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """`linear` of fp32 `inputs` and a weight of any dtype, to fp32's precision."""
    if inputs.requires_grad or not (weight.dtype == torch.float16 and widens_products(weight)):
        return linear(inputs, weight.float())
    # Two products in half precision take a sixth of the time of one in fp32.
    scale = inputs.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 2**14
    scaled = (inputs / scale).view(-1, inputs.shape[-1])
    halves = torch.cat([high := scaled.half(), (scaled - high).half()])
    products = torch.mm(halves, weight.T, out_dtype=torch.float32)
    return products.view(2, *inputs.shape[:-1], -1).sum(0).mul_(scale)


def _onednn_packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, 64)


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
