"""`run.json`: what a run's results depend on, and where they came from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from forelens.errors import RunError, check_version
from forelens.records import FUTURE, text_names
from forelens.settings import Study
from forelens.store.locations import concealed, revealed, without_paths

FORMAT = "forelens run"
FORMAT_VERSION = 2

# Half precision moves a probe by a few hundredths of its length.
BEHAVIOUR_TOLERANCE = 0.15
OTHER_BEHAVIOUR = "the weights are the same, but config.json makes them compute something else"


@dataclass(frozen=True)
class ModelRecord:
    """Which model a run or a lens was made with."""

    name: str
    revision: str | None
    fingerprint: str
    """A digest of the weights."""
    prompt_fingerprint: str
    """A digest of the vocabulary and of how a question becomes a prompt."""
    blocks: int
    dtype: str
    device: str
    reasoning: str
    """"native" or "prompted"."""
    behaviour: list[list[float]] = field(default_factory=list)
    """What it computes on fixed probes. Empty in format version 1."""

    @property
    def identity(self) -> dict[str, str]:
        """What must not differ between the parts of one result, under its name in a refusal."""
        return {"the model's weights' fingerprint": self.fingerprint, "dtype": self.dtype}


def same_behaviour(first: Sequence[list[float]], second: Sequence[list[float]]) -> bool:
    """Whether two models compute the same, up to rounding. One with no record passes."""
    if not (first and second):
        return True
    probes = zip(first[:-1], second[:-1], strict=False)
    alike = (math.dist(a, b) <= BEHAVIOUR_TOLERANCE * math.hypot(*a) for a, b in probes)
    return len(first) == len(second) and first[-1] == second[-1] and all(alike)


@dataclass(frozen=True)
class LensRecord:
    """Which lens a run was read with."""

    name: str
    kind: str
    """logit, jacobian, tuned, future or custom."""
    source: str | None
    """What `--lens` takes to load it again. None for a Python object."""
    layers: list[int]
    signature: list[float]
    """Its output on fixed probes, by which it is recognised."""
    verified: str
    """How it is known to belong to the model: "weights", "name" or "unverified"."""
    provenance: dict[str, Any] = field(default_factory=dict)
    records_training: bool = False
    """Whether it says which questions it was trained on, so that they have been checked."""
    held_out_layer: int | None = None
    """If it was trained on the `select` half, the layer that its own held-out thoughts chose."""

    @property
    def may_leak(self) -> bool:
        """Whether nothing is known of what it was trained on."""
        return self.kind == "custom" and not self.records_training


@dataclass(frozen=True)
class Unfinished:
    """What was asked of a finished run, and is not finished itself. Scores leave it out."""

    finished_samples: int
    questions: list[str]
    """Their ids. They stay here if the request is taken back, as their traces are kept."""
    lenses: list[str]


@dataclass(frozen=True)
class Manifest:
    """The contents of `run.json`."""

    study: Study
    """With the sampling, the token budget and the dtype as they were resolved."""
    model: ModelRecord
    lenses: list[LensRecord]
    versions: dict[str, str]
    notes: list[str] = field(default_factory=list)
    """What the readers of the question and trace files assumed or left out."""
    experiments: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The settings of each experiment that has been started."""
    unfinished: Unfinished | None = None

    @property
    def finished_part(self) -> Self:
        """The run that is scored."""
        if self.unfinished is None:
            return self
        lenses = [lens for lens in self.lenses if lens.name not in self.unfinished.lenses]
        names, samples = [lens.name for lens in lenses], self.unfinished.finished_samples
        return replace(
            self, lenses=lenses, study=replace(self.study, lenses=names, samples=samples)
        )

    @property
    def lens_names(self) -> list[str]:
        return [lens.name for lens in self.lenses]

    @property
    def text_baselines(self) -> dict[str, str]:
        """For each future lens, the name of its `text` baseline."""
        return text_names([lens.name for lens in self.lenses if lens.kind == FUTURE])

    def to_json(self) -> dict[str, Any]:
        stored = self._with_paths(concealed)
        return (
            {"format": FORMAT, "format_version": FORMAT_VERSION}
            | vars(stored)
            | {
                "study": stored.study.to_dict() | {"columns": dict(self.study.columns)},
                "model": vars(stored.model),
                "lenses": [vars(lens) for lens in stored.lenses],
                "notes": [without_paths(note, self.study) for note in self.notes],
                "unfinished": self.unfinished and vars(self.unfinished),
            }
        )

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        check_version("This run", stored["format_version"], FORMAT_VERSION, RunError)
        return cls(
            study=Study(**stored["study"]),
            model=ModelRecord(**stored["model"]),
            lenses=[LensRecord(**lens) for lens in stored["lenses"]],
            versions=stored["versions"],
            notes=stored["notes"],
            experiments=stored["experiments"],
            unfinished=Unfinished(**stored["unfinished"]) if stored.get("unfinished") else None,
        )._with_paths(revealed)

    def _with_paths(self, change: Callable[[str], str]) -> Self:
        study = replace(
            self.study,
            model=change(self.study.model),
            questions=self.study.question_file and change(self.study.question_file),
            traces=list(map(change, self.study.traces)),
        )
        lenses = [replace(e, source=e.source and change(e.source)) for e in self.lenses]
        model = replace(self.model, name=change(self.model.name))
        return replace(self, study=study, model=model, lenses=lenses)
