"""Whether a lens belongs to a model. Base, chat and distilled models share their shapes."""

from numbers import Integral
from pathlib import Path

import torch

from forelens.errors import LensError
from forelens.lenses.interface import FittedLens, Lens, LogitLens, transported
from forelens.lenses.released import known_model, model_of_file
from forelens.models.fingerprint import same_weights
from forelens.models.model import Model
from forelens.runs.manifest import LensRecord
from forelens.seeds import stream


def check_name(lens: FittedLens, model: str) -> bool:
    """Whether the lens names this model. Refuses one that names another, and has no fingerprint."""
    claimed = lens.provenance.get("model_id") or model_of_file(lens.source or "")
    if not claimed or "model_fingerprint" in lens.provenance:
        return False
    theirs, ours = (known_model(name) or name for name in (str(claimed), model))
    if theirs.casefold() == ours.casefold():
        return True
    same_last_part = Path(theirs).name.casefold() == Path(ours).name.casefold()
    # A folder's name proves nothing, and a mirror may hold the same weights.
    if same_last_part or not all(_is_hub_id(name) for name in (theirs, ours)):
        return False
    raise _foreign(lens, f"it was fitted for {theirs}", model)


def describe_lens(lens: Lens, model: Model) -> LensRecord:
    """Check the lens against the model, and record what it is."""
    layers = list(lens.layers)
    verified, provenance, source = "weights" if type(lens) is LogitLens else "unverified", {}, None
    if isinstance(lens, FittedLens):
        verified, provenance, source = _verify(lens, model), lens.provenance, lens.source
    readable = all(isinstance(at, Integral) and 0 <= at < model.blocks for at in layers)
    if not (readable and 0 < len(set(layers)) == len(layers) and min(layers) < model.blocks - 1):
        raise LensError(
            f"The lens {lens.name} has layers {layers}. They must be a list or range of distinct "
            f"whole numbers from 0 to {model.blocks - 2}, the layers of {model.name}."
        )
    kind = lens.kind if isinstance(lens, FittedLens | LogitLens) else "custom"
    layers = sorted(map(int, layers))
    return LensRecord(
        lens.name, kind, source, layers, _signature(lens, model, layers), verified, provenance
    )


def _verify(lens: FittedLens, model: Model) -> str:
    if lens.width != model.width:
        raise _foreign(lens, f"it has width {lens.width}, not {model.width}", model.name)
    blocks = lens.provenance.get("blocks", model.blocks)
    target = lens.provenance.get("target_layer")
    deepest = max(lens.layers[-1], target if isinstance(target, int) else 0)
    if blocks != model.blocks or deepest >= model.blocks:
        raise _foreign(lens, f"it is not for a model of {model.blocks} blocks", model.name)
    if "model_fingerprint" not in lens.provenance:
        return "name" if check_name(lens, model.name) else "unverified"
    if not same_weights(str(lens.provenance["model_fingerprint"]), model.fingerprint):
        fitted_on = lens.provenance.get("model_id")
        raise _foreign(lens, f"it was fitted on other weights, those of {fitted_on}", model.name)
    return "weights"


@torch.no_grad()
def _signature(lens: Lens, model: Model, layers: list[int]) -> list[float]:
    """For each layer, one projection of what the lens makes of fixed states."""
    drawn = stream("lens probe").standard_normal((2, 4, model.width))
    probes, projection = torch.tensor(drawn, dtype=torch.float32, device=model.head.device)
    moved = torch.stack([transported(lens, probes, layer) for layer in layers])
    if not moved.isfinite().all():
        raise LensError(f"The lens {lens.name} gives values that are not finite. Mend it.")
    return (moved * projection).sum((1, 2)).tolist()


def _is_hub_id(name: str) -> bool:
    return name.count("/") == 1 and not name.startswith(("/", "."))


def _foreign(lens: Lens, reason: str, model: str) -> LensError:
    return LensError(
        f"The lens {lens.name} does not belong to {model}: {reason}. Use that model's own lens, "
        "or make one with `forelens fit`."
    )
