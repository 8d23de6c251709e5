"""What a run folder still lacks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from forelens.records import Trace, TraceKey
from forelens.runs.folder import RunFolder
from forelens.runs.positions import eligible_positions
from forelens.runs.shards import TRACE_KEY, Shards
from forelens.runs.tables import to_records

SHARD_TOKENS = 16384


class ReadingShard(NamedTuple):
    traces: list[Trace]
    lenses: tuple[str, ...]


def stored_keys(shards: Shards, columns: Sequence[str]) -> set[tuple]:
    """The distinct values that these columns hold together."""
    keys: set[tuple] = set()
    for table in shards.tables(columns):
        distinct = table.group_by(columns).aggregate([])
        keys.update(zip(*(distinct[name].to_pylist() for name in columns), strict=True))
    return keys


def stored_traces(folder: RunFolder) -> set[TraceKey]:
    return stored_keys(folder.traces, TRACE_KEY)


def drop_orphans(folder: RunFolder) -> None:
    """Forget the readings of traces that were lost, which may come out otherwise when redone."""
    if orphans := stored_keys(folder.readings, TRACE_KEY) - stored_traces(folder):
        folder.readings.drop(orphans)


def missing_readings(
    folder: RunFolder, lenses: Sequence[str], reach: int
) -> Iterator[ReadingShard]:
    """The traces that some lens has not read.

    Shards are cut from all the traces in a fixed order, so a resumed run batches them as an
    unbroken one does, and rounds alike.
    """
    done = stored_keys(folder.readings, [*TRACE_KEY, "lens"])
    for traces in _runs_of_tokens(folder.traces.read()):
        lacking = defaultdict(list)
        for trace in traces:
            names = tuple(name for name in lenses if (*trace.key, name) not in done)
            if names and eligible_positions(trace, reach):
                lacking[names].append(trace)
        yield from (ReadingShard(some, names) for names, some in lacking.items())


def _runs_of_tokens(table: pa.Table | None) -> Iterator[list[Trace]]:
    if table is None:
        return
    table = table.sort_by([("question_id", "ascending"), ("sample", "ascending")])
    start = tokens = 0
    for end, length in enumerate(table["thought_end"].to_pylist(), 1):
        tokens += length
        if tokens >= SHARD_TOKENS or end == len(table):
            yield to_records(table[start:end], Trace)
            start, tokens = end, 0
