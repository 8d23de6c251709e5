"""The Jacobian of one prompt of T tokens. With V = {16, ..., T - 2},

    J_l[i, j] = (1 / |V|) Σ_{s in V} Σ_{t in V, t ≥ s} ∂h_last[t, i] / ∂h_l[s, j]

where h_last is the last block's output, before the final norm. Row i is one backward pass, seeded
with the unit vector i at every position of V.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from forelens.lenses.fitting.local_jacobians import local_route
from forelens.models.anatomy import Anatomy
from forelens.models.head import require_finite
from forelens.models.memory import fitting_count, is_out_of_memory, shrinking
from forelens.models.model import Model
from forelens.progress import notify
from forelens.runs.positions import FIRST_POSITION

SHORTEST_PROMPT = FIRST_POSITION + 2

Route = Callable[[Anatomy, Tensor, Tensor], Tensor]
"""From ids [1, T - 1] and cotangents [row, width] to `cotangents @ J_l` [layer, row, width]."""


class JacobianEstimator:
    def __init__(self, model: Model) -> None:
        self._model = model
        # A copy with no packed weights, which pass no gradient, and with attention weights shown.
        self._anatomy = Anatomy(model.network)
        self._anatomy.config._attn_implementation = "eager"

    def __call__(self, ids: Sequence[int]) -> Tensor:
        """J for every layer but the last: fp32 [layer, width, width], on the CPU."""
        model, route = self._model, self.route
        # The last token is no target, and no earlier state depends on it.
        inputs = model.padded([ids[:-1]])
        identity = torch.eye(model.width, dtype=model.dtype, device=model.device)

        def in_chunks(rows: int) -> Tensor:
            parts = [route(self._anatomy, inputs, chunk) for chunk in identity.split(rows)]
            return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

        bytes_each = len(ids) * model.width * model.dtype.itemsize
        if route is autograd_route:
            rows = fitting_count(model.device, bytes_each * (model.blocks + 32), most=64)
        else:
            rows = fitting_count(model.device, bytes_each, most=model.width, share=0.65)
        passes = -(-model.width // rows)
        jacobians = shrinking(in_chunks, -(-model.width // passes))
        require_finite(jacobians.sum(-1))
        return jacobians

    @cached_property
    def route(self) -> Route:
        """Local Jacobians, where a few random vectors come out as they do through autograd."""
        model = self._model
        if not model.anatomy.routes.local_jacobians:
            return autograd_route
        ids = model.padded([model.probe_ids(FIRST_POSITION + 4)])
        cotangents = torch.randn(2, model.width, generator=torch.Generator().manual_seed(0))
        probe = (self._anatomy, ids, cotangents.to(model.device, model.dtype))
        plain = autograd_route(*probe)
        try:
            layers = zip(local_route(*probe), plain, strict=True)
            if all(model.agree(*layer, half_precision_error=0.25) for layer in layers):
                return local_route
        except (RuntimeError, AttributeError) as error:
            if is_out_of_memory(error):
                raise
        notify("The fast fit did not reproduce this model's gradients; using autograd.")
        return autograd_route


def autograd_route(anatomy: Anatomy, ids: Tensor, cotangents: Tensor) -> Tensor:
    """Any architecture, even one whose blocks share keys or state: batched backward passes."""
    outputs: list[Tensor] = []

    def keep(layer: int, states: Tensor) -> Tensor:
        outputs.append(states if layer else states.detach().requires_grad_())
        return outputs[-1]

    with torch.enable_grad(), anatomy.hooked(range(len(anatomy.blocks)), keep):
        anatomy.decoder(input_ids=ids, use_cache=False)
        target = outputs[-1][0, FIRST_POSITION:].sum(0)
    gradients = torch.autograd.grad(
        target, outputs[:-1], cotangents.to(target.device), is_grads_batched=True
    )
    return torch.stack([g[:, 0, FIRST_POSITION:].float().mean(1).cpu() for g in gradients])
