"""The future lens: an affine map of a layer's unit-length state, trained to rank later words.

It shows what a linear readout can find, and says nothing of what the model uses. A fit has three
stages, each of which resumes: the model thinks, the thoughts' states are stored, and a map is
trained for each layer and for the `text` baseline.
"""

import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from forelens.console import progress_bar
from forelens.errors import InputError
from forelens.lenses.foresight_map import (
    LEAST_MASS,
    LENS_DECAY,
    TEXT_DECAY,
    Labels,
    MapTrainer,
    expected_targets,
)
from forelens.lenses.leakage import PromptDigests
from forelens.lenses.lens import FittedLens, LogitLens, by_layer
from forelens.lenses.reading import all_states, read_states, top_tokens
from forelens.lenses.text_baseline import TextBaseline, text_features
from forelens.records import FUTURE, TEXT_LAYER, Question, Trace
from forelens.scoring.held_out import HeldOutThoughts
from forelens.scoring.words import words_of
from forelens.seeds import digest
from forelens.settings import FIRST_POSITION, FORESIGHT_LAGS, Layers, layers_among
from forelens.store.resume import stored_keys
from forelens.store.tables import Shards
from forelens.store.updates import Update, store
from forelens.wording import figure

if TYPE_CHECKING:
    from forelens.pipeline.fit import Fit
    from forelens.workers.pool import Worker

DEFAULT_LAYERS = 8
HELD_OUT_SHARE, MOST_HELD_OUT = 1 / 8, 256
# Neighbouring positions have nearly the same targets.
STRIDE = 2
# Training positions have at least this much of the thought after them.
LEAST_REACH = 12
SHARD_THOUGHTS = 128


@dataclass(eq=False)
class FutureLens(FittedLens):
    """The future lens, (h / ‖h‖) · Wᵀ + b."""

    biases: Mapping[int, Tensor] = field(default_factory=dict, repr=False)
    trained_on: PromptDigests = field(default=PromptDigests(frozenset()), repr=False)
    kind = FUTURE
    stored_dtype = torch.float16

    def transport(self, states: Tensor, layer: int) -> Tensor:
        unit = functional.normalize(states, dim=-1)
        return super().transport(unit, layer) + self.biases[layer].to(states)

    @classmethod
    def fit(cls, fit: "Fit", **options: Any) -> Self:
        layers = options.pop("layers")
        wanted = fit.plan_thoughts(**options)
        fit.start()
        questions, layers = wanted.questions, _layers(layers, fit.blocks)
        maps = _train_maps(fit, layers, questions, fit.thoughts(wanted))
        text = maps.pop(TEXT_LAYER)
        lifts = {layer: each.lift for layer, each in maps.items()}
        fit.provenance |= {
            "held_out_lifts": list(lifts.values()),
            "held_out_text_lift": text.lift,
            "best_layer": max(reversed(lifts), key=lambda at: lifts[at] or 0),
        }
        return cls(
            {layer: each.matrix for layer, each in maps.items()},
            fit.provenance,
            biases={layer: each.bias for layer, each in maps.items()},
            trained_on=PromptDigests(frozenset(PromptDigests.of(q.text) for q in questions)),
            baseline=TextBaseline(text.matrix, text.bias),
        )

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], provenance: dict[str, Any]) -> Self:
        return cls(
            by_layer(tensors, "matrix"),
            provenance,
            biases=by_layer(tensors, "bias"),
            trained_on=PromptDigests(frozenset(tensors["prompt_digests"].tolist())),
            baseline=TextBaseline(tensors["text.matrix"], tensors["text.bias"]),
        )

    def to_tensors(self) -> dict[str, Tensor]:
        assert self.baseline is not None
        return (
            super().to_tensors()
            | {f"bias.{layer}": bias for layer, bias in self.biases.items()}
            | {"text.matrix": self.baseline.matrix, "text.bias": self.baseline.bias}
            | {"prompt_digests": torch.tensor(sorted(self.trained_on.digests), dtype=torch.long)}
        )

    def summary(self) -> list[str]:
        made = self.provenance
        lifts = zip(self.layers, made["held_out_lifts"], strict=True)
        return [
            f"From {made['tokens']:,} tokens of {made['thoughts']:,} thoughts; "
            f"{made['short_thoughts']:,} others were too short. Foresight lift on "
            f"{made['held_out_thoughts']:,} more, which were held out:",
            *(f"layer {layer:<4} {figure(lift)}" for layer, lift in lifts),
            f"text alone {figure(made['held_out_text_lift'])}",
        ]


