"""Every setting, defined once. Its flag, its help, its check and its rule on resuming follow.

A setting is a field of `Study`, or a parameter of a function in `api`, whose annotation carries a
`Setting`. The `...Settings` dictionaries at the end say which of a study's settings a call takes.
"""

import functools
import inspect
import math
import operator
import os
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypedDict, TypeVar, Union, get_args

from forelens.errors import SettingsError

if TYPE_CHECKING:
    from forelens.lenses.lens import LensSource
    from forelens.records import Question

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRESETS = {"replication": {"model": "Qwen/Qwen3-8B", "limit": 48, "positions": 12, "donors": "any"}}

FORESIGHT_LAGS = range(4, 25)
"""How many tokens ahead a word is written, for it to count as foreseen."""
TOP_K = 10
"""How many of its best tokens a reading keeps, and how many of its words are shown or removed."""
TOP_WORDS = 100
"""How many of its best content words a reading keeps."""
POSITIONS = {"native": 32, "prompted": 16}
"""How many positions of a thought are read by default, for each kind of reasoning."""
FIRST_POSITION = 16
"""Earlier states serve as attention sinks, so they are neither read nor fitted on."""

Layers = str | slice | Sequence[int]
"""A slice, a list, or either as text: "12:35" or "12,20"."""

QuestionSource = str | Path | Sequence[Union[str, "Question"]]
"""A file or an hf:// path, or the questions themselves."""
LISTED = "python-list"
"""What a run records as the source of questions that came in a list."""

Class = TypeVar("Class", bound=type)


@dataclass(frozen=True)
class Values:
    """The values that a setting accepts."""

    described: str
    accepts: Callable[[Any], bool]
    flag_type: Any = str
    """What the command line reads. A list makes the flag repeatable."""
    parse: Callable[[str], Any] | None = None
    """From a flag's text to the value, where `flag_type` doesn't get there."""
    several: bool = False
    """One value stands for a list of one."""

    def checked(self, name: str, value: Any) -> Any:
        """`value` as it comes back from `run.json`: a path as text, and a list as a tuple."""
        value = _plain(value)
        value = (value,) if self.several and not isinstance(value, tuple) else value
        if not self.accepts(value):
            given = value[0] if isinstance(value, tuple) and len(value) == 1 else value
            raise SettingsError(f"{name} must be {self.described}, not {given!r:.80}.")
        return value


def whole(least: int = 1, most: float = math.inf) -> Values:
    def accepts(value: Any) -> bool:
        return isinstance(value, int) and not isinstance(value, bool) and least <= value <= most

    return Values(f"a whole number {_bounds(least, most)}", accepts, int)


def number(least: float, most: float = math.inf) -> Values:
    def accepts(value: Any) -> bool:
        return isinstance(value, int | float) and math.isfinite(value) and least <= value <= most

    return Values(f"a number {_bounds(least, most)}", accepts, float)


def _bounds(least: float, most: float) -> str:
    return f"from {least:g} to {most:g}" if most < math.inf else f"of at least {least:g}"


def one_of(*choices: str) -> Values:
    return Values(f"one of {', '.join(choices)}", lambda value: value in choices)


def list_of(each: Values, *, empty: bool = True) -> Values:
    def accepts(values: tuple) -> bool:
        return all(map(each.accepts, values)) and (empty or bool(values))

    flag_type = list[each.flag_type]  # type: ignore[name-defined]
    return Values(f"a list, each {each.described}", accepts, flag_type, several=True)


