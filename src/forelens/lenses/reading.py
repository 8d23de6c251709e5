"""Read texts through lenses: teacher-force them, keep the wanted states, and rank the tokens."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from forelens.decoding.cache_plan import CachePlan, plan_cache
from forelens.decoding.kv_cache import Demand, Feed, Hooks, Prefix, in_steps
from forelens.lenses.lens import FittedLens, Lens, LogitLens, transported
from forelens.model.device import rows_that_fit, stream_retrying_smaller
from forelens.model.head import WordList
from forelens.model.model import Model
from forelens.records import OUTPUT, TEXT_LAYER, Trace, text_names
from forelens.scoring.words import words_of
from forelens.settings import TOP_K, TOP_WORDS
from forelens.store.tables import READINGS

States = dict[int, Tensor]
"""By layer: [position, width], for some texts' positions end to end."""

# A group of texts fills about this many steps, so that few steps are short.
GROUP_STEPS = 4

_word_lists: WeakKeyDictionary[Model, WordList] = WeakKeyDictionary()


class Tops(NamedTuple):
    """What readouts rank highest. Each is [(lens, layer, position), rank], best first."""

    logits: np.ndarray
    ids: np.ndarray
    words: np.ndarray


def output_baseline(model: Model) -> Lens:
    """The model's own next-token ranking: the logit lens at the last block."""
    return LogitLens([model.blocks - 1], name=OUTPUT)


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
    baseline_names: Mapping[str, str] | None = None,
) -> Iterator[pa.Table]:
    """`read_traces` a few traces at a time. Those with no position are left out.

    A lens's `text` baseline is read with it, under its entry in `baseline_names`.
    """
    baselines = {e.name: e.baseline for e in lenses if isinstance(e, FittedLens) and e.baseline}
    baseline_names = baseline_names or text_names(baselines)
    read = [trace for trace, at in zip(traces, positions, strict=True) if len(at)]
    places = [at for at in positions if len(at)]
    layers = sorted({layer for lens in lenses for layer in lens.layers})
    for group, states in read_states(model, [trace.ids for trace in read], places, layers):
        some, their = read[group.start : group.stop], places[group.start : group.stop]
        tables = [readings_table(some, their, lenses, top_tokens(model, lenses, states))]
        for lens, baseline in baselines.items():
            as_it_is = [LogitLens([TEXT_LAYER], baseline_names[lens])]
            guessed = {TEXT_LAYER: baseline.states(model, [trace.ids for trace in some], their)}
            tables.append(
                readings_table(some, their, as_it_is, top_tokens(model, as_it_is, guessed))
            )
        yield pa.concat_tables(tables)


@torch.no_grad()
def top_tokens(model: Model, lenses: Sequence[Lens], states: Mapping[int, Tensor]) -> Tops:
    head, wanted, parts = model.head, word_list(model), []
    for rows in gathered(model, lenses, states):
        tokens, words = head.rankings(head.normalise(rows), TOP_K, wanted)
        parts.append((tokens.scores.contiguous(), tokens.ids.int(), words.ids.int()))
    return Tops(*(torch.cat(part).cpu().numpy() for part in zip(*parts, strict=True)))


def word_list(model: Model) -> WordList:
    """What to ask the head for, to get a reading's content words."""
    if model not in _word_lists:
        words, head = words_of(model.chat.vocabulary), model.head
        word_of, listed = (
            torch.tensor(column[: head.tokens]) for column in (words.of_token, words.has_content)
        )
        if not (length := min(TOP_WORDS, len(word_of[listed].unique()))):
            raise model.anatomy.refusal("no token of its vocabulary is a word")
        mask = torch.where(listed, 0, -torch.inf)
        _word_lists[model] = WordList(length, word_of.to(head.device), mask.to(head.device))
    return _word_lists[model]


def gathered(
    model: Model, lenses: Sequence[Lens], states: Mapping[int, Tensor]
) -> Iterator[Tensor]:
    """Transported states, joined across layers until they fill the head's products."""
    enough = rows_that_fit(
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
    tops: Tops,
) -> pa.Table:
    names, layers = zip(*((lens.name, at) for lens in lenses for at in lens.layers), strict=True)
    places = np.concatenate([np.asarray(each) for each in positions])
    trace = np.tile(np.repeat(np.arange(len(traces)), [len(at) for at in positions]), len(names))
    readout = np.repeat(np.arange(len(names)), len(places))
    columns = {
        "question_id": pa.array([each.question_id for each in traces]).take(trace),
        "sample": np.array([each.sample for each in traces])[trace],
        "position": np.tile(places, len(names)),
        "lens": pa.array(names).take(readout),
        "layer": np.array(layers)[readout],
        "top_ids": _lists(tops.ids),
        "top_logits": _lists(tops.logits),
        "top_words": _lists(tops.words),
    }
    return pa.table(columns, READINGS)


