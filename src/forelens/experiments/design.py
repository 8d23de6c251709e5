"""What all the trials of one command share. It is settled once, and kept in `run.json`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from forelens.errors import RunError
from forelens.models.chat import Chat
from forelens.models.decoding import all_states
from forelens.models.model import Model
from forelens.records import Question
from forelens.runs.manifest import Manifest
from forelens.scoring.experiments.estimates import JACOBIAN, LOGIT
from forelens.seeds import stream


@dataclass(frozen=True)
class Design:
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


def jacobian_name(manifest: Manifest) -> str:
    """Of several Jacobian lenses, the one that is called so, or else the first."""
    names = [lens.name for lens in manifest.lenses if lens.kind == JACOBIAN]
    if not names:
        raise RunError(
            "This run has no Jacobian lens, whose directions the experiments edit. Repeat its "
            "`forelens run` command with --lens jacobian, or with a file from `forelens fit "
            "jacobian`; its thoughts are kept."
        )
    return JACOBIAN if JACOBIAN in names else names[0]


def design_for(
    manifest: Manifest, chosen_layers: Mapping[str, Mapping[str, int]], questions: int
) -> Design:
    name = jacobian_name(manifest)
    last = chosen_layers[name]["foresight"]
    first = min(manifest.model.blocks // 3, last)
    layers = next(lens.layers for lens in manifest.lenses if lens.name == name)
    band = [layer for layer in sorted(layers) if first <= layer <= last]
    return Design(name, band, chosen_layers[LOGIT]["foresight"], questions)


def state_norms(model: Model, texts: Sequence[Sequence[int]], layers: Iterable[int]) -> list[float]:
    """Each layer's median norm. A text's first state is an attention sink, and far larger."""
    layers = list(layers)
    positions = [range(min(1, len(ids) - 1), len(ids)) for ids in texts]
    states = all_states(model, texts, positions, layers)
    return [states[layer].float().norm(dim=-1).median().item() for layer in layers]


def random_direction(seed: int, width: int) -> Tensor:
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
