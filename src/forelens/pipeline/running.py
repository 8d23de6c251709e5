"""`forelens run`: questions, traces, readings, scores, report."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from forelens.errors import SettingsError
from forelens.lenses.reading import read_in_groups
from forelens.lenses.resolving import resolve_lenses
from forelens.models.loading import model_name
from forelens.names import OUTPUT
from forelens.pipeline.planning import Plan, earlier_run, plan_run, resumed_study
from forelens.pipeline.reporting import score_and_report
from forelens.pipeline.workers import Worker, chat_for, describe, library_versions, start_workers
from forelens.records import Question
from forelens.report import Results
from forelens.runs import tables
from forelens.runs.continuing import joined_manifest
from forelens.runs.folder import RunFolder
from forelens.runs.manifest import Manifest
from forelens.runs.missing import ReadingShard, drop_orphans, missing_readings
from forelens.runs.pools import Pool
from forelens.runs.positions import read_positions
from forelens.runs.shards import TRACE_KEY
from forelens.runs.storing import Begun, UnfinishedTexts, Update, store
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
    if model is not None or study.states("model"):
        name = model_name(study.model if model is None else model)
        study = Study(**study.stated() | {"model": name})  # type: ignore[arg-type]
    folder = RunFolder(out or default_folder(study))
    with folder.writing():
        earlier = earlier_run(folder)
        study = resumed_study(folder, study, earlier)
        model = study.model if model is None else model
        requested = resolve_lenses([*study.lenses, *Study(lenses=lenses).lenses], study.model)
        chat = chat_for(study, model, tokenizer)
        plan = plan_run(folder, study, earlier, chat, requested)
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
    with folder.traces.appending() as appender:
        appender.append(tables.to_table(plan.imported, tables.TRACES))
    wanted, study = plan.to_think, plan.study
    if not wanted:
        return
    size = min(THINKING_SHARD, math.ceil(len(wanted) / pool.size))
    shards = (wanted[start : start + size] for start in range(0, len(wanted), size))
    store(
        "Thinking",
        folder.traces,
        TRACE_KEY,
        {(question.id, sample) for question, sample in wanted},
        lambda begun: pool.map(partial(_think, study, begun), shards),
        done=len(plan.questions) * study.samples - len(wanted),
        texts=UnfinishedTexts(folder.unfinished("traces"), len(wanted), study.max_new_tokens or 0),
    )


def _store_readings(folder: RunFolder, pool: Pool[Worker], manifest: Manifest) -> None:
    names = [*(lens.name for lens in manifest.lenses), OUTPUT]
    missing = partial(missing_readings, folder, names, manifest.study.reach)
    due = {trace.key for shard in missing() for trace in shard.traces}
    work = partial(_read, manifest.study)
    store("Reading", folder.readings, TRACE_KEY, due, lambda _: pool.map(work, missing()))


def _think(
    study: Study, begun: Begun, worker: Worker, wanted: Sequence[tuple[Question, int]]
) -> Iterator[Update]:
    for written, traces in think(worker.model, study, wanted, begun):
        ended = [key for key, text in written.items() if text.ended]
        yield Update(tables.to_table(traces, tables.TRACES) if traces else None, written, ended)


def _read(study: Study, worker: Worker, shard: ReadingShard) -> Iterator[Update]:
    lenses = [worker.lenses[name] for name in shard.lenses]
    positions = [read_positions(trace, study) for trace in shard.traces]
    return map(Update, read_in_groups(worker.model, lenses, shard.traces, positions))