TEXT = Values("text", lambda value: isinstance(value, str))
SWITCH = Values("true or false", lambda value: isinstance(value, bool), bool)
TEXT_OR_OBJECT = Values("anything", lambda _: True)
"""A name on the command line, and in Python also the thing itself, checked where it is used."""
QUESTIONS = Values(
    "a file, or a list of strings or questions",
    lambda value: isinstance(value, str | tuple) and value != (),
)
_POSITIONS = Values(
    'a whole number of at least 1, or "all"',
    lambda value: value == "all" or whole().accepts(value),
    parse=lambda text: int(text) if text.isdecimal() else text,
)
_HORIZONS = Values(
    "whole numbers of at least 1, such as 1,8,24",
    list_of(whole(), empty=False).accepts,
    parse=lambda text: [
        int(part) if part.strip().isdecimal() else part for part in text.split(",")
    ],
    several=True,
)
_MARKERS = Values(
    "two texts, such as <think> and </think>",
    lambda pair: list_of(TEXT).accepts(pair) and len(pair) == 2 and all(map(str.strip, pair)),
    tuple[str, str],
    several=True,
)


def _is_encoding(name: Any) -> bool:
    try:
        return "".encode(name) is not None
    except (LookupError, TypeError, ValueError):
        return False


_ENCODING = Values("an encoding, such as utf-8 or cp1250", _is_encoding)
_COLUMNS = Values("a table of role = column name", lambda value: isinstance(value, Mapping))


@dataclass(frozen=True)
class Setting:
    """What is known of a setting, beside its name, type and default."""

    help: str
    values: Values
    metavar: str | None = None
    on_resume: Literal["fixed", "kept", "anew"] = "fixed"
    """Once a run has results, a `fixed` setting can't change. A `kept` one can, and stays as it
    was unless it is given. One that is decided `anew` goes back to its default."""
    _: KW_ONLY
    flag: str | None = None
    """The flag, where that is not made from the setting's name."""
    is_argument: bool = False
    """On the command line it is given by its place, with no flag."""


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. Nothing is inherited from the model's generation config."""

    temperature: float
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""

    def __post_init__(self) -> None:
        checked(Study, vars(self))


def _remembering_arguments(cls: Class) -> Class:
    """Let a dataclass tell a value that was given from a default that happens to equal it."""
    plain = cls.__init__  # type: ignore[misc]

    @functools.wraps(plain)
    def initialise(self: object, **given: object) -> None:
        vars(self)["_given"] = set(given)
        plain(self, **given)

    cls.__init__ = initialise  # type: ignore[misc]
    return cls


_BY_FAMILY = "By default, what the model's family recommends."


