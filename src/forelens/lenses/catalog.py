"""Find the lens that `--lens` names, and check that it belongs to the model.

Base, chat and distilled models share their shapes, so a wrong lens gives plausible numbers. The
lenses that need no fitting are those in this package and Neuronpedia's.
"""

import json
import re
import shlex
from collections import Counter
from collections.abc import Collection, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from forelens.errors import LensError, RunError
from forelens.lenses.files import RELEASED_NAME, read_lens
from forelens.lenses.lens import FittedLens, Lens, LensSource, LogitLens, lens_kind, transported
from forelens.model.identity import same_weights
from forelens.model.loading import ModelSource, model_name
from forelens.model.model import Model
from forelens.records import FUTURE, JACOBIAN, LOGIT, TEXT
from forelens.scoring.readouts import BASELINES
from forelens.seeds import stream
from forelens.settings import DEFAULT_MODEL
from forelens.store.manifest import OTHER_BEHAVIOUR, LensRecord, Manifest, same_behaviour

# A lens may be called `text` in a run that has no future lens.
RESERVED_NAMES = (LOGIT, *(name for name in BASELINES if name != TEXT))

_NAMED = re.compile(r"([^=/\\]+)=(.+)")
_WORDS = re.compile(r"[\w, -]+")

REPOSITORY = "hf://neuronpedia/jacobian-lens"
_SHIPPED = Path(__file__).with_name("shipped")
SHIPPED = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": {
        JACOBIAN: _SHIPPED / "SmolLM2-135M-Instruct.safetensors",
        FUTURE: _SHIPPED / "SmolLM2-135M-Instruct-future.safetensors",
    }
}

_GEMMAS = (
    *(f"gemma-2-{size}" for size in ("2b", "2b-it", "9b", "9b-it", "27b")),
    *(f"gemma-3-{size}" for size in ("270m", "270m-it", "1b-it", "4b-it", "12b-it", "27b-it")),
    *(f"gemma-3-{size}-pt" for size in ("1b", "4b", "12b", "27b")),
    *(f"gemma-4-{size}" for size in ("E2B", "E4B", "31B")),
)
_FOLDERS = {
    **{f"Qwen/Qwen3-{size}B": f"qwen3-{size}b" for size in ("1.7", "4", "8", "14", "32")},
    **{f"Qwen/Qwen3.5-{size}B": f"qwen3.5-{size}b" for size in ("0.8", "2", "4", "27")},
    **{f"Qwen/Qwen3.5-{size}B-Base": f"qwen3.5-{size}b-pt" for size in ("2", "9")},
    **{f"Qwen/Qwen2.5-{size}B-Instruct": f"qwen2.5-{size}b-it" for size in ("1.5", "7")},
    **{f"google/{name}": name.lower().removesuffix("-pt") for name in _GEMMAS},
    "meta-llama/Llama-3.1-8B": "llama3.1-8b",
    "meta-llama/Llama-3.1-8B-Instruct": "llama3.1-8b-it",
    "meta-llama/Llama-3.3-70B-Instruct": "llama3.3-70b-it",
    "allenai/Olmo-3-1025-7B": "olmo-3-1025-7b",
    "allenai/Olmo-3-1125-32B": "olmo-3-1125-32b",
    "openai/gpt-oss-20b": "gpt-oss-20b",
    "openai-community/gpt2": "gpt2-small",
    "EleutherAI/pythia-70m-deduped": "pythia-70m-deduped",
    "Poseidon-Research/Dolos-1.5B": "dolos-1.5b",
}
RELEASED = {
    **{
        model: f"{folder}/jlens/Salesforce-wikitext/{Path(model).name}_jacobian_lens.pt"
        for model, folder in _FOLDERS.items()
    },
    "Qwen/Qwen3.6-27B": "qwen3.6-27b/jlens/Salesforce-wikitext/Qwen3.6-27B_jacobian_lens_n1000.pt",
    "Qwen/Qwen3.8-27B": "qwen3.8-27b/jlens/bilingual-wikitext-zhwiki/Qwen3.8-27B_jacobian_lens.pt",
}
UNREADABLE = {"deepseek-ai/DeepSeek-V4-Flash": "it has four residual streams"}
_CACHE_FOLDER = re.compile(r"models--([^/\\]+?)--([^/\\]+)")


def load_lens(source: str | Path, model: ModelSource = DEFAULT_MODEL) -> FittedLens:
    """Open what `--lens` takes: a file, a folder, an hf:// path, or a ready lens of `model`."""
    return _load(str(source), model_name(model))


