"""Sizes that come from the free memory, and shrink when it runs out."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from forelens.errors import ModelError

Result = TypeVar("Result")

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def free_bytes(device: torch.device) -> int:
    """What this process can still allocate on `device`, within any cap set on it."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        cap = total * torch.cuda.get_per_process_memory_fraction(device)
        within_reach = min(cap, free + torch.cuda.memory_reserved(device))
        return int(within_reach - torch.cuda.memory_allocated(device))
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    available = psutil.virtual_memory().available
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    if limit == "max":
        return available
    return min(available, int(limit) - psutil.Process().memory_info().rss)


def fitting_count(device: torch.device, bytes_each: int, most: int, share: float = 0.25) -> int:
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
            "--max-new-tokens, or use --dtype bfloat16 or a smaller model."
        )
    return size // 2


def shrinking(work: Callable[[int], Result], size: int) -> Result:
    """Return `work(size)`, halving `size` each time that memory runs out."""
    while True:
        try:
            return work(size)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        size = halved(size)
