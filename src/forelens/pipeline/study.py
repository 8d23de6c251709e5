"""`forelens run`, from questions to the report. Start reading here."""

import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from functools import partial
from pathlib import Path

from forelens.lenses.lens import LensSource
from forelens.lenses.reading import read_in_groups
from forelens.model.loading import ModelSource, Tokenizer, model_name
from forelens.pipeline.plan import (
    Plan,
    ReadingShard,
    earlier_run,
    missing_readings,
    plan_run,
    resumed_request,
)
from forelens.records import OUTPUT, Question, TraceKey
from forelens.report.results import Results, score_and_report
from forelens.scoring.positions import read_positions
from forelens.settings import Study
from forelens.store.folder import RunFolder
from forelens.store.manifest import Manifest
from forelens.store.resume import drop_orphans, joined_manifest
from forelens.store.tables import TRACE_KEY, TRACES, to_table
from forelens.store.updates import Begun, UnfinishedTexts, Update, store
from forelens.traces.generating import think
from forelens.workers.pool import Pool, Worker, chat_for, describe, library_versions, start_workers

# Enough traces that a batch stays full for most of a shard, and few enough to hold in memory.
THINKING_SHARD = 4096


def run_study(
    study: Study,
    out: str | Path | None,
    more_lenses: Sequence[LensSource],
    model: "ModelSource | None",
    tokenizer: "Tokenizer | None",
) -> Results:
    """Think, read, score and report, doing only what the folder lacks. This is `forelens.run`."""
    if model is not None or "model" in study.stated():
        name = model_name(study.model if model is None else model)
        study = Study(**study.stated() | {"model": name})  # type: ignore[arg-type]
    folder = RunFolder(out or default_folder(study))
    with folder.writing():
        earlier = earlier_run(folder)
        study, lenses = resumed_request(folder, study, more_lenses, earlier)
        model = study.model if model is None else model
        chat = chat_for(study, model, tokenizer)
        plan = plan_run(folder, study, earlier, chat, lenses)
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
    """`runs/`, then the names of the model, the question file, the traces and the preset."""
    sources = (study.questions, *study.traces[:1], study.preset)
    parts = [Path(study.model).name, *(Path(source).stem for source in sources if source)]
    return Path("runs", "-".join(parts))


def _manifest(plan: Plan, pool: Pool[Worker]) -> Manifest:
    """What `run.json` is to say, once the workers have told what they loaded."""
    model, lenses = describe(pool)
    manifest = Manifest(plan.study, model, lenses, library_versions(), plan.notes)
    if plan.earlier is not None:
        manifest = joined_manifest(plan.earlier, manifest)
    names = [lens.name for lens in manifest.lenses]
    return replace(manifest, study=replace(plan.study, lenses=names, dtype=model.dtype))


def _store_traces(folder: RunFolder, pool: Pool[Worker], plan: Plan) -> None:
    with folder.traces.appending() as appender:
        appender.append(to_table(plan.imported, TRACES))
    wanted, study = plan.to_think, plan.study
    if not wanted:
        return
    size = min(THINKING_SHARD, math.ceil(len(wanted) / pool.size))
    shards = (wanted[start : start + size] for start in range(0, len(wanted), size))
    due = {(question.id, sample) for question, sample in wanted}
    texts = UnfinishedTexts(folder.unfinished("traces"), len(wanted), study.max_new_tokens or 0)
    updates = pool.map(partial(_think, study, due, texts.begun), shards)
    done = len(plan.questions) * study.samples - len(wanted)
    store("Thinking", folder.traces, TRACE_KEY, due, updates, done=done, texts=texts)


def _store_readings(folder: RunFolder, pool: Pool[Worker], manifest: Manifest) -> None:
    names = [*(lens.name for lens in manifest.lenses), OUTPUT]
    missing = partial(missing_readings, folder, names, manifest.study.reach)
    due = {trace.key for shard in missing() for trace in shard.traces}
    updates = pool.map(partial(_read, manifest.study), missing())
    store("Reading", folder.readings, TRACE_KEY, due, updates)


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


def _read(study: Study, worker: Worker, shard: ReadingShard) -> Iterator[Update]:
    lenses = [worker.lenses[name] for name in shard.lenses]
    positions = [read_positions(trace, study) for trace in shard.traces]
    return map(Update, read_in_groups(worker.model, lenses, shard.traces, positions))
