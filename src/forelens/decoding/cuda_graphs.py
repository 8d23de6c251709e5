"""Replay a decoding step as a CUDA graph, which spares thousands of kernel launches."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from forelens.console import notify
from forelens.model.device import is_out_of_memory


class _Captured(NamedTuple):
    """A graph, with the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class GraphReplayer:
    """Captures one graph for each shape of input, and checks each against the plain call."""

    def __init__(self, device: torch.device, agree: Callable[[Tensor, Tensor], bool]) -> None:
        self._device, self._agree = device, agree
        self._captured: dict[Hashable, _Captured] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)
        self.trusted = True

    def __call__(
        self, step: Callable[..., Tensor], inputs: list[Tensor], variant: Hashable
    ) -> Tensor:
        """`step(*inputs)`, which must be safe to repeat. Its output lasts until the next call."""
        key = (variant, *(tensor.shape for tensor in inputs))
        if not self.trusted:
            return step(*(tensor.to(self._device) for tensor in inputs))
        if key not in self._captured:
            return self._capture(key, step, [tensor.to(self._device) for tensor in inputs])
        graph, buffers, output = self._captured[key]
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer.copy_(tensor)
        graph.replay()
        return output

    def _capture(self, key: Hashable, step: Callable[..., Tensor], inputs: list[Tensor]) -> Tensor:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            # The plain call also warms up the kernels on the stream that will be captured.
            plain = step(*inputs)
            torch.cuda.synchronize()
            # A graph has a pool of its own, and cached memory can't be freed during a capture.
            torch.cuda.empty_cache()
            try:
                graph.capture_begin(self._pool)
                try:
                    output = step(*inputs)
                finally:
                    graph.capture_end()
                graph.replay()
                self.trusted = self._agree(output, plain)
                self._captured[key] = _Captured(graph, inputs, output)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                self.trusted = False
        if not self.trusted:
            notify("CUDA graphs did not reproduce this model's step; going on without them.")
        return plain
