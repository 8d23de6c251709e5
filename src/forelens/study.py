"""Every setting of a study, checked when it is made."""

import math
import operator
import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

from forelens.errors import SettingsError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = ("auto", "float32", "bfloat16", "float16")
FORESIGHT_LAGS = range(4, 25)
TOP_K = 10

Layers = str | slice | Sequence[int]
"""A slice, a list, or either as text: "12:35" or "12,20"."""

_DEFAULTS = {"model": DEFAULT_MODEL, "limit": None, "positions": 16, "donors": "kind"}
PRESETS = {"replication": {"model": "Qwen/Qwen3-8B", "limit": 48, "positions": 12, "donors": "any"}}
_FROM_PRESET: Any = object()


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. Nothing is inherited from the model's generation config."""

    temperature: float
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""

    def __post_init__(self) -> None:
        require_number("temperature", self.temperature, least=0)
        require_number("top_p", self.top_p, least=1e-6, most=1)
        require_whole("top_k", self.top_k, least=0)


@dataclass(frozen=True, kw_only=True)
class Study:
    """What to run. Each field is also a flag of `forelens run` and a key of its `--config`."""

    model: str = _FROM_PRESET
    """A hub id or a folder."""
    revision: str | None = None
    questions: str | None = None
    """A file or an hf:// path. None is the built-in bank."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """Role (such as "question") to column name, where a file's own names don't tell."""
    sheet: str | None = None
    traces: Sequence[str] = ()
    """Files of traces generated elsewhere, or another run's folder."""
    lenses: Sequence[Any] = ("logit", "jacobian")
    """`[NAME=]SOURCE` strings, or lens objects. The logit lens is always read."""
    limit: int | None = _FROM_PRESET
    samples: int = 1
    positions: int | Literal["all"] = _FROM_PRESET
    seed: int = 0

    max_new_tokens: int | None = None
    """None is 4,096 for native thinking and 256 for prompted reasoning."""
    temperature: float | None = None
    """None, here and in `top_p` and `top_k`, is what the model's family recommends."""
    top_p: float | None = None
    top_k: int | None = None
    markers: Sequence[str] | None = None
    """The texts that open and close a thought, for a model of no known family."""

    horizons: Sequence[int] = (1, 2, 4, 8, 16, 24, 48)
    margin: float = 0.01
    """Differences in `foresight` and `timing` smaller than this are called small."""
    published_margin: float = 0.025
    donors: Literal["kind", "any"] = _FROM_PRESET
    preset: str | None = None

    device: str = "auto"
    dtype: str = "auto"
    trust_remote_code: bool = False
    ray: str | None = None
    """"local", or the address of a cluster."""
    gpus_per_worker: int = 1
    """With `ray`, for a model that is too large for one GPU."""

    def __new__(cls, **settings: Any) -> Self:
        study = super().__new__(cls)
        stated = {name for name, value in settings.items() if not _is_open(value)}
        object.__setattr__(study, "_stated", stated)
        return study

    def __post_init__(self) -> None:
        require_choice("preset", self.preset, (None, *PRESETS))
        for name, default in PRESETS.get(self.preset or "", _DEFAULTS).items():
            if getattr(self, name) is _FROM_PRESET:
                object.__setattr__(self, name, default)
        for name in ("model", "questions", "traces", "lenses", "horizons", "markers"):
            object.__setattr__(self, name, _plain(getattr(self, name)))
        for name in ("traces", "lenses", "horizons"):
            if not isinstance(getattr(self, name), tuple):
                object.__setattr__(self, name, (getattr(self, name),))
        self._check_texts()
        self._check_numbers()
        object.__setattr__(self, "horizons", tuple(sorted(set(self.horizons))))

    @classmethod
    def from_toml(cls, path: str | Path, **overrides: Any) -> Self:
        try:
            settings = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        except (OSError, ValueError, RecursionError) as error:
            raise SettingsError(f"Can't read {path} as a UTF-8 TOML file: {error}") from error
        known = [setting.name for setting in fields(cls)]
        if unknown := sorted(settings.keys() - set(known)):
            raise SettingsError(
                f"{path} has unknown settings: {', '.join(unknown)}. Use {', '.join(known)}."
            )
        return cls(**settings | overrides)

    def states(self, name: str) -> bool:
        """Whether this setting was given, itself or by a preset, and not left to its default."""
        return name in vars(self)["_stated"] or name in PRESETS.get(self.preset or "", ())

    def stated(self) -> dict[str, Any]:
        return {name: value for name, value in self.to_dict().items() if self.states(name)}

    def to_dict(self) -> dict[str, Any]:
        return {setting.name: getattr(self, setting.name) for setting in fields(self)}

    @property
    def reach(self) -> int:
        """How many tokens of thought must follow a position for it to be read."""
        return max(*self.horizons, FORESIGHT_LAGS[-1])

    def sampling(self, recommended: Sampling) -> Sampling:
        chosen = {name: getattr(self, name) for name in vars(recommended)}
        return Sampling(**vars(recommended) | {k: v for k, v in chosen.items() if v is not None})

    def _check_texts(self) -> None:
        for name in ("revision", "questions", "sheet", "ray"):
            _require(name, getattr(self, name), str | None, "text")
        for name in ("model", "device"):
            _require(name, getattr(self, name), str, "text")
        for path in self.traces:
            _require("traces", path, str, "a list of paths")
        _require("columns", self.columns, Mapping, "a table of role = column name")
        _require("trust_remote_code", self.trust_remote_code, bool, "true or false")
        require_choice("donors", self.donors, ("kind", "any"))
        require_choice("dtype", self.dtype, DTYPES)
        if self.markers is not None and not (
            isinstance(self.markers, tuple)
            and len(self.markers) == 2
            and all(isinstance(marker, str) and marker.strip() for marker in self.markers)
        ):
            raise SettingsError("markers must be two texts, such as <think> and </think>.")

    def _check_numbers(self) -> None:
        require_whole("samples", self.samples)
        require_whole("gpus_per_worker", self.gpus_per_worker)
        require_whole("seed", self.seed, least=0)
        for name in ("limit", "max_new_tokens"):
            if getattr(self, name) is not None:
                require_whole(name, getattr(self, name))
        if self.positions != "all":
            require_whole('positions, unless "all",', self.positions)
        for horizon in self.horizons or (None,):
            require_whole("Each horizon", horizon)
        for name in ("margin", "published_margin"):
            require_number(name, getattr(self, name), least=1e-6, most=1)
        self.sampling(Sampling(1.0))


