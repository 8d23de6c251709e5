"""`forelens run`, from questions to the report. Start reading here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa

from forelens.console import notify
from forelens.errors import LensError
from forelens.lenses.leakage import with_training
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
    with_shipped_future_lens,
    without_untaken_lenses,
)
from forelens.pipeline.thoughts import store_thoughts
from forelens.pipeline.upgrade import add_word_lists
from forelens.records import OUTPUT
from forelens.report.results import Results, score_and_report
from forelens.scoring.positions import read_positions
from forelens.settings import Study
from forelens.store.folder import RunFolder
from forelens.store.manifest import Manifest, Unfinished
from forelens.store.resume import drop_orphans, joined_manifest, stored_trace_keys
from forelens.store.tables import TRACE_KEY, TRACES, to_table
from forelens.store.updates import Update, store
from forelens.workers.pool import Pool, Worker, chat_for, describe, library_versions, start_workers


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
        names_lenses = "lenses" in study.stated()
        takes_default_lenses = not (folder.started or names_lenses)
        study, lenses = resumed_request(folder, study, more_lenses, earlier)
        if earlier is not None and names_lenses:
            earlier = without_untaken_lenses(earlier, lenses)
        model = study.model if model is None else model
        chat = chat_for(study, model, tokenizer)
        plan = plan_run(folder, study, earlier, chat, lenses)
        plan = with_shipped_future_lens(plan) if takes_default_lenses else plan
        for note in plan.notes:
            notify(note)
        with start_workers(plan.study, model, chat, plan.lenses) as pool:
            manifest = _manifest(plan, pool)
            folder.write_manifest(replace(manifest, unfinished=_additions(folder, plan, manifest)))
            folder.write_questions(plan.questions)
            folder.write_vocabulary(chat.vocabulary)
            drop_orphans(folder, {*manifest.lens_names, *manifest.text_baselines.values(), OUTPUT})
            _store_traces(folder, pool, plan)
            _store_readings(folder, pool, plan, manifest)
        untaken = Unfinished(manifest.study.samples, sorted(plan.untaken), [])
        folder.write_manifest(replace(manifest, unfinished=untaken if plan.untaken else None))
        return score_and_report(folder, manifest.study)


def default_folder(study: Study) -> Path:
    """`runs/`, then the names of the model, the question file, the traces and the preset."""
    sources = (study.question_file, *study.traces[:1], study.preset)
    parts = [Path(study.model).name, *(Path(source).stem for source in sources if source)]
    return Path("runs", "-".join(parts))


def _manifest(plan: Plan, pool: Pool[Worker]) -> Manifest:
    """What `run.json` is to say, once the workers have told what they loaded."""
    model, lenses = describe(pool)
    loaded = {lens.name: lens for lens in plan.lenses}
    lenses = [
        with_training(each, loaded[each.name], plan.questions) if each.name in loaded else each
        for each in lenses
    ]
    manifest = Manifest(plan.study, model, lenses, library_versions(), plan.notes)
    if plan.earlier is not None:
        manifest = joined_manifest(plan.earlier, manifest)
    names = manifest.lens_names
    if taken := set(names) & set(manifest.text_baselines.values()):
        raise LensError(
            f"The name {taken.pop()!r} is needed for a future lens's baseline. Give the other lens "
            "another: NAME=SOURCE."
        )
    return replace(manifest, study=replace(plan.study, lenses=names, dtype=model.dtype))


def _additions(folder: RunFolder, plan: Plan, manifest: Manifest) -> Unfinished | None:
    """What this command adds to a finished run, which stays as it is until all of that is done."""
    if plan.earlier is None or not (folder.was_scored and folder.readings.files()):
        return None
    before, finished = plan.earlier.unfinished, plan.earlier.finished_part
    questions = {id_ for id_, _ in stored_trace_keys(folder)}
    questions -= set(before.questions if before else ())
    return Unfinished(
        finished.study.samples,
        [question.id for question in plan.questions if question.id not in questions],
        [name for name in manifest.lens_names if name not in finished.lens_names],
    )


def _store_traces(folder: RunFolder, pool: Pool[Worker], plan: Plan) -> None:
    with folder.traces.appending() as appender:
        appender.append(to_table(plan.imported, TRACES))
    done = (len(plan.questions) - len(plan.untaken)) * plan.study.samples - len(plan.to_think)
    store_thoughts(folder, pool, plan.study, plan.to_think, done)


def _store_readings(folder: RunFolder, pool: Pool[Worker], plan: Plan, manifest: Manifest) -> None:
    names, reach = [*manifest.lens_names, OUTPUT], manifest.study.reach
    read = partial(pool.map, partial(_read, manifest.study, manifest.text_baselines))
    if plan.adds_word_lists:
        add_word_lists(folder, names, reach, read)
    missing = partial(missing_readings, folder, names, reach, plan.includes)
    due = {trace.key for shard in missing() for trace in shard.traces}
    store("Reading", folder.readings, TRACE_KEY, due, map(Update, read(missing())))


def _read(
    study: Study, baseline_names: Mapping[str, str], worker: Worker, shard: ReadingShard
) -> Iterator[pa.Table]:
    lenses = [worker.lenses[name] for name in shard.lenses]
    positions = [read_positions(trace, study) for trace in shard.traces]
    return read_in_groups(worker.model, lenses, shard.traces, positions, baseline_names)
