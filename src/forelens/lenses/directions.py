"""A token's direction at a layer: the way to move the state that most raises it in a lens.

It is the transpose of the lens's map, applied to the token's head row times the final norm's gain:
a vector-Jacobian product of `transport`, so any differentiable lens has one.
"""

import torch
from torch import Tensor
from torch.nn import functional

from forelens.errors import LensError
from forelens.lenses.interface import Lens, transported
from forelens.models.model import Model


def directions(model: Model, lens: Lens, tokens: Tensor, layer: int) -> Tensor:
    """Unit vectors [..., width] for the token ids [...], in fp32."""
    if layer not in lens.layers:
        raise LensError(f"The lens {lens.name} has no layer {layer}. Choose one of its layers.")
    rows = model.head.gained_rows(tokens.flatten())
    with torch.enable_grad():
        # Where the product is taken makes no difference to a linear lens.
        states = torch.ones_like(rows, requires_grad=True)
        moved = transported(lens, states, layer)
    if not moved.requires_grad:
        raise LensError(f"The lens {lens.name} has no directions: write its transport in torch.")
    (gradient,) = torch.autograd.grad(moved, states, rows)
    return functional.normalize(gradient, dim=-1).view(*tokens.shape, model.width)