def resolve_lenses(requests: Sequence[LensSource], model: str) -> list[Lens]:
    """The lenses that `requests` name, loaded. The logit lens is left out, as it is always read."""
    unique = {id(each) if not isinstance(each, str) else each: each for each in requests}
    lenses = [_resolve(request, model) for request in unique.values() if request != LOGIT]
    for name, count in Counter([*RESERVED_NAMES, *(lens.name for lens in lenses)]).items():
        if count > 1:
            raise LensError(f"The name {name!r} is taken. Give each lens its own: NAME=SOURCE.")
    return lenses


def _resolve(request: Any, model: str) -> Lens:
    lens = _load(str(request), model) if isinstance(request, str | Path) else request
    if isinstance(lens, type):
        raise LensError(f"{lens.__name__} is a class. Pass an object of it: {lens.__name__}().")
    if missing := [part for part in ("name", "layers", "transport") if not hasattr(lens, part)]:
        raise LensError(f"A lens needs a name, layers and transport; {lens!r} has no {missing[0]}.")
    if not (isinstance(lens.name, str) and lens.name.strip()):
        raise LensError(f"A lens's name must be text, not {lens.name!r}.")
    if not isinstance(lens.layers, Collection):
        raise LensError(f"The layers of {lens.name} must be a list or range, not {lens.layers!r}.")
    if isinstance(lens, FittedLens):
        check_name(lens, model)
    return lens


def _load(request: str, model: str) -> FittedLens:
    named = None if Path(request).exists() else _NAMED.fullmatch(request)
    name, source = named.groups() if named else ("", request)
    if file := shipped_file(model, source):
        lens = read_lens(file)
        lens.source = source  # Its path depends on the installation.
    elif source == JACOBIAN:
        lens = read_lens(_ready(model))
    elif source == LOGIT:
        raise LensError("The logit lens is always read, under its own name. Leave it out.")
    elif lens_kind(source) and not Path(source).exists():
        raise _unfitted(source, model)
    elif _WORDS.fullmatch(source) and not Path(source).exists():
        raise LensError(
            f"There is no lens named {source!r}. Give logit, jacobian, future or a lens file, with "
            "one --lens for each."
        )
    else:
        lens = read_lens(source)
    lens.name = name or lens.name
    return lens


def _ready(model: str) -> str:
    if reason := UNREADABLE.get(known_model(model) or ""):
        raise LensError(f"forelens can't read {model} correctly: {reason}. Use another model.")
    if source := ready_source(model):
        return source
    raise _unfitted("jacobian", model)


def _unfitted(kind: str, model: str) -> LensError:
    file = shlex.quote(f"{Path(model).name}-{kind}.safetensors")
    return LensError(
        f"There is no ready {kind} lens for {model}. Check the model's name, or fit one:\n"
        f"  forelens fit {kind} --model {shlex.quote(model)} --out {file}\n"
        f"and pass --lens {file}, or pass --lens logit to do without."
    )


def with_stored_lenses(
    manifest: Manifest, given: Sequence[Lens], needed: Collection[str]
) -> list[Lens]:
    """`given`, and the `needed` lenses of a run, loaded again from where they came."""
    lenses = list(given)
    for record in manifest.lenses:
        if record.name not in needed or record.name in (LOGIT, *(lens.name for lens in given)):
            continue
        try:
            if record.source is None:
                raise LensError("It was a Python object.")
            lenses += resolve_lenses([f"{record.name}={record.source}"], manifest.model.name)
        except LensError as error:
            raise RunError(
                f"This run needs its lens {record.name} again: pass it under that name. {error}"
            ) from error
    return lenses


def known_model(name: str) -> str | None:
    """The tables' id for a hub id, a bare name, or a folder that is named after a model."""
    if cached := _CACHE_FOLDER.search(name):
        name = "/".join(cached.groups())
    elif Path(name).is_absolute():
        name = Path(name).name
    for model in (*SHIPPED, *RELEASED, *UNREADABLE):
        if name.casefold() in (model.casefold(), Path(model).name.casefold()):
            return model
    return None


def shipped_file(model: str, kind: str) -> Path | None:
    return SHIPPED.get(known_model(model) or "", {}).get(kind)


def ready_source(name: str) -> str | None:
    """Where the Jacobian lens of this model is, if there is one."""
    if file := shipped_file(name, JACOBIAN):
        return str(file)
    model = known_model(name)
    return f"{REPOSITORY}/{RELEASED[model]}" if model in RELEASED else None


def model_of_file(source: str) -> str | None:
    """The model that a released lens's file name stands for."""
    named = RELEASED_NAME.fullmatch(Path(source).name)
    return known_model(named[1]) if named else None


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
    if not same_behaviour(
        json.loads(lens.provenance.get("model_behaviour", "[]")), model.behaviour
    ):
        raise _foreign(lens, OTHER_BEHAVIOUR, model.name)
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
