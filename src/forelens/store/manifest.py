"""`run.json`: what a run's results depend on, and where they came from."""

from dataclasses import dataclass, field
from typing import Any, Self

from forelens.errors import RunError, check_version
from forelens.records import FUTURE, text_names
from forelens.settings import Study

FORMAT = "forelens run"
FORMAT_VERSION = 2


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

    @property
    def identity(self) -> dict[str, str]:
        """What must not differ between the parts of one result, under its name in a refusal."""
        return {"the model's weights' fingerprint": self.fingerprint, "dtype": self.dtype}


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
    """The settings of `steering` and `thinking`, once they have been started."""

    @property
    def text_baselines(self) -> dict[str, str]:
        """For each future lens, the name of its `text` baseline."""
        return text_names([lens.name for lens in self.lenses if lens.kind == FUTURE])

    def to_json(self) -> dict[str, Any]:
        return (
            {"format": FORMAT, "format_version": FORMAT_VERSION}
            | vars(self)
            | {
                "study": self.study.to_dict() | {"columns": dict(self.study.columns)},
                "model": vars(self.model),
                "lenses": [vars(lens) for lens in self.lenses],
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
        )
