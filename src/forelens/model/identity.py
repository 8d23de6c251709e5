"""What makes two models the same one: their weights, and what they compute with them."""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from forelens.model.anatomy import Anatomy
from forelens.seeds import stream

if TYPE_CHECKING:
    from forelens.model.model import Model

ELEMENTS_AT_ONCE = 2**24

# Near together, and then far enough apart for any scaling of RoPE to tell.
NEAR, FAR = range(12), (0, 1, 2, 3, 300, 900, 2000, 2001, 5000, 9000, 20_000, 20_001)
PROJECTIONS = 64


def behaviour(model: "Model") -> list[list[float]]:
    """Projections of the model's last states on fixed probes, then its sliding window.

    Weights alone would miss a change to `config.json`, such as YaRN.
    """
    config, ids = model.anatomy.config, model.padded([model.probe_ids(len(NEAR))])
    probes: list[Sequence[int]] = (
        [NEAR, FAR] if getattr(config, "rope_parameters", None) else [NEAR]
    )
    axes = stream("behaviour").standard_normal((PROJECTIONS, len(NEAR) * model.width), "float32")
    found = []
    for positions in probes:
        given = {"position_ids": model.padded([positions])} if positions is FAR else {}
        with torch.no_grad():
            states = model.forward(ids, attention_mask=torch.ones_like(ids), **given)[0].float()
        # What all positions share would hide the part that attention decides.
        varying = (states - states.mean(0)).flatten().cpu()
        projected = torch.from_numpy(axes) @ torch.nn.functional.normalize(varying, dim=0)
        found.append([round(each, 3) for each in projected.tolist()])
    return [*found, [model.anatomy.window or 0]]


def weight_fingerprint(anatomy: Anatomy) -> str:
    """Digests of every weight's sign and of its value in bfloat16, joined by a dash.

    Loading in float16 loses bits that bfloat16 keeps, so there the second part is empty.
    """
    weights = sorted(anatomy.decoder.named_parameters(), key=lambda item: item[0])
    signs, values = hashlib.sha256(), hashlib.sha256()
    for weight in [weight for _, weight in weights] + [anatomy.head.weight]:
        matrix = torch.atleast_2d(weight).flatten(0, -2)
        for rows in matrix.split(max(1, ELEMENTS_AT_ONCE // matrix.shape[1])):
            bits = rows.bfloat16().view(torch.int16)
            # Integer sums are exact, so they don't depend on the order of addition.
            signs.update((bits >> 15).sum(1, dtype=torch.int32).cpu().numpy().tobytes())
            values.update(bits.sum(1, dtype=torch.int32).cpu().numpy().tobytes())
    lossy = anatomy.head.weight.dtype == torch.float16
    return f"{signs.hexdigest()[:16]}-{'' if lossy else values.hexdigest()[:16]}"


def same_weights(first: str, second: str) -> bool:
    return first.startswith(second) or second.startswith(first)
