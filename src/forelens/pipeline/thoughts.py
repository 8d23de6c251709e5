"""Have the workers think, and store the thoughts as they come: for a run, or to train a lens."""

import math
from collections.abc import Iterator, Sequence, Set
from functools import partial

from forelens.records import Question, TraceKey
from forelens.settings import Study
from forelens.store.folder import RunFolder
from forelens.store.tables import TRACE_KEY, TRACES, to_table
from forelens.store.updates import Begun, UnfinishedTexts, Update, store
from forelens.traces.generating import think
from forelens.workers.pool import Pool, Worker

# Enough traces that a batch stays full for most of a shard, and few enough to hold in memory.
THINKING_SHARD = 4096


def store_thoughts(
    folder: RunFolder,
    pool: Pool[Worker],
    study: Study,
    wanted: Sequence[tuple[Question, int]],
    done: int,
) -> None:
    """`wanted` has each missing thought's question and sample. `done` others are stored."""
    if not wanted:
        return
    size = min(THINKING_SHARD, math.ceil(len(wanted) / pool.size))
    shards = (wanted[start : start + size] for start in range(0, len(wanted), size))
    due = {(question.id, sample) for question, sample in wanted}
    texts = UnfinishedTexts(folder.unfinished("traces"), len(wanted), study.max_new_tokens or 0)
    updates = pool.map(partial(_think, study, due, texts.begun), shards)
    store("Thinking", folder.traces, TRACE_KEY, due, updates, done=done, texts=texts)


def _think(
    study: Study,
    due: Set[TraceKey],
    begun: Begun,
    worker: Worker,
    shard: Sequence[tuple[Question, int]],
) -> Iterator[Update]:
    # A worker that died may have done some of it.
    wanted = [(question, sample) for question, sample in shard if (question.id, sample) in due]
    for written, traces in think(worker.model, study, wanted, begun):
        ended = [key for key, text in written.items() if text.ended]
        yield Update(to_table(traces, TRACES) if traces else None, written, ended)
