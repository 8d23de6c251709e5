"""From what `--lens` is given to lens objects, before any model is loaded."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from forelens.errors import LensError
from forelens.lenses.interface import FittedLens, Lens
from forelens.lenses.loading import load_lens
from forelens.lenses.ownership import check_name
from forelens.lenses.released import SHIPPED, UNREADABLE, known_model, ready_source
from forelens.names import BASELINES, LOGIT

RESERVED_NAMES = (LOGIT, *BASELINES)

_NAMED = re.compile(r"([^=/\\]+)=(.+)")
_WORDS = re.compile(r"[\w, -]+")


def resolve_lenses(requests: Sequence[Any], model: str) -> list[Lens]:
    """Every lens but the logit lens, which is always read and needs only the model's depth."""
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
    if source == "jacobian":
        lens = load_lens(_ready(model))
        if known_model(model) in SHIPPED:
            lens.source = source  # Its path depends on the installation.
    elif source == LOGIT:
        raise LensError("The logit lens is always read, under its own name. Leave it out.")
    elif source == "tuned" and not Path(source).exists():
        raise _unfitted("tuned", model)
    elif _WORDS.fullmatch(source) and not Path(source).exists():
        raise LensError(
            f"There is no lens named {source!r}. Give logit, jacobian or a lens file, with one "
            "--lens for each."
        )
    else:
        lens = load_lens(source)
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
