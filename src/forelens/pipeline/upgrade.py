"""Give the readings of format version 1 their word lists, and change nothing else in them."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from forelens.console import progress_bar
from forelens.pipeline.plan import ReadingShard, shards_of
from forelens.store.folder import RunFolder
from forelens.store.tables import READING_KEY, READINGS, TRACE_KEY, read_parquet, write_parquet


def add_word_lists(
    folder: RunFolder,
    lenses: Sequence[str],
    reach: int,
    read: Callable[[Iterator[ReadingShard]], Iterable[pa.Table]],
) -> None:
    """`read` reads the stored traces again. Each file is replaced whole, so this can resume."""
    files, traces = folder.readings.lacking("top_words"), folder.traces.read()
    with progress_bar("Listing", len(files)) as advance:
        for file in files:
            old = read_parquet(file)
            held = old.group_by([*TRACE_KEY, "lens"]).aggregate([]).to_pylist()
            wanted = {(row["question_id"], row["sample"], row["lens"]) for row in held}
            shards = shards_of(traces, lenses, wanted.__contains__, reach)
            write_parquet(file, _with_lists(old, list(read(shards))))
            advance(1)


def _with_lists(old: pa.Table, fresh: list[pa.Table]) -> pa.Table:
    """A row that the run has no use for gets no list."""
    new = pa.concat_tables([READINGS.empty_table(), *fresh])
    rows = new.select(READING_KEY).to_pandas().assign(row=np.arange(len(new)))
    matched = old.select(READING_KEY).to_pandas().merge(rows.drop_duplicates(READING_KEY), "left")
    lists = new["top_words"].take(pa.array(matched["row"], pa.int64()))
    return old.append_column("top_words", lists)
