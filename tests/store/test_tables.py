"""However rows are cut into shards, each comes back once."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forelens.errors import RunError
from forelens.pipeline.plan import missing_readings
from forelens.records import Trace
from forelens.store import tables as tables_module
from forelens.store.folder import RunFolder
from forelens.store.resume import drop_orphans, stored_trace_keys
from forelens.store.tables import TRACES, Shards, to_table

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
names = st.sampled_from(["007", "7", "NA", "", "é/…", "\0"]) | st.text(max_size=3)
keys = st.lists(st.tuples(names, st.integers(0, 2)), unique=True, max_size=12)
LENSES = ("logit", "mine")


def trace(key):
    return Trace(*key, "kind", (1,) * 20, (2**31 - 1,) * 40, 20, 60, None, "length")


def traces_table(keys):
    return to_table(map(trace, keys), TRACES)


def readings_table(rows):
    return pa.table(
        [[key[0] for key, _ in rows], [key[1] for key, _ in rows], [lens for _, lens in rows]],
        pa.schema({"question_id": pa.string(), "sample": pa.int32(), "lens": pa.string()}),
    )


def scatter(data, shards, rows, table):
    """Write `rows` in any order, over any number of starts, flushing at any moments."""
    rows = data.draw(st.permutations(rows))
    while rows:
        with shards.appending() as appender:
            for _ in range(data.draw(st.integers(1, 3))):
                taken = data.draw(st.integers(1, 4))
                seconds = data.draw(st.sampled_from([0, float("inf")]))
                with mock.patch.object(tables_module, "FLUSH_SECONDS", seconds):
                    appender.append(table(rows[:taken]))
                rows = rows[taken:]


@seeded
@given(keys, st.data())
def test_traces_merge_alike_however_they_were_written(keys, data):
    with TemporaryDirectory() as path:
        folder = RunFolder(path)
        scatter(data, folder.traces, keys, traces_table)
        assert folder.read_traces() == [trace(key) for key in sorted(keys)]
        assert stored_trace_keys(folder) == set(keys)


@seeded
@given(keys, st.data())
def test_stored_and_missing_readings_make_up_the_whole(keys, data):
    every = [(key, lens) for key in keys for lens in LENSES]
    done = [row for row in every if data.draw(st.booleans())]
    lost = {key for key in keys if data.draw(st.booleans())}
    with TemporaryDirectory() as path, mock.patch("forelens.pipeline.plan.SHARD_TOKENS", 150):
        folder = RunFolder(path)
        scatter(data, folder.traces, [key for key in keys if key not in lost], traces_table)
        scatter(data, folder.readings, done, readings_table)
        drop_orphans(folder, LENSES)
        scatter(data, folder.traces, sorted(lost), traces_table)

        rows = [row for table in folder.readings.tables() for row in table.to_pylist()]
        stored = [((row["question_id"], row["sample"]), row["lens"]) for row in rows]
        shards = missing_readings(folder, LENSES, 24, lambda _: True)
        missing = [(t.key, lens) for each in shards for t in each.traces for lens in each.lenses]
    assert sorted(stored) == sorted(row for row in done if row[0] not in lost)
    assert sorted(stored + missing) == sorted(every)


@seeded
@given(st.floats(0, 1, exclude_max=True), st.sampled_from(["cut", "zeros", "hole"]))
def test_a_torn_shard_is_never_misread(share, damage):
    tables = [traces_table((name, sample) for sample in range(50)) for name in "ab"]
    with TemporaryDirectory() as path:
        shards = Shards(Path(path))
        for table in tables:
            with shards.appending() as appender:
                appender.append(table)
        file = shards.files()[0]
        whole = file.read_bytes()
        at = int(share * len(whole))
        rest = {"cut": b"", "zeros": bytes(len(whole)), "hole": bytes(512) + whole[at + 512 :]}
        file.write_bytes((whole[:at] + rest[damage])[: len(whole)])
        shards.set_aside_torn()
        assert list(shards.tables()) in (tables, tables[1:])


def test_a_torn_shard_is_named(tmp_path):
    (tmp_path / "part-000001.parquet").write_bytes(b"PAR1")
    with pytest.raises(RunError, match=r"part-000001\.parquet is damaged"):
        Shards(tmp_path).read()


def test_a_stray_copy_does_not_count(tmp_path):
    shards = Shards(tmp_path)
    for name in "ab":
        with shards.appending() as appender:
            appender.append(traces_table([(name, 0)]))
        shutil.copy(shards.files()[0], tmp_path / "part-000001 (1).parquet")
    assert shards.read()["question_id"].to_pylist() == ["a", "b"]


def test_finished_work_is_written_while_nothing_else_finishes(tmp_path):
    shards = Shards(tmp_path)
    with mock.patch.object(tables_module, "time") as time:
        time.monotonic.return_value = 0
        with shards.appending() as appender:
            appender.append(traces_table([("a", 0)]))
            assert not shards.files()
            time.monotonic.return_value = 30
            appender.append(None)
            assert shards.read().num_rows == 1
