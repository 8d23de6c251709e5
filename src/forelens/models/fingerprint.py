"""Tell one set of weights from another, whatever their device and dtype."""

import hashlib

import torch

from forelens.models.anatomy import Anatomy

ELEMENTS_AT_ONCE = 2**24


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