@_remembering_arguments
@dataclass(frozen=True, kw_only=True)
class Study:
    """What to run. Each field is also a flag of `forelens run`, and a key of its `--config` file.

    A `preset` changes the defaults. In a folder that already holds a run, the defaults are the
    settings that the run was begun with.
    """

    model: Annotated[str, Setting("A hub id or a folder.", TEXT, "ID|DIR", "kept")] = DEFAULT_MODEL
    revision: Annotated[
        str | None, Setting("The model's branch, tag or commit on the hub.", TEXT, "NAME", "kept")
    ] = None
    questions: Annotated[
        QuestionSource | None,
        Setting(
            "A file or an hf:// path; else the bank.",
            QUESTIONS,
            "[QUESTIONS]",
            "kept",
            is_argument=True,
        ),
    ] = None
    columns: Annotated[
        Mapping[str, str],
        Setting("Its column, where the file's names don't tell.", _COLUMNS, "NAME", "kept"),
    ] = field(default_factory=dict)
    sheet: Annotated[str | None, Setting("The sheet of a workbook.", TEXT, "NAME", "kept")] = None
    encoding: Annotated[
        str | None, Setting("The question file's; else it is guessed.", _ENCODING, "NAME", "kept")
    ] = None
    traces: Annotated[
        Sequence[str],
        Setting("Read traces generated elsewhere.", list_of(TEXT), "FILE|RUN", "kept"),
    ] = ()
    lenses: Annotated[
        "Sequence[LensSource]",
        Setting(
            "logit, jacobian, future, a file, a folder or hf://repo/path. logit is always read, "
            "and by default so is a future lens that ships for the model.",
            list_of(TEXT_OR_OBJECT),
            "[NAME=]SOURCE",
            "anew",  # A run never loses a lens, so these are added to its own.
            flag="--lens",
        ),
    ] = ("logit", "jacobian")
    limit: Annotated[
        int | None, Setting("Take this many questions, evenly by kind.", whole(), "N", "anew")
    ] = None
    samples: Annotated[int, Setting("Thoughts for each question.", whole(), "N", "kept")] = 1
    positions: Annotated[
        int | Literal["all"] | None,
        Setting(
            "Read in each thought: 32, or 16 with no thinking mode.", _POSITIONS, "N|all", "kept"
        ),
    ] = None
    seed: Annotated[int, Setting("Seeds sampling, positions and halves.", whole(0), "N")] = 0

    max_new_tokens: Annotated[
        int | None,
        Setting("By default 4096, or 256 for a model with no thinking mode.", whole(), "N"),
    ] = None
    temperature: Annotated[float | None, Setting(f"0 is greedy. {_BY_FAMILY}", number(0), "T")] = (
        None
    )
    top_p: Annotated[float | None, Setting(f"1 is off. {_BY_FAMILY}", number(1e-6, 1), "P")] = None
    top_k: Annotated[int | None, Setting(f"0 is off. {_BY_FAMILY}", whole(0), "K")] = None
    markers: Annotated[
        Sequence[str] | None,
        Setting("The texts around a thought, for an unknown family.", _MARKERS, "OPEN CLOSE"),
    ] = None

    horizons: Annotated[
        Sequence[int], Setting("How many tokens ahead to look.", _HORIZONS, "H,H,...", "kept")
    ] = (1, 2, 4, 8, 16, 24, 48)
    top_words: Annotated[
        int, Setting("How many of a reading's words count.", whole(1, TOP_WORDS), "N", "kept")
    ] = TOP_WORDS
    margin: Annotated[
        float, Setting("A smaller foresight or timing is small.", number(1e-6, 1), "M", "kept")
    ] = 0.01
    published_margin: Annotated[
        float, Setting("The same for the published metrics.", number(1e-6, 1), "M", "kept")
    ] = 0.025
    donors: Annotated[
        Literal["kind", "any"],
        Setting("The questions that give a floor.", one_of("kind", "any"), "kind|any", "kept"),
    ] = "kind"
    preset: Annotated[
        str | None,
        Setting("The published Qwen3-8B design.", one_of(*PRESETS), "replication", "kept"),
    ] = None

    device: Annotated[str, Setting("cpu, mps, cuda or cuda:N.", TEXT, "NAME", "anew")] = "auto"
    dtype: Annotated[
        str,
        Setting(
            "float32, bfloat16 or float16.",
            one_of("auto", "float32", "bfloat16", "float16"),
            "NAME",
        ),
    ] = "auto"
    trust_remote_code: Annotated[
        bool, Setting("Run code from the model's repository.", SWITCH, on_resume="anew")
    ] = False
    ray: Annotated[
        str | None,
        Setting("Spread the work over several GPUs or a cluster.", TEXT, "local|ADDRESS", "anew"),
    ] = None
    gpus_per_worker: Annotated[
        int, Setting("With --ray, for a model too large for one GPU.", whole(), "N", "anew")
    ] = 1

    def __post_init__(self) -> None:
        values = vars(self)  # A frozen dataclass can't be assigned to.
        values |= checked(Study, self.to_dict())
        preset = PRESETS.get(self.preset or "", {})
        values |= {name: value for name, value in preset.items() if name not in values["_given"]}
        values["horizons"] = tuple(sorted(set(self.horizons)))

    @property
    def reach(self) -> int:
        """How many tokens of thought must follow a position for it to be read."""
        return max(*self.horizons, FORESIGHT_LAGS[-1])

    @property
    def question_file(self) -> str | None:
        """The name of the questions' source, or None for the bank."""
        return self.questions if isinstance(self.questions, str | None) else LISTED

    def with_positions(self, reasoning: str) -> Self:
        """This study, with the number of positions spelled out for this kind of reasoning."""
        return replace(self, positions=self.positions or POSITIONS[reasoning])

    def sampling(self, recommended: Sampling) -> Sampling:
        """The `recommended` sampling, with whatever this study sets in its place."""
        chosen = {name: getattr(self, name) for name in vars(recommended)}
        return Sampling(**vars(recommended) | {k: v for k, v in chosen.items() if v is not None})

    def to_dict(self) -> dict[str, Any]:
        """Every setting, by name."""
        return {setting.name: getattr(self, setting.name) for setting in fields(self)}

    def stated(self) -> dict[str, Any]:
        """The settings that were given, and not left open."""
        given = vars(self)["_given"]
        is_open = {"limit": ()}  # No limit is a choice; None elsewhere leaves the choice open.
        return {
            name: value
            for name, value in self.to_dict().items()
            if name in given and value not in is_open.get(name, (None, "auto"))
        }