def _lists(rows: np.ndarray) -> pa.ListArray:
    offsets = np.arange(len(rows) + 1, dtype=np.int32) * rows.shape[1]
    return pa.ListArray.from_arrays(offsets, rows.ravel())


def read_states(
    model: Model,
    texts: Sequence[Sequence[int]],
    positions: Sequence[Sequence[int]],
    layers: Sequence[int],
) -> Iterator[tuple[range, States]]:
    """Yield the indices of a few consecutive texts at a time, with their states.

    Every text has at least one position.
    """
    plan, done = plan_cache(model), 0
    needed = [tuple(ids[: max(at) + 1]) for ids, at in zip(texts, positions, strict=True)]

    def in_groups(tokens: int) -> Iterator[tuple[range, States]]:
        nonlocal done
        paged = plan.layout is not None
        if paged:  # Two groups are in the cache at once.
            tokens = min(GROUP_STEPS * tokens, plan.affordable_tokens(model) // 3)
        batched = model.anatomy.routes.longest_batched
        lengths = [len(ids) if len(ids) <= batched else tokens for ids in needed]
        groups = list(_groups(lengths, done, tokens))
        read = _through_pages if paged else _in_padded_batches
        for group, found in zip(
            groups, read(model, plan, needed, positions, groups, layers), strict=True
        ):
            yield group, found
            done = group.stop

    return stream_retrying_smaller(in_groups, model.batch_tokens()) if needed else iter(())


def all_states(
    model: Model,
    texts: Sequence[Sequence[int]],
    positions: Sequence[Sequence[int]],
    layers: Sequence[int],
) -> States:
    parts = [found for _, found in read_states(model, texts, positions, layers)]
    return {layer: torch.cat([part.pop(layer) for part in parts]) for layer in layers}


def _groups(lengths: Sequence[int], first: int, tokens: int) -> Iterator[range]:
    """Consecutive texts that take at most `tokens` when padded to their longest, or one text."""
    longest = 0
    for index in range(first, len(lengths)):
        longest = max(longest, lengths[index])
        if index > first and (index + 1 - first) * longest > tokens:
            yield range(first, index)
            first, longest = index, lengths[index]
    yield range(first, len(lengths))


@torch.no_grad()
def _through_pages(
    model: Model,
    plan: CachePlan,
    texts: Sequence[tuple[int, ...]],
    positions: Sequence[Sequence[int]],
    groups: Sequence[range],
    layers: Sequence[int],
) -> Iterator[States]:
    demands = ([Demand(1, 0, 0, len(texts[index])) for index in group] for group in groups)
    cache = plan.paged(model, 2 * max(map(plan.tokens_for, demands)))
    earlier = range(0)
    for group in groups:
        starts = {index: min(positions[index]) for index in group}
        # The group before stays until this one has taken what they have in common.
        prefixes = [Prefix(texts[index][:start], [index]) for index, start in starts.items()]
        with model.anatomy.ending_at(max(layers)):
            list(cache.add(prefixes))
        cache.remove(earlier)
        earlier = group

        wanted = [(index, position) for index in group for position in positions[index]]
        found = {
            layer: torch.empty(
                len(wanted),
                model.width,
                dtype=model.dtype,
                device=model.anatomy.block_devices[layer],
            )
            for layer in layers
        }
        feeds = [Feed(index, start, texts[index][start:]) for index, start in starts.items()]
        for step in in_steps(feeds, model.batch_tokens()):
            places = [(f.slot, f.start + n) for f in step for n in range(len(f.tokens))]
            fed = {place: number for number, place in enumerate(places)}
            pairs = [(row, fed[place]) for row, place in enumerate(wanted) if place in fed]
            moves = torch.tensor(pairs, dtype=torch.long, device=model.device).view(-1, 2).T

            def keep(
                layer: int, states: Tensor, found: States = found, moves: Tensor = moves
            ) -> None:
                rows, tokens = moves.to(states.device)
                found[layer][rows] = states[tokens, 0].to(model.dtype)

            with model.anatomy.ending_at(max(layers)), model.anatomy.hooked(layers, keep):
                cache.step(step, Hooks.LIVE)
        yield found


@torch.no_grad()
def _in_padded_batches(
    model: Model,
    _: CachePlan,
    texts: Sequence[tuple[int, ...]],
    positions: Sequence[Sequence[int]],
    groups: Sequence[range],
    layers: Sequence[int],
) -> Iterator[States]:
    for group in groups:
        rows = [row for row, index in enumerate(group) for _ in positions[index]]
        columns = [position for index in group for position in positions[index]]
        found: States = {}

        def keep(layer: int, states: Tensor) -> None:
            found[layer] = states[rows, columns]  # noqa: B023

        with model.anatomy.hooked(layers, keep):
            model.forward(model.padded([texts[index] for index in group]))
        yield found
