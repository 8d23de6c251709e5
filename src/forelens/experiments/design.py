"""What the experiments that edit the state share: the band of layers, and how to find things in it.

The first trial fixes the design. If the run grows and its chosen layer moves, the band stays, so
later trials are like the earlier ones and all are kept.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from forelens.errors import RunError
from forelens.lenses.lens import Lens
from forelens.lenses.reading import all_states
from forelens.model.chat import Chat
from forelens.model.model import Model
from forelens.records import JACOBIAN, LOGIT, Question
from forelens.seeds import stream
from forelens.workers.pool import Worker

if TYPE_CHECKING:
    from forelens.pipeline.experiment import ExperimentRun


@dataclass(frozen=True)
class Design:
    """Where an experiment edits and reads. It is kept in `run.json`."""

    lens: str
    """The name of the run's Jacobian lens."""
    band: list[int]
    """The layers that are edited. The last is the Jacobian lens's chosen layer."""
    logit_layer: int
    first_questions: int
    """How many questions the run had then. Only their traces give frequencies and norms."""

    @property
    def readouts(self) -> dict[str, tuple[str, int]]:
        """Each direction's lens, and the layer at which that is read."""
        return {JACOBIAN: (self.lens, self.band[-1]), LOGIT: (LOGIT, self.logit_layer)}

    def lenses(self, worker: Worker) -> dict[str, Lens]:
        """Each direction's lens, as this worker holds it."""
        return {direction: worker.lenses[lens] for direction, (lens, _) in self.readouts.items()}


def start_with_design(run: "ExperimentRun", constants: Mapping[str, Any]) -> Design:
    """Choose the design, or take that of the stored trials, and start the workers for it."""
    manifest, chosen = run.manifest, run.scorecard.chosen_layers
    lenses = {lens.name: lens for lens in manifest.lenses if lens.kind == JACOBIAN}
    if not lenses:
        raise RunError(
            "This run has no Jacobian lens, whose directions the experiments edit. Repeat its "
            "`forelens run` command with --lens jacobian, or with a file from `forelens fit "
            "jacobian`; its thoughts are kept."
        )
    name = JACOBIAN if JACOBIAN in lenses else next(iter(lenses))
    last = chosen[name]["foresight"]
    first = min(manifest.model.blocks // 3, last)
    band = [layer for layer in sorted(lenses[name].layers) if first <= layer <= last]
    fresh = Design(name, band, chosen[LOGIT]["foresight"], len(run.scorecard.split))
    run.fix_settings(vars(fresh), constants)
    design = Design(**{field: run.settings[field] for field in vars(fresh)})
    run.start_workers([design.lens])
    return design


def state_norms(model: Model, texts: Sequence[Sequence[int]], layers: Iterable[int]) -> list[float]:
    """Each layer's median norm. A text's first state is an attention sink, and far larger."""
    layers = list(layers)
    positions = [range(min(1, len(ids) - 1), len(ids)) for ids in texts]
    states = all_states(model, texts, positions, layers)
    return [states[layer].float().norm(dim=-1).median().item() for layer in layers]


def random_direction(seed: int, width: int) -> Tensor:
    """A seeded unit vector."""
    drawn = torch.from_numpy(stream("direction", seed).standard_normal(width, "float32"))
    return drawn / drawn.norm()


def question_span(chat: Chat, question: Question, thinking: bool) -> range:
    """The positions of the question's own text in its prompt, without the template's."""
    prompt = chat.prompt_ids(question, thinking)
    other = chat.prompt_ids(replace(question, text="§"), thinking)

    def alike(first: Iterable[int], second: Iterable[int]) -> int:
        pairs = enumerate(zip(first, second, strict=False))
        return next((index for index, (one, two) in pairs if one != two), 0)

    return range(alike(prompt, other), len(prompt) - alike(reversed(prompt), reversed(other)))
