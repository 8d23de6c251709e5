"""The Jacobian of one prompt of T tokens. With V = {16, ..., T - 2},

    J_l[i, j] = (1 / |V|) Σ_{s in V} Σ_{t in V, t ≥ s} ∂h_last[t, i] / ∂h_l[s, j]

where h_last is the last block's output, before the final norm. Row i is one backward pass, seeded
with the unit vector i at every position of V.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from forelens.lenses.fitting.local_jacobians import local_route
from forelens.models.anatomy import Anatomy
from forelens.models.head import require_finite
from forelens.models.memory import fitting_count, is_out_of_memory, streaming_smaller
from forelens.models.model import Model
from forelens.progress import notify
from forelens.runs.positions import FIRST_POSITION

SHORTEST_PROMPT = FIRST_POSITION + 2
PROBED_BLOCKS = 8

Route = Callable[[Anatomy, Tensor, Tensor, int], Iterator[tuple[int, Tensor]]]
"""From ids [1, T - 1], cotangents [row, width] and the lowest layer wanted, to each layer from the
top down with its `cotangents @ J_l`."""


class JacobianEstimator:
    def __init__(self, model: Model) -> None:
        self._model = model
        # A copy with no packed weights, which pass no gradient, and with attention weights shown.
        self._anatomy = Anatomy(model.network)
        self._anatomy.config._attn_implementation = "eager"

    def __call__(self, ids: Sequence[int]) -> Tensor:
        """J for every layer but the last."""
        *_, jacobians = self.stepwise(ids, range(self._model.blocks - 1))
        return torch.as_tensor(jacobians)

    def stepwise(self, ids: Sequence[int], layers: Sequence[int]) -> Iterator[float | Tensor]:
        """Yield the share that is done as it grows, then J: fp32 [layer, width, width] on the CPU.

        Only the blocks above the lowest of `layers` are gone through.
        """
        model, route, lowest = self._model, self.route, min(layers)
        # The last token is no target, and no earlier state depends on it.
        inputs = model.padded([ids[:-1]])
        identity = torch.eye(model.width, dtype=model.dtype, device=model.device)
        jacobians = torch.empty(len(layers), model.width, model.width)

        def in_chunks(rows: int) -> Iterator[float]:
            done, blocks = 0, model.blocks - 1 - lowest
            for start in range(0, model.width, rows):
                chunk = slice(start, start + rows)
                for layer, found in route(self._anatomy, inputs, identity[chunk], lowest):
                    if layer in layers:
                        jacobians[layers.index(layer), chunk] = found
                    done += len(found)
                    yield done / (blocks * model.width)

        bytes_each = len(ids) * model.width * model.dtype.itemsize
        if route is local_route:
            rows = fitting_count(model.device, bytes_each, most=model.width, share=0.65)
        else:
            rows = fitting_count(model.device, bytes_each * (model.blocks + 32), most=64)
        passes = -(-model.width // rows)
        yield from streaming_smaller(in_chunks, -(-model.width // passes))
        require_finite(jacobians.sum(-1))
        yield jacobians

    @cached_property
    def route(self) -> Route:
        """The quickest route on which a few random vectors come out as from plain autograd."""
        model = self._model
        ids = model.padded([model.probe_ids(FIRST_POSITION + 4)])
        cotangents = torch.randn(2, model.width, generator=torch.Generator().manual_seed(0))
        # The top blocks hold every kind of layer, and in a large model each block takes a while.
        lowest = max(0, model.blocks - 1 - PROBED_BLOCKS)
        probe = (self._anatomy, ids, cotangents.to(model.device, model.dtype), lowest)
        plain = dict(unbatched_route(*probe))

        def reproduces(route: Route) -> bool:
            try:
                found = dict(route(*probe))
            except (RuntimeError, AttributeError) as error:
                if is_out_of_memory(error):
                    raise
                return False
            return all(model.agree(found[at], plain[at], half_precision_error=0.25) for at in plain)

        if model.anatomy.routes.gated_pre_norm:
            if reproduces(local_route):
                return local_route
            notify("The fast fit did not reproduce this model's gradients; using autograd.")
        if reproduces(autograd_route):
            return autograd_route
        notify("This model's kernels can't batch gradients; taking them one at a time.")
        return unbatched_route


def autograd_route(
    anatomy: Anatomy, ids: Tensor, cotangents: Tensor, lowest: int, batched: bool = True
) -> Iterator[tuple[int, Tensor]]:
    """Backward passes through the whole graph, which suit blocks that share keys or state too."""
    outputs: dict[int, Tensor] = {}

    def keep(layer: int, states: Tensor) -> Tensor:
        outputs[layer] = states.detach().requires_grad_() if layer == lowest else states
        return outputs[layer]

    with torch.enable_grad(), anatomy.hooked(range(lowest, len(anatomy.blocks)), keep):
        anatomy.decoder(input_ids=ids, use_cache=False)
        target = outputs.pop(len(anatomy.blocks) - 1)[0, FIRST_POSITION:].sum(0)
    sources, cotangents = list(outputs.values()), cotangents.to(target.device)
    if batched:
        gradients = torch.autograd.grad(target, sources, cotangents, is_grads_batched=True)
    else:
        by_row = [torch.autograd.grad(target, sources, c, retain_graph=True) for c in cotangents]
        gradients = tuple(map(torch.stack, zip(*by_row, strict=True)))
    for layer, gradient in reversed(list(zip(outputs, gradients, strict=True))):
        yield layer, gradient[:, 0, FIRST_POSITION:].float().mean(1)


# Triton and quantised kernels often have no rule for a batch of gradients.
unbatched_route = partial(autograd_route, batched=False)
