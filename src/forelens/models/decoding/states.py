"""The residual stream of given texts, by teacher forcing. Common prefixes are computed once."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from forelens.models.decoding.cache import Demand, Feed, Hooks, Prefix
from forelens.models.decoding.choosing import CachePlan, cache_plan
from forelens.models.decoding.paged_cache import in_steps
from forelens.models.memory import streaming_smaller
from forelens.models.model import Model

States = dict[int, Tensor]
"""By layer: [position, width], for some texts' positions end to end."""

# A group of texts fills about this many steps, so that few steps are short.
GROUP_STEPS = 4


def read_states(
    model: Model,
    texts: Sequence[Sequence[int]],
    positions: Sequence[Sequence[int]],
    layers: Sequence[int],
) -> Iterator[tuple[range, States]]:
    """Yield the indices of a few consecutive texts at a time, with their states.

    Every text has at least one position.
    """
    plan, done = cache_plan(model), 0
    needed = [tuple(ids[: max(at) + 1]) for ids, at in zip(texts, positions, strict=True)]

    def in_groups(tokens: int) -> Iterator[tuple[range, States]]:
        nonlocal done
        paged = plan.layout is not None
        if paged:  # Two groups are in the cache at once.
            tokens = min(GROUP_STEPS * tokens, plan.affordable_tokens(model) // 3)
        groups = list(_groups([len(ids) for ids in needed], done, tokens))
        read = _through_pages if paged else _in_padded_batches
        for group, found in zip(
            groups, read(model, plan, needed, positions, groups, layers), strict=True
        ):
            yield group, found
            done = group.stop

    return streaming_smaller(in_groups, model.batch_tokens()) if needed else iter(())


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
        list(cache.add([Prefix(texts[index][:start], [index]) for index, start in starts.items()]))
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

            with model.anatomy.hooked(layers, keep):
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
