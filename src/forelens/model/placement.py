"""Choose a model's devices and dtype, and refuse a GPU that torch can't use."""

import re
import warnings
from typing import Any

import torch

from forelens.errors import SettingsError
from forelens.model.device import free_bytes, has_bfloat16

LARGE_MODEL_PARAMETERS = 10**9
# Weights may take this share of a GPU's free memory before another GPU is taken as well.
WEIGHTS_SHARE = 0.75
# A GPU with less than this share of the roomiest one's free memory is someone else's.
BUSY_SHARE = 0.25
OLDER_BUILD = "install torch's cu126 build (see pytorch.org/get-started)"


def choose_device(device: str) -> str:
    if device == "auto" or device.startswith("cuda"):
        _refuse_unusable_gpu()
        _refuse_gpu_without_kernels(device)
    if device == "auto":
        if torch.cuda.is_available():
            return "cuda"
        return "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise SettingsError(
            f"The device {device!r} is not available here. Use auto, cpu, mps, cuda or cuda:N."
        ) from error
    return device


def _refuse_unusable_gpu() -> None:
    """Stop if there is a GPU that torch can't start, as with a driver that is too old.

    torch counts GPUs through the driver's own library, so it still sees that one.
    """
    with warnings.catch_warnings(record=True, action="always") as caught:
        if torch.cuda.is_available() or not torch.cuda.device_count():
            return
    said = " ".join(str(each.message) for each in caught or ())
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        said += str(error)
    remedy = "Check the driver with nvidia-smi"
    if found := re.search(r"too old \(found version (\d+)\)", said):
        major, minor = int(found[1]) // 1000, int(found[1]) % 1000 // 10
        remedy = f"Its driver supports CUDA {major}.{minor}: update the driver"
        if major == 12:  # A driver runs every build of its own major version.
            remedy += f", or {OLDER_BUILD}"
    raise SettingsError(
        f"This machine has an NVIDIA GPU that torch {torch.__version__}, built for CUDA "
        f"{torch.version.cuda}, can't start. {remedy}. To do without the GPU, use --device cpu."
    )


def _refuse_gpu_without_kernels(device: str) -> None:
    """Stop if the GPU is older than any that this torch was built for, as a V100 is for CUDA 13."""
    built = [
        int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))
    ]
    index = device.partition(":")[2] or "0"
    if built and index in map(str, range(torch.cuda.device_count())):
        major, minor = torch.cuda.get_device_capability(int(index))
        if 10 * major + minor < min(built):
            raise SettingsError(
                f"torch {torch.__version__} has no kernels for this GPU, of compute capability "
                f"{major}.{minor}. To use it, {OLDER_BUILD}. To do without it, use --device cpu."
            )


def choose_dtype(dtype: str, device: torch.device, parameters: int) -> torch.dtype:
    if dtype != "auto":
        return getattr(torch, dtype)
    if device.type == "cuda":
        return torch.bfloat16 if has_bfloat16(device) else torch.float16
    quick_half = device.type == "mps" or has_bfloat16(device)
    return torch.bfloat16 if quick_half and parameters > LARGE_MODEL_PARAMETERS else torch.float32


def room_for(needed: float, device: str) -> dict[str, int]:
    """The devices to use, with their free bytes: on "cuda", as few GPUs as leave room to work.

    Asking a GPU what it has free opens a context on it, which takes memory from its other users.
    """
    gpus = (f"cuda:{index}" for index in range(torch.cuda.device_count()))
    free: dict[str, int] = {}
    for each in gpus if device == "cuda" else [device]:
        free[each] = free_bytes(torch.device(each))
        if needed <= WEIGHTS_SHARE * free[each]:
            return {each: free[each]}
        free = {gpu: size for gpu, size in free.items() if size >= BUSY_SHARE * max(free.values())}
        if needed <= WEIGHTS_SHARE * sum(free.values()):
            break
    return free


def placement(needed: float, free: dict[str, int]) -> dict[str, Any]:
    """The arguments of `from_pretrained` that share out the weights by each device's room."""
    *first, last = free
    if not first:
        return {"device_map": last}
    # Whole layers don't fill a share exactly. The last GPU takes whatever is left.
    share = min(1, 1.1 * needed / sum(free.values()))
    limits = {gpu: int(share * free[gpu]) for gpu in first} | {last: free[last]}
    by_index = {torch.device(gpu).index: size for gpu, size in limits.items()}
    return {"device_map": "sequential", "max_memory": by_index}