def layers_among(available: range, wanted: Layers | None) -> list[int]:
    """The layers that `wanted` names, in order; all of them for None."""
    try:
        if isinstance(wanted, str) and ":" in wanted:
            wanted = slice(*(int(part) if part.strip() else None for part in wanted.split(":")))
        elif isinstance(wanted, str):
            wanted = [int(part) for part in wanted.split(",")]
        if wanted is None or isinstance(wanted, slice):
            chosen = set(available[wanted or slice(None)])
        else:
            chosen = set(map(operator.index, wanted))
    except (TypeError, ValueError):
        chosen = set()
    if not (chosen and chosen <= set(available)):
        raise SettingsError(
            f"layers must be a slice such as 2:8, or a list such as 2,5, of the layers "
            f"{available[0]} to {available[-1]}, not {wanted!r}."
        )
    return sorted(chosen)


def require_whole(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise SettingsError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require_number(name: str, value: object, least: float, most: float = math.inf) -> None:
    if not (isinstance(value, int | float) and math.isfinite(value) and least <= value <= most):
        bounds = f"from {least:g} to {most:g}" if most < math.inf else f"of at least {least:g}"
        raise SettingsError(f"{name} must be a number {bounds}, not {value!r}.")


def _require(name: str, value: object, kind: Any, described: str) -> None:
    if not isinstance(value, kind):
        raise SettingsError(f"{name} must be {described}, not a {type(value).__name__}.")


def require_choice(name: str, value: object, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        known = ", ".join(choice for choice in choices if choice)
        raise SettingsError(f"{name} must be one of {known}, not {value!r}.")


def _is_open(value: object) -> bool:
    return value is None or (isinstance(value, str) and value == "auto")


def _plain(value: Any) -> Any:
    """Paths as text and lists as tuples, as they come back from `run.json`."""
    if isinstance(value, list | tuple | range):
        return tuple(_plain(item) for item in value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value