@functools.cache
def settings_of(owner: Callable[..., Any]) -> dict[str, tuple[Setting, Any]]:
    """The settings that `Study` or a function takes, each with its default."""
    found: dict[str, tuple[Setting, Any]] = {}
    for name, parameter in inspect.signature(owner).parameters.items():
        parts = get_args(parameter.annotation)
        if parts and parameter.kind is parameter.VAR_KEYWORD:
            (group,) = parts
            found |= {k: v for k, v in settings_of(Study).items() if k in group.__annotations__}
        elif parts and isinstance(parts[-1], Setting):
            found[name] = parts[-1], parameter.default
    return found


def checked(owner: Callable[..., Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """The `values` that are settings of `owner`, checked. None passes if it is the default."""
    return {
        name: value if value is None is default else setting.values.checked(name, value)
        for name, value in values.items()
        if name in settings_of(owner)
        for setting, default in [settings_of(owner)[name]]
    }


def read_config(path: str | Path) -> dict[str, Any]:
    """A study's settings, from a TOML file."""
    try:
        settings = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise SettingsError(f"Can't read {path} as a UTF-8 TOML file: {error}") from error
    if unknown := sorted(settings.keys() - settings_of(Study)):
        raise SettingsError(
            f"{path} has unknown settings: {', '.join(unknown)}. "
            f"Use {', '.join(settings_of(Study))}."
        )
    return settings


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


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value  # Such as a column of a table.
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return tuple(_plain(item) for item in value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class DeviceSettings(TypedDict, total=False):
    """Where a model runs."""

    device: str
    trust_remote_code: bool


class LoadSettings(DeviceSettings, total=False):
    """Which weights are loaded, and how."""

    revision: str | None
    dtype: str


class RaySettings(TypedDict, total=False):
    """How the work is spread."""

    ray: str | None
    gpus_per_worker: int


class ModelSettings(LoadSettings, total=False):
    """The settings of `load_model`."""

    markers: Sequence[str] | None


class ThoughtSettings(ModelSettings, total=False):
    """What decides a thought."""

    seed: int
    max_new_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None


class GenerateSettings(ThoughtSettings, total=False):
    """The settings of `generate`."""

    samples: int


class PeekSettings(ThoughtSettings, total=False):
    """The settings of `peek`."""

    lenses: "Sequence[LensSource]"


class ReadSettings(LoadSettings, total=False):
    """The settings of `read`, `track` and `states`. The last two choose a trace's positions."""

    seed: int
    horizons: Sequence[int]


class FitSettings(LoadSettings, RaySettings):
    """The settings of every fit."""


class FutureSettings(FitSettings, total=False):
    """The settings of `fit_future`."""

    seed: int
    markers: Sequence[str] | None


class ExperimentSettings(DeviceSettings, RaySettings):
    """The settings of every experiment. All else is the run's own."""


class ScoringSettings(TypedDict, total=False):
    """The settings that can change with no model."""

    horizons: Sequence[int]
    top_words: int
    margin: float
    published_margin: float
