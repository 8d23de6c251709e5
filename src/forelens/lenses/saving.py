"""Write a lens: as safetensors, or in its kind's released format if the path ends in .pt."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from forelens.errors import LensError
from forelens.lenses.interface import FittedLens, TunedLens
from forelens.lenses.loading import FORMAT, FORMAT_VERSION, TUNED_CONFIG, TUNED_PARAMETERS
from forelens.runs.files import replacing, write_json


def save_lens(lens: FittedLens, path: str | Path) -> None:
    """Jacobians are stored in fp16, as released. A tuned lens named params.pt gets its config."""
    path = Path(path).expanduser()
    if path.suffix != ".pt":
        _save_safetensors(lens, path)
    elif isinstance(lens, TunedLens):
        _save_translators(lens, path)
    else:
        released = {
            "J": _stored_matrices(lens),
            "n_prompts": lens.provenance.get("n_prompts", 0),
            "source_layers": lens.layers,
            "d_model": lens.width,
            "provenance": _versioned(lens),
        }
        write_torch_file(path, released)


def write_torch_file(path: Path, contents: dict[str, Any]) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:  # How torch reports a full disk.
            raise OSError(str(error.__context__ or error)) from error


def _save_safetensors(lens: FittedLens, path: Path) -> None:
    tensors = {f"matrix.{layer}": matrix for layer, matrix in _stored_matrices(lens).items()}
    if isinstance(lens, TunedLens):
        tensors |= {f"bias.{layer}": bias.cpu().contiguous() for layer, bias in lens.biases.items()}
    header = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "kind": lens.kind,
        "provenance": json.dumps(lens.provenance),
    }
    with replacing(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, header))


def _save_translators(lens: TunedLens, path: Path) -> None:
    # Translator 0 reads the embeddings, which are no layer here. Zeros make it the logit lens.
    translators: dict[str, Any] = {
        "0.weight": torch.zeros(lens.width, lens.width),
        "0.bias": torch.zeros(lens.width),
    }
    for layer, matrix in _stored_matrices(lens).items():
        translators[f"{layer + 1}.weight"] = matrix
        translators[f"{layer + 1}.bias"] = lens.biases[layer].cpu()
    if path.name != TUNED_PARAMETERS:
        write_torch_file(path, translators | {"provenance": _versioned(lens)})
        return
    config_file = path.with_name(TUNED_CONFIG)
    if config_file.exists() and b"base_model_name_or_path" not in config_file.read_bytes():
        raise LensError(f"{config_file} is not a lens's, and was left alone. Use another folder.")
    config = {
        "base_model_name_or_path": lens.provenance.get("model_id"),
        "base_model_revision": lens.provenance.get("model_revision"),
        "d_model": lens.width,
        "num_hidden_layers": lens.layers[-1] + 2,
        "bias": True,
        "unembed_hash": None,
        "lens_type": "linear_tuned_lens",
        "provenance": _versioned(lens),
    }
    write_json(config_file, config)
    write_torch_file(path, translators)


def _versioned(lens: FittedLens) -> dict[str, Any]:
    return lens.provenance | {"format_version": FORMAT_VERSION}


def _stored_matrices(lens: FittedLens) -> dict[int, Tensor]:
    dtype = torch.float32 if isinstance(lens, TunedLens) else torch.float16
    stored = {at: lens.matrices[at].to("cpu", dtype, copy=True).contiguous() for at in lens.layers}
    for layer, matrix in stored.items():
        if not matrix.isfinite().all():
            raise LensError(
                f"Layer {layer} of the lens is not finite in {dtype}; nothing was saved."
            )
    return stored
