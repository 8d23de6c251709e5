"""Stop a command at a chosen moment, and compare what commands leave behind."""

import contextlib
import multiprocessing
import os
import sys
from collections import Counter
from importlib import import_module
from pathlib import Path
from unittest import mock

import pandas as pd
import torch

from forelens.cli import main
from forelens.store.folder import RunFolder
from tests.support.command import Outcome, forelens
from tests.support.instruments import build_instruments, fit_and_run

_SLOW_IMPORTS = [
    "pytest",
    "forelens.cli",
    "forelens.report.results",
    "forelens.report.page",
    "forelens.report.terminal",
    "pyarrow.dataset",
    *(f"forelens.pipeline.{name}" for name in ("study", "fit", "experiment")),
    *(f"forelens.experiments.{name}" for name in ("steering", "thinking")),
    "transformers.models.qwen3.modeling_qwen3",
]
# Children are forked from a process that has made those imports, and has started no threads.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(_SLOW_IMPORTS)
_ON_CPU = ("--device", "cpu")
_SMALL_STEPS = {
    "forelens.store.tables.FLUSH_SECONDS": 0,
    "forelens.store.updates.SAVE_SECONDS": 0,
    "forelens.traces.generating.REPORT_SECONDS": 0,
    "forelens.pipeline.plan.SHARD_TOKENS": 150,
    "forelens.pipeline.thoughts.THINKING_SHARD": 4,
    "forelens.pipeline.experiment.MOST_ROWS": {"cpu": 2},
    "forelens.pipeline.fit.LONGEST_WAIT_SECONDS": 0,
    "forelens.pipeline.fit.SAVE_SECONDS": 0,
    "forelens.report.page.study_charts": lambda *_: [],
    "forelens.report.page.export_charts": lambda *_: {},
}


@contextlib.contextmanager
def in_small_steps():
    """Make a tiny study pass through many shards and checkpoints, on one thread, with no charts."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        for name, value in _SMALL_STEPS.items():
            stack.enter_context(mock.patch(name, value))
        yield


def tiny_study(model, out, *flags):
    """The arguments of a run that takes a fraction of a second. Later flags win."""
    sizes = ["--limit", 8, "--max-new-tokens", 28, "--positions", 3, "--horizons", "1,8"]
    return ["run", "--model", model, "--out", out, "--lens", "logit", *_ON_CPU, *sizes, *flags]


def tiny_fit(kind, model, corpus, out, *flags):
    files = ["--model", model, "--corpus", corpus, "--out", out]
    return ["fit", kind, *files, *_ON_CPU, "--prompts", 4, *flags]


def tiny_experiment(command, run, *flags):
    """`command` is steer or thinking, and `run` a copy of `planner_run`."""
    forced = ["--removals"] if command == "thinking" else []
    return [command, run, *_ON_CPU, "--limit", 2, *forced, *flags]


def planner_run(folder):
    """A finished run of a model on which every experiment has trials."""
    flags = ("--limit", 8, "--max-new-tokens", 40, "--horizons", "1,8", *_ON_CPU)
    return fit_and_run(build_instruments(folder), "planner", folder / "run", *flags)


def write_corpus(path, start=0):
    path.write_text(" ".join(f"What is {n} times {n % 7}?" for n in range(start, start + 800)))
    return path


def succeed(*arguments):
    outcome = forelens(*arguments)
    assert outcome.status == 0, outcome.err
    return outcome


@contextlib.contextmanager
def counting_calls(places, on_call=lambda place, number: None):
    """Count the calls to each place, which is part of a "file:function", such as "scoring/"."""
    for name in _SLOW_IMPORTS:  # Importing makes calls too, which a child would not repeat.
        import_module(name)
    counts, places_of = Counter(), {}

    def trace(frame, event, argument):
        code = frame.f_code
        if code not in places_of:
            where = f"{code.co_filename}:{code.co_name}"
            places_of[code] = [place for place in places if f"/forelens/{place}" in where]
        for place in places_of[code]:
            counts[place] += 1
            on_call(place, counts[place])

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield counts
    finally:
        sys.settrace(before)


def stopped(arguments, signal, place, call, log, settings=None):
    """Run a command in a process that sends itself `signal` at that call to `place`."""
    process = _PROCESSES.Process(
        target=_run_until, args=(arguments, signal, place, call, log, settings or {})
    )
    process.start()
    process.join()
    return Outcome(process.exitcode, "", log.read_text())


def _run_until(arguments, signal, place, call, log, settings):
    def on_call(_, number):
        if number == call:
            os.kill(os.getpid(), signal)

    sys.argv = ["forelens", *map(str, arguments)]
    with log.open("w") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    with in_small_steps(), contextlib.ExitStack() as stack:
        for name, value in settings.items():
            stack.enter_context(mock.patch(name, value))
        with counting_calls([place], on_call):
            main()


def stored_rows(shards):
    return sum(table.num_rows for table in shards.tables())


def assert_same_run(ours, theirs, *, batched_alike=True):
    """Other batches round otherwise, even in fp32: then floats need only be close."""
    assert not Path(ours, "unfinished").exists()
    ours, theirs = _tables(RunFolder(ours)), _tables(RunFolder(theirs))
    assert ours.keys() == theirs.keys()
    for name, table in ours.items():
        closeness = {"check_exact": True} if batched_alike else {"atol": 1e-4}
        pd.testing.assert_frame_equal(table, theirs[name], obj=name, **closeness)


def _tables(folder):
    tables = {file.name: pd.read_csv(file) for file in folder.path.glob("*.csv")}
    assert "scores.csv" in tables
    for shards in folder.all_shards():
        # As a user would read it, so that no leftover of a crash is overlooked.
        table = pd.read_parquet(shards.path)
        keys = [name for name in table if table[name].dtype.kind in "ib" or _is_text(table[name])]
        table = table.sort_values(keys, ignore_index=True)
        if "top_logits" in table:
            table = table.explode(["top_ids", "top_logits"]).astype({"top_logits": float})
        tables[shards.path.name] = table
    return tables


def _is_text(column):
    return pd.api.types.infer_dtype(column) == "string"


def snapshot(folder):
    """Every file's bytes. Locks hold nothing."""
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {file: file.read_bytes() for file in files if not file.name.endswith(".lock")}
