"""Read traces through lenses: one teacher-forced pass, reduced to top tokens on the device."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from forelens.lenses.interface import Lens, LogitLens, transported
from forelens.models.decoding import read_states
from forelens.models.memory import fitting_count
from forelens.models.model import Model
from forelens.records import Trace
from forelens.runs.tables import READINGS
from forelens.study import TOP_K


def output_baseline(model: Model) -> Lens:
    """The model's own next-token ranking: the logit lens at the last block."""
    return LogitLens([model.blocks - 1], name="output")


def read_traces(
    model: Model,
    lenses: Sequence[Lens],
    traces: Sequence[Trace],
    positions: Sequence[Sequence[int]],
) -> pa.Table:
    """A row of `READINGS` for each trace's positions, each lens and each of its layers."""
    groups = read_in_groups(model, lenses, traces, positions)
    return pa.concat_tables([READINGS.empty_table(), *groups])


def read_in_groups(
    model: Model,
    lenses: Sequence[Lens],
    traces: Sequence[Trace],
    positions: Sequence[Sequence[int]],
) -> Iterator[pa.Table]:
    """`read_traces` a few traces at a time. Those with no position are left out."""
    read = [trace for trace, at in zip(traces, positions, strict=True) if len(at)]
    places = [at for at in positions if len(at)]
    layers = sorted({layer for lens in lenses for layer in lens.layers})
    for group, states in read_states(model, [trace.ids for trace in read], places, layers):
        some, their = read[group.start : group.stop], places[group.start : group.stop]
        yield readings_table(some, their, lenses, *top_tokens(model, lenses, states))


@torch.no_grad()
def top_tokens(
    model: Model, lenses: Sequence[Lens], states: Mapping[int, Tensor]
) -> tuple[np.ndarray, np.ndarray]:
    """Logits and ids [(lens, layer, position), 10], best first."""
    tops = [model.head.top(rows, TOP_K) for rows in _gathered(model, lenses, states)]
    logits, ids = (torch.cat(part) for part in zip(*tops, strict=True))
    return logits.cpu().numpy(), ids.int().cpu().numpy()


@torch.no_grad()
def word_ranks(
    model: Model,
    lenses: Sequence[Lens],
    states: Mapping[int, Tensor],
    words: Sequence[Sequence[int]],
) -> np.ndarray:
    """[(lens, layer, position), word]: the rank, from 1, of the best of each word's tokens."""
    head, spellings = model.head, max(map(len, words))
    tokens = torch.tensor([[*word, *[word[0]] * (spellings - len(word))] for word in words])
    ranks = [
        head.ranks(head.normalise(rows), tokens.expand(len(rows), -1, -1))[0]
        for joined in _gathered(model, lenses, states)
        for rows in joined.split(1024)
    ]
    return torch.cat(ranks).cpu().numpy()


def _gathered(
    model: Model, lenses: Sequence[Lens], states: Mapping[int, Tensor]
) -> Iterator[Tensor]:
    """Transported states, joined across layers until they fill the head's products."""
    enough = fitting_count(
        model.head.device, 16 * model.width, 1920 if model.head.weight.is_cpu else 16384
    )
    waiting: list[Tensor] = []
    for lens in lenses:
        for layer in lens.layers:
            waiting.append(transported(lens, states[layer].to(model.head.device), layer))
            if len(waiting) * len(waiting[0]) >= enough:
                yield torch.cat(waiting)
                waiting.clear()
    if waiting:
        yield torch.cat(waiting)


def readings_table(
    traces: Sequence[Trace],
    positions: Sequence[Sequence[int]],
    lenses: Sequence[Lens],
    logits: np.ndarray,
    ids: np.ndarray,
) -> pa.Table:
    names, layers = zip(*((lens.name, at) for lens in lenses for at in lens.layers), strict=True)
    places = np.concatenate([np.asarray(each) for each in positions])
    trace = np.tile(np.repeat(np.arange(len(traces)), [len(at) for at in positions]), len(names))
    readout = np.repeat(np.arange(len(names)), len(places))
    offsets = np.arange(len(ids) + 1, dtype=np.int32) * ids.shape[1]
    columns = {
        "question_id": pa.array([each.question_id for each in traces]).take(trace),
        "sample": np.array([each.sample for each in traces])[trace],
        "position": np.tile(places, len(names)),
        "lens": pa.array(names).take(readout),
        "layer": np.array(layers)[readout],
        "top_ids": pa.ListArray.from_arrays(offsets, ids.ravel()),
        "top_logits": pa.ListArray.from_arrays(offsets, logits.ravel()),
    }
    return pa.table(columns, READINGS)
