"""Open a lens file of any known format. No file can run code."""

import json
import math
import pickle
import re
import struct
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from forelens.errors import LensError
from forelens.hub import local_path
from forelens.lenses.interface import FittedLens, JacobianLens, TunedLens
from forelens.lenses.released import variant_of_file
from forelens.limits import LENS_FILE_BYTES, check_file, check_unpacked, check_version

FORMAT = "forelens lens"
FORMAT_VERSION = 1
TUNED_PARAMETERS, TUNED_CONFIG = "params.pt", "config.json"

_TRANSLATOR = re.compile(r"(\d+)\.weight")
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, RuntimeError, OSError)


def load_lens(source: str | Path) -> FittedLens:
    """Load a file, a tuned-lens folder, or an hf:// path to either."""
    source = str(source)
    path = _locate(source)
    check_file(path, LENS_FILE_BYTES, "lens file", LensError)
    try:
        lens = _from_safetensors(path) if _is_safetensors(path) else _from_torch(path)
        _check_matrices(lens, path)
    except (*_MALFORMED, SafetensorError) as error:
        raise LensError(
            f"{path} is damaged, or is not a lens. forelens reads its own .safetensors files, "
            "released Jacobian lenses, fit checkpoints and tuned-lens folders."
        ) from error
    lens.name = variant_of_file(source) or lens.name
    lens.source = source if source.startswith("hf://") else str(path.absolute())
    if source.startswith("hf://"):
        lens.provenance["lens_revision"] = path.parts[path.parts.index("snapshots") + 1]
    return lens


def read_torch_file(path: Path) -> Any:
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                size = sum(entry.file_size for entry in archive.infolist())
            check_unpacked(path, size, LENS_FILE_BYTES, LensError)
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise LensError(
            f"{path} is not a file of plain tensors, and opening it could run code, so it was "
            "refused. Save the lens's tensors alone, with torch.save or safetensors."
        ) from error
    except (EOFError, AssertionError, struct.error, zipfile.BadZipFile, *_MALFORMED) as error:
        raise LensError(f"{path} is damaged or cut short. Fetch or fit it again.") from error


def _locate(source: str) -> Path:
    if source.startswith("hf://") and not source.endswith((".pt", ".pth", ".safetensors")):
        source = f"{source.rstrip('/')}/{TUNED_PARAMETERS}"
    if source.startswith("hf://") and source.endswith(f"/{TUNED_PARAMETERS}"):
        local_path(source.removesuffix(TUNED_PARAMETERS) + TUNED_CONFIG, LensError)
    path = local_path(source, LensError)
    return path / TUNED_PARAMETERS if path.is_dir() else path


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def _from_safetensors(path: Path) -> FittedLens:
    with safe_open(path, "pt") as file:
        header = file.metadata()
        if header["format"] != FORMAT:
            raise ValueError(header["format"])
        _check_version(int(header["format_version"]), path)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118

    def by_layer(prefix: str) -> dict[int, Tensor]:
        return {int(k.removeprefix(prefix)): v for k, v in tensors.items() if k.startswith(prefix)}

    matrices, provenance = by_layer("matrix."), dict(json.loads(header["provenance"]))
    if header["kind"] == TunedLens.kind:
        return TunedLens(matrices, provenance, biases=by_layer("bias."))
    return JacobianLens(matrices, provenance)


def _from_torch(path: Path) -> FittedLens:
    stored = read_torch_file(path)
    provenance = _provenance(stored)
    _check_version(provenance.pop("format_version", FORMAT_VERSION), path)
    if "jacobian_sum" in stored:
        count = provenance["n_prompts"] = stored["n_done"]
        matrices = {layer: total / count for layer, total in stored["jacobian_sum"].items()}
    elif "J" in stored:
        matrices = stored["J"]
    elif "parameters" in stored:
        matrices = stored["parameters"]["jacobians"]
    else:
        return _from_translators(stored, provenance, path)
    return JacobianLens({int(layer): matrix for layer, matrix in matrices.items()}, provenance)


def _from_translators(stored: dict[str, Any], provenance: dict[str, Any], path: Path) -> TunedLens:
    """Translator i reads the input of block i, which is layer i − 1."""
    indices = [int(match[1]) for key in stored if (match := _TRANSLATOR.fullmatch(key))]
    matrices = {index - 1: stored[f"{index}.weight"] for index in indices if index}
    biases = {
        layer: stored.get(f"{layer + 1}.bias", torch.zeros(len(matrix)))
        for layer, matrix in matrices.items()
    }
    provenance["blocks"] = max(indices) + 1
    if path.name == TUNED_PARAMETERS and (config := path.with_name(TUNED_CONFIG)).exists():
        settings = json.loads(config.read_text(encoding="utf-8-sig"))
        provenance["model_id"] = settings.get("base_model_name_or_path")
        provenance["model_revision"] = settings.get("base_model_revision")
        provenance |= settings.get("provenance", {})
        _check_version(provenance.pop("format_version", FORMAT_VERSION), path)
    return TunedLens(matrices, provenance, biases=biases)


def _provenance(stored: dict[str, Any]) -> dict[str, Any]:
    """The plain values that a file holds about itself, wherever its writer put them."""
    metadata = stored.get("metadata") or {}
    found: dict[str, Any] = {}
    for part in (stored, metadata, metadata.get("provenance"), stored.get("provenance")):
        found |= {str(name): value for name, value in (part or {}).items() if _is_plain(value)}
    if "model_name" in found:
        found.setdefault("model_id", found.pop("model_name"))
    return found


def _is_plain(value: Any) -> bool:
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))


def _check_version(version: int, path: Path) -> None:
    check_version(path, version, FORMAT_VERSION, LensError)


def _check_matrices(lens: FittedLens, path: Path) -> None:
    if not lens.matrices or min(lens.layers) < 0:
        raise ValueError("no layers")
    for layer, matrix in lens.matrices.items():
        bias = lens.biases[layer] if isinstance(lens, TunedLens) else matrix[:1].flatten()
        if (matrix.shape, bias.shape) != ((lens.width,) * 2, (lens.width,)):
            raise ValueError("not square")
        if not matrix.is_floating_point():
            raise ValueError("not real numbers")
        # A view can claim far more elements than its file holds.
        if matrix.nbytes > matrix.untyped_storage().nbytes():
            raise ValueError("not stored whole")
        if not (matrix.isfinite().all() and bias.isfinite().all()):
            raise LensError(f"{path} holds values that are not finite at layer {layer}. Refit it.")