class _Map(NamedTuple):
    """What is trained for one layer, or for the text."""

    layer: int
    matrix: Tensor
    bias: Tensor
    lift: float | None
    """On the held-out thoughts, if they give one."""


def _layers(wanted: Layers | None, blocks: int) -> list[int]:
    """By default a few, spread from a third of the way up."""
    spread = np.linspace(blocks // 3, blocks - 2, DEFAULT_LAYERS).round().clip(max=blocks - 2)
    return layers_among(
        range(blocks - 1), spread.astype(int).tolist() if wanted is None else wanted
    )


def _positions(trace: Trace) -> range:
    # Starting at either parity keeps a template's fixed phrases from hiding half of their tokens.
    first = max(trace.thought_start, FIRST_POSITION) + trace.thought_end % STRIDE
    return range(first, trace.thought_end - LEAST_REACH, STRIDE)


def _train_maps(
    fit: "Fit", layers: list[int], questions: Sequence[Question], traces: Sequence[Trace]
) -> dict[int, _Map]:
    held_out, training = _held_out(questions, [trace for trace in traces if _positions(trace)])
    fit.provenance |= {
        "n_prompts": len({trace.question_id for trace in training}),
        "thoughts": len(training),
        "held_out_thoughts": len(held_out),
        "short_thoughts": len(traces) - len(training) - len(held_out),
        "tokens": sum(trace.thought_end - trace.thought_start for trace in training),
    }
    made_from, stored = digest([trace.ids for trace in traces]), fit.checkpoint.stored
    rows = stored["maps"] if stored.get("made_from") == made_from else []
    done, wanted = {row[0]: _Map(*row) for row in rows}, [*layers, TEXT_LAYER]
    if missing := [layer for layer in wanted if layer not in done]:
        examples = _stored_examples(fit, made_from, missing, training)
        thoughts = HeldOutThoughts(held_out, words_of(fit.chat.vocabulary))
        work = partial(_train, _labels(examples), _word_counts(fit, training), thoughts)
        with progress_bar("Training", len(wanted), len(wanted) - len(missing)) as advance:
            lens_layers = [layer for layer in missing if layer != TEXT_LAYER]
            states = dict(fit.pool.map(partial(_held_out_states, thoughts), [lens_layers]))
            tasks = (
                (at, training if at == TEXT_LAYER else _column(examples, str(at)), states.get(at))
                for at in missing
            )
            for found in fit.pool.map(work, tasks):
                advance(found.layer not in done)
                done[found.layer] = found
                contents = {"maps": list(map(list, done.values())), "made_from": made_from}
                fit.checkpoint.save(contents, fit.provenance, now=True)
    shutil.rmtree(fit.work_folder / "states", ignore_errors=True)
    return {layer: done[layer] for layer in wanted}


def _held_out(
    questions: Sequence[Question], traces: Sequence[Trace]
) -> tuple[list[Trace], list[Trace]]:
    """Those held out and those to train on. No prompt is in both."""
    prompt_of = {question.id: PromptDigests.of(question.text) for question in questions}
    prompts = sorted({prompt_of[trace.question_id] for trace in traces})
    if len(prompts) < 2:
        raise InputError(
            f"A future lens needs thoughts of over {FIRST_POSITION + LEAST_REACH} tokens to two "
            "questions or more, as some are held out. Give more questions, or longer thoughts."
        )
    held = set(prompts[: min(math.ceil(HELD_OUT_SHARE * len(prompts)), MOST_HELD_OUT)])
    return (
        [trace for trace in traces if prompt_of[trace.question_id] in held],
        [trace for trace in traces if prompt_of[trace.question_id] not in held],
    )


def _word_counts(fit: "Fit", traces: Sequence[Trace]) -> Tensor:
    """[token]: in how many thoughts it is the first to write its word."""
    words = words_of(fit.chat.vocabulary)
    counts = np.zeros(len(words.of_token), np.float32)
    for trace in traces:
        ids = np.array(trace.ids[: trace.thought_end])
        ahead = range(FORESIGHT_LAGS.start, len(ids))
        _, written_at = words.first_occurrences(ids).targets(trace.thought_start, ahead, len(ids))
        counts[ids[written_at]] += 1
    return torch.from_numpy(counts)


def _stored_examples(fit: "Fit", made_from: str, layers: list[int], traces: list[Trace]) -> Shards:
    """A row for each thought, with its labels and its unit-length states at these layers."""
    root = fit.work_folder / "states"
    # A fit that has trained some of its layers still has the states of the rest.
    begun, wanted = root.glob(f"{made_from}_*"), set(map(str, layers))
    usable = (folder for folder in begun if wanted <= set(folder.name.split("_")))
    shards = Shards(next(usable, root / "_".join([made_from, *map(str, layers)])))
    stored_layers = [at for at in map(int, shards.path.name.split("_")[1:]) if at != TEXT_LAYER]
    shards.set_aside_torn()
    due = {(number,) for number in range(len(traces))} - stored_keys(shards, ["thought"])
    numbered = [(number, trace) for number, trace in enumerate(traces) if (number,) in due]
    parts = (numbered[at : at + SHARD_THOUGHTS] for at in range(0, len(numbered), SHARD_THOUGHTS))
    updates = fit.pool.map(partial(_examples, stored_layers), parts)
    store("Reading", shards, ["thought"], due, updates, done=len(traces) - len(due))
    return shards


def _examples(
    layers: list[int], worker: "Worker", thoughts: list[tuple[int, Trace]]
) -> Iterator[Update]:
    model, last = worker.model, worker.model.blocks - 1
    texts = [trace.ids[: trace.thought_end] for _, trace in thoughts]
    positions = [_positions(trace) for _, trace in thoughts]
    read = [range(at.start, len(ids)) for at, ids in zip(positions, texts, strict=True)]
    for group, states in read_states(model, texts, read, [*layers, last]):
        by_text = {at: each.split([len(read[n]) for n in group]) for at, each in states.items()}
        rows = []
        for place, n in enumerate(group):
            labels = expected_targets(model, texts[n], by_text[last][place], positions[n])
            tensors = labels._asdict()
            for layer in layers:
                own = by_text[layer][place][::STRIDE][: len(positions[n])]
                tensors[str(layer)] = functional.normalize(own.float(), dim=-1)
            rows.append({"thought": thoughts[n][0]} | {k: _packed(v) for k, v in tensors.items()})
        yield Update(pa.Table.from_pylist(rows))


def _packed(tensor: Tensor) -> bytes:
    return tensor.half().cpu().numpy().tobytes()


def _column(examples: Shards, name: str) -> np.ndarray:
    """One column's values end to end, in the order of the thoughts however they were stored."""
    cells: dict[int, bytes] = {}
    for table in examples.tables(["thought", name]):
        cells |= zip(*table.to_pydict().values(), strict=True)
    return np.concatenate([np.frombuffer(cells[number], np.float16) for number in sorted(cells)])


def _labels(examples: Shards) -> Labels:
    rows, mass = (torch.from_numpy(_column(examples, name)) for name in Labels._fields)
    if not (mass >= LEAST_MASS).any():
        raise InputError("These thoughts have no new word to foresee. Give other questions.")
    return Labels(rows.view(len(mass), -1), mass)


def _held_out_states(
    thoughts: HeldOutThoughts, worker: "Worker", layers: list[int]
) -> Iterator[tuple[int, Tensor]]:
    """Each layer with its states, all from one pass through the model."""
    if thoughts.texts and layers:
        states = all_states(worker.model, thoughts.texts, thoughts.positions, layers)
        yield from ((layer, each.cpu()) for layer, each in states.items())


def _train(
    labels: Labels,
    counts: Tensor,
    thoughts: HeldOutThoughts,
    worker: "Worker",
    task: tuple[int, np.ndarray | list[Trace], Tensor | None],
) -> Iterator[_Map]:
    """`task` has a layer, its states to train on and those of the held-out `thoughts`.

    For the baseline, it has the thoughts to train on, and no states.
    """
    model, (layer, given, states) = worker.model, task
    if isinstance(given, list):
        inputs = torch.cat([text_features(model, t.ids, _positions(t)).half().cpu() for t in given])
        decay = TEXT_DECAY
    else:  # An array that Ray has sent is read-only.
        inputs = torch.from_numpy(np.require(given, requirements="W")).view(len(labels.mass), -1)
        decay = LENS_DECAY
    matrix, bias = worker.kept(MapTrainer).train(inputs, labels, counts[: model.head.tokens], decay)
    # The final norm forgets the scale, so one is chosen that suits float16.
    scale = 1 / matrix.abs().max().clamp(min=1e-30)
    matrix, bias = (matrix * scale).half(), bias * scale

    lift = None
    if thoughts.texts:
        if states is None:
            moved = TextBaseline(matrix, bias).states(model, thoughts.texts, thoughts.positions)
        else:
            lens = FutureLens({layer: matrix}, biases={layer: bias})
            moved = lens.transport(states.to(bias), layer)
        lift = thoughts.lift(top_tokens(model, [LogitLens([layer])], {layer: moved}).words)
    yield _Map(layer, matrix.cpu(), bias.cpu(), lift)
