"""`forelens run`: questions, traces, readings, scores, report."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from forelens.errors import SettingsError
from forelens.lenses.reading import read_traces
from forelens.lenses.resolving import resolve_lenses
from forelens.models.loading import model_name
from forelens.names import OUTPUT
from forelens.pipeline.planning import Plan, plan_run
from forelens.pipeline.reporting import score_and_report
from forelens.pipeline.workers import Worker, chat_for, describe, library_versions, start_workers
from forelens.progress import progress_bar
from forelens.records import Question, Trace
from forelens.report import Results
from forelens.runs import tables
from forelens.runs.continuing import joined_manifest
from forelens.runs.folder import RunFolder
from forelens.runs.manifest import Manifest
from forelens.runs.missing import ReadingShard, drop_orphans, missing_readings
from forelens.runs.pools import Pool
from forelens.runs.positions import read_positions
from forelens.study import Study
from forelens.traces.thinking import think

# Enough traces that a batch stays full for most of a shard, and few enough to hold in memory.
THINKING_SHARD = 4096


def run(
    study: Study | None = None,
    out: str | Path | None = None,
    *,
    lenses: Sequence[Any] = (),
    model: Any = None,
    tokenizer: Any = None,
) -> Results:
    """Run `study` in the folder `out`, doing only what is missing there.

    `lenses` are read as well as the study's. `model` is a model that is already loaded, to use in
    place of `study.model`.
    """
    study = study or Study()
    if not isinstance(study, Study):
        raise SettingsError(
            f'run takes a Study, such as Study(questions="quiz.csv"), not {study!r:.80}.'
        )
    model = study.model if model is None else model
    study = replace(study, model=model_name(model))
    folder = RunFolder(out or default_folder(study))
    with folder.writing():
        requested = resolve_lenses([*study.lenses, *Study(lenses=lenses).lenses], study.model)
        chat = chat_for(study, model, tokenizer)
        plan = plan_run(folder, study, chat, requested)
        with start_workers(plan.study, model, chat, plan.lenses) as pool:
            manifest = _manifest(plan, pool)
            folder.write_manifest(manifest)
            folder.write_questions(plan.questions)
            folder.write_vocabulary(chat.vocabulary)
            drop_orphans(folder)
            _store_traces(folder, pool, plan)
            _store_readings(folder, pool, manifest)
        return score_and_report(folder, manifest.study)


def default_folder(study: Study) -> Path:
    sources = (study.questions, *study.traces[:1], study.preset)
    parts = [Path(study.model).name, *(Path(source).stem for source in sources if source)]
    return Path("runs", "-".join(parts))


def _manifest(plan: Plan, pool: Pool[Worker]) -> Manifest:
    model, lenses = describe(pool)
    manifest = Manifest(plan.study, model, lenses, library_versions(), plan.notes)
    if plan.earlier is not None:
        manifest = joined_manifest(plan.earlier, manifest)
    names = [lens.name for lens in manifest.lenses]
    return replace(manifest, study=replace(plan.study, lenses=names, dtype=model.dtype))


def _store_traces(folder: RunFolder, pool: Pool[Worker], plan: Plan) -> None:
    wanted = plan.to_think
    size = max(1, min(THINKING_SHARD, math.ceil(len(wanted) / pool.size)))
    shards = (wanted[start : start + size] for start in range(0, len(wanted), size))
    due = {(question.id, sample) for question, sample in wanted}
    total = len(plan.questions) * plan.study.samples if wanted else 0
    with (
        folder.traces.appending() as append,
        progress_bar("Thinking", total, total - len(due)) as advance,
    ):
        append(tables.to_table(plan.imported, tables.TRACES))
        for traces in pool.map(partial(_think, plan.study), shards):
            new = [trace for trace in traces if trace.key in due]
            due.difference_update(trace.key for trace in new)
            append(tables.to_table(new, tables.TRACES) if new else None)
            advance(len(new))


def _store_readings(folder: RunFolder, pool: Pool[Worker], manifest: Manifest) -> None:
    names = [*(lens.name for lens in manifest.lenses), OUTPUT]
    missing = partial(missing_readings, folder, names, manifest.study.reach)
    total = sum(len(shard.traces) for shard in missing())
    with folder.readings.appending() as append, progress_bar("Reading", total) as advance:
        for count, table in pool.map(partial(_read, manifest.study), missing()):
            append(table)
            advance(count)


def _think(
    study: Study, worker: Worker, wanted: Sequence[tuple[Question, int]]
) -> Iterator[list[Trace]]:
    return think(worker.model, study, wanted)


def _read(study: Study, worker: Worker, shard: ReadingShard) -> Iterator[tuple[int, pa.Table]]:
    lenses = [worker.lenses[name] for name in shard.lenses]
    positions = [read_positions(trace, study) for trace in shard.traces]
    yield len(shard.traces), read_traces(worker.model, lenses, shard.traces, positions)
