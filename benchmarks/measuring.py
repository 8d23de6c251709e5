"""Time, peak memory, and what this machine can do at best."""

import platform
import re
import threading
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch

from forelens.model.device import linear, packed

HEADER = (
    "| Stage | forelens | Peer | Its time | Ratio | Share of the limit | Peak GB | Check |\n"
    "|---|--:|---|--:|--:|--:|--:|---|"
)


@dataclass
class Timed:
    seconds: float
    peak_bytes: int
    result: Any = None


@dataclass
class Row:
    stage: str
    ours: Timed
    peer_name: str = ""
    peer: Timed | None = None
    limit_seconds: float | None = None
    check: str = ""

    def __str__(self):
        ours, peer = self.ours, self.peer
        cells = (
            self.stage,
            _seconds(ours),
            self.peer_name,
            _seconds(peer) if peer else "",
            f"{peer.seconds / ours.seconds:.2f}×" if peer else "",
            f"{self.limit_seconds / ours.seconds:.0%}" if self.limit_seconds else "",
            f"{ours.peak_bytes / 1e9:.2f}"
            + (f" ({peer.peak_bytes / 1e9:.2f})" if peer and peer.peak_bytes else ""),
            self.check,
        )
        return f"| {' | '.join(cells)} |"


def _seconds(each):
    return f"{each.seconds:.{1 + (each.seconds < 3)}f} s"


def timed(work):
    """Peak memory is the GPU allocator's or, with no GPU, the process's resident size."""
    process, done = psutil.Process(), threading.Event()
    resident = [process.memory_info().rss]

    def watch():
        while not done.wait(0.05):
            resident.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    if gpu := torch.cuda.is_available():
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    try:
        result = work()
        if gpu:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - started
    finally:
        done.set()
    return Timed(seconds, torch.cuda.max_memory_allocated() if gpu else max(resident), result)


def operations_per_second(device, dtype):
    """The rate of one large matrix product."""
    size = 8192 if device.type == "cuda" else 2048
    inputs = torch.randn(size, size, device=device, dtype=dtype)
    weight = packed(inputs.clone())
    return 2 * size**3 / _best_seconds(lambda: linear(inputs, weight))


def bytes_per_second(device):
    """The rate of one pass over more memory than any cache holds."""
    values = torch.ones(2**28, device=device)
    return values.nbytes / _best_seconds(values.sum)


def relative_error(ours, theirs):
    return float((ours.float() - theirs.float()).norm() / theirs.float().norm())


def require(agrees, check):
    """A time counts only if both sides gave the same result."""
    if not agrees:
        raise SystemExit(f"The two sides disagree: {check}")
    return check


def describe_machine():
    details = Path("/proc/cpuinfo")
    named = details.exists() and re.search(r"model name\s*: (.+)", details.read_text())
    parts = [f"{named[1] if named else platform.processor()}, {torch.get_num_threads()} threads"]
    if torch.cuda.is_available():
        parts.append(torch.cuda.get_device_name())
    parts += [f"{name} {version(name)}" for name in ("torch", "transformers")]
    return "; ".join(parts) + ". Peak memory in brackets is the peer's."


def _best_seconds(work, repeats=4):
    return min(timed(lambda: [work() for _ in range(repeats)]).seconds for _ in range(3)) / repeats
