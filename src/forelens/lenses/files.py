"""Read and write lens files, ours and other projects'. No file can run code."""

import json
import math
import pickle
import re
import struct
import zipfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from forelens.errors import LENS_FILE_BYTES, LensError, check_file, check_unpacked, check_version
from forelens.hub import local_path
from forelens.lenses.jacobian import JacobianLens
from forelens.lenses.lens import FittedLens, by_layer, lens_kind
from forelens.lenses.tuned import TunedLens
from forelens.store.tables import replacing, write_json

FORMAT = "forelens lens"
FORMAT_VERSION = 2
TUNED_PARAMETERS, TUNED_CONFIG = "params.pt", "config.json"

_TRANSLATOR = re.compile(r"(\d+)\.weight")
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, RuntimeError, OSError)

RELEASED_NAME = re.compile(r"(.+)_(?:jacobian_lens|(jpp)_lens|(rlens))(?:_\w+)?\.pt")


def read_lens(source: str | Path) -> FittedLens:
    """Open a lens file, a tuned-lens folder, or an hf:// path to either."""
    source = str(source)
    path = _locate(source)
    check_file(path, LENS_FILE_BYTES, "lens file", LensError)
    try:
        lens = _from_safetensors(path) if _is_safetensors(path) else _from_torch(path)
        _check_matrices(lens, path)
        _check_baseline(lens)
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
    if (kind := lens_kind(header["kind"])) is None:
        raise LensError(
            f"{path} holds a lens of the kind {header['kind']!r:.40}, which this version of "
            "forelens doesn't know. Upgrade forelens to use it."
        )
    return kind.from_tensors(tensors, dict(json.loads(header["provenance"])))


def _from_torch(path: Path) -> FittedLens:
    stored = read_torch_file(path)
    provenance = _provenance(stored)
    _check_version(provenance.pop("format_version", FORMAT_VERSION), path)
    name = ""
    if "jacobian_sum" in stored:
        count = provenance["n_prompts"] = stored["n_done"]
        matrices = {layer: total / count for layer, total in stored["jacobian_sum"].items()}
    elif "J" in stored:
        matrices = stored["J"]
    elif "parameters" in stored:
        # The J++ authors' own format.
        matrices, name = stored["parameters"]["jacobians"], "jpp"
    else:
        return _from_translators(stored, provenance, path)
    return JacobianLens(
        {int(layer): matrix for layer, matrix in matrices.items()}, provenance, name
    )


def _from_translators(stored: dict[str, Any], provenance: dict[str, Any], path: Path) -> TunedLens:
    """A lens in the tuned-lens package's format, whose translator i reads layer i − 1."""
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
    if isinstance(config := stored.get("config"), dict) and config.get("hf_model_name"):
        found.setdefault("model_id", str(config["hf_model_name"]))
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
        bias = lens.biases[layer] if hasattr(lens, "biases") else matrix[:1].flatten()
        if (matrix.shape, bias.shape) != ((lens.width,) * 2, (lens.width,)):
            raise ValueError("not square")
        if not matrix.is_floating_point():
            raise ValueError("not real numbers")
        # A view can claim far more elements than its file holds.
        if matrix.nbytes > matrix.untyped_storage().nbytes():
            raise ValueError("not stored whole")
        if not (matrix.isfinite().all() and bias.isfinite().all()):
            raise LensError(f"{path} holds values that are not finite at layer {layer}. Refit it.")


def _check_baseline(lens: FittedLens) -> None:
    if (text := lens.baseline) is not None:
        shapes = (len(text.matrix), text.matrix.ndim, text.bias.shape)
        finite = text.matrix.isfinite().all() and text.bias.isfinite().all()
        if not (finite and shapes == (lens.width, 2, (lens.width,))):
            raise ValueError("not a baseline")


def save_lens(lens: FittedLens, path: str | Path) -> None:
    """Write a lens as safetensors or, if `path` ends in .pt, in its kind's released format.

    A tuned lens that is named params.pt gets its config.json too.
    """
    path = Path(path).expanduser()
    check_file_name(type(lens), path)
    tensors = {
        name: each.to("cpu", copy=True).contiguous() for name, each in lens.to_tensors().items()
    }
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise LensError(
                f"The lens's {name} is not finite in {tensor.dtype}; nothing was saved."
            )
    if path.suffix != ".pt":
        _save_safetensors(lens, tensors, path)
    elif isinstance(lens, TunedLens):
        _save_translators(lens, tensors, path)
    else:
        released = {
            "J": by_layer(tensors, "matrix"),
            "n_prompts": lens.provenance.get("n_prompts", 0),
            "source_layers": lens.layers,
            "d_model": lens.width,
            "provenance": _versioned(lens),
        }
        write_torch_file(path, released)


def check_file_name(kind: type[FittedLens], path: Path) -> None:
    """Refuse a .pt file for a kind that has no released format."""
    if path.suffix == ".pt" and not issubclass(kind, JacobianLens | TunedLens):
        raise LensError(f"A {kind.kind} lens has no .pt format. Name a .safetensors file.")


def write_torch_file(path: Path, contents: dict[str, Any]) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:  # How torch reports a full disk.
            raise OSError(str(error.__context__ or error)) from error


def _save_safetensors(lens: FittedLens, tensors: dict[str, Tensor], path: Path) -> None:
    header = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "kind": lens.kind,
        "provenance": json.dumps(lens.provenance),
    }
    with replacing(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, header))


def _save_translators(lens: TunedLens, tensors: dict[str, Tensor], path: Path) -> None:
    # Translator 0 reads the embeddings, which are no layer here. Zeros make it the logit lens.
    translators: dict[str, Any] = {
        "0.weight": torch.zeros(lens.width, lens.width),
        "0.bias": torch.zeros(lens.width),
    }
    for layer, matrix in by_layer(tensors, "matrix").items():
        translators[f"{layer + 1}.weight"] = matrix
        translators[f"{layer + 1}.bias"] = tensors[f"bias.{layer}"]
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


def variant_of_file(source: str) -> str | None:
    """Either "jpp" or "rlens", for the released lenses that only share the Jacobian lens's form."""
    named = RELEASED_NAME.fullmatch(Path(source).name)
    return (named[2] or named[3]) if named else None
