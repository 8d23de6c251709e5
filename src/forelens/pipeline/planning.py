"""Work out what a run has to do, and refuse what it can't, before any weights are loaded."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from forelens.errors import LensError, RunError
from forelens.lenses.interface import Lens
from forelens.lenses.resolving import resolve_lenses
from forelens.models.chat import Chat
from forelens.names import LOGIT
from forelens.progress import notify
from forelens.questions import load_questions, take_evenly
from forelens.records import Question, Trace
from forelens.runs.continuing import joined_questions, joined_study, with_kept_settings, would_mix
from forelens.runs.folder import RunFolder
from forelens.runs.manifest import Manifest
from forelens.runs.missing import missing_readings, stored_keys, stored_traces
from forelens.study import Study
from forelens.traces.imported import import_traces
from forelens.traces.thinking import settled


@dataclass(frozen=True)
class Plan:
    study: Study
    earlier: Manifest | None
    questions: list[Question]
    """All of the run's, the stored ones first."""
    to_think: list[tuple[Question, int]]
    imported: list[Trace]
    """Those that are not stored yet."""
    lenses: list[Lens]
    notes: list[str]


def resumed_study(folder: RunFolder, study: Study, earlier: Manifest | None) -> Study:
    """`study` with the folder's own settings, lenses included, wherever it states none."""
    if not folder.started:
        return study
    begun = folder.read_manifest()
    if earlier is None and study.states("model") and study.model != begun.study.model:
        return study  # Nothing is stored, and the settings were settled for another model.
    resumed = with_kept_settings(begun.study, study)
    if study.states("lenses"):
        return resumed
    # Those that have readings are loaded again only if there is more to read.
    read = [lens.name for lens in earlier.lenses] if earlier else []
    unread = [lens for lens in begun.lenses if lens.source and lens.name not in read]
    return replace(resumed, lenses=[f"{lens.name}={lens.source}" for lens in unread])


def plan_run(
    folder: RunFolder, study: Study, earlier: Manifest | None, chat: Chat, lenses: Sequence[Lens]
) -> Plan:
    questions, imported, notes = _material(study, chat)
    study = replace(study if study.traces else settled(study, chat), lenses=())
    if earlier is not None:
        study, asked = joined_study(earlier.study, study), len(questions)
        questions = joined_questions(_stored_questions(folder, study, chat, questions), questions)
        if len(questions) > asked:
            notify(f"{folder.path} holds {len(questions) - asked} more questions, which are kept.")
            if earlier.study.questions != study.questions:
                source = Path(earlier.study.questions or "the built-in bank").name
                notes = [*notes, f"Some of the questions came from {source}."]
        imported = _not_stored(folder, imported)

    done, samples = stored_traces(folder), range(0 if study.traces else study.samples)
    to_think = [(q, n) for q in questions for n in samples if (q.id, n) not in done]
    for question, _ in to_think:
        chat.prompt_ids(question)  # Refuses one that is too long.
    if earlier is not None:
        unread = {lens.name for lens in earlier.lenses}
        if not (to_think or imported):
            shards = missing_readings(folder, list(unread), study.reach)
            unread = {name for shard in shards for name in shard.lenses}
        lenses = with_stored_lenses(earlier, lenses, unread)
    return Plan(study, earlier, questions, to_think, imported, list(lenses), notes)


def with_stored_lenses(
    manifest: Manifest, given: Sequence[Lens], needed: Collection[str]
) -> list[Lens]:
    """`given`, and the `needed` lenses of a run, loaded again from where they came."""
    lenses = list(given)
    for record in manifest.lenses:
        if record.name not in needed or record.name in (LOGIT, *(lens.name for lens in given)):
            continue
        try:
            if record.source is None:
                raise LensError("It was a Python object.")
            lenses += resolve_lenses([f"{record.name}={record.source}"], manifest.model.name)
        except LensError as error:
            raise RunError(
                f"This run needs its lens {record.name} again: pass it under that name. {error}"
            ) from error
    return lenses


def _material(study: Study, chat: Chat) -> tuple[list[Question], list[Trace], list[str]]:
    """The questions asked for, their imported traces, and what reading them assumed."""
    questions, notes = None, []
    if study.questions or not study.traces:
        found = load_questions(study.questions, columns=study.columns, sheet=study.sheet)
        questions, notes = found.questions, found.notes
        if study.questions:
            roles = ", ".join(f"{role} from {column}" for role, column in found.mapping.items())
            notify(f"Read {len(questions):,} questions: {roles}.")
    traces: list[Trace] = []
    if study.traces:
        imported = import_traces(study.traces, chat, questions)
        questions, traces, notes = imported.questions, imported.traces, notes + imported.notes
    taken = take_evenly(questions or [], study.limit)
    ids = {question.id for question in taken}
    return taken, [trace for trace in traces if trace.question_id in ids], notes


def earlier_run(folder: RunFolder) -> Manifest | None:
    """What the folder has results for. Settings and lenses that gave none yet bind nobody."""
    if not folder.started:
        return None
    for shards in folder.all_shards():
        shards.set_aside_torn()
    if not any(shards.files() for shards in folder.all_shards()):
        return None
    manifest, read = folder.read_manifest(), stored_keys(folder.readings, ["lens"])
    return replace(manifest, lenses=[lens for lens in manifest.lenses if (lens.name,) in read])


def _stored_questions(
    folder: RunFolder, study: Study, chat: Chat, requested: list[Question]
) -> list[Question]:
    """If their file is lost, `requested` stands in for it, where the stored prompts agree."""
    with suppress(RunError):
        return folder.read_questions()
    by_id = {question.id: question for question in requested}
    for trace in folder.read_traces():
        question = by_id.get(trace.question_id)
        # An imported trace has a prompt of its own, and is compared with its source instead.
        if question is None or not (
            study.traces or tuple(chat.prompt_ids(question)) == trace.prompt_ids
        ):
            raise RunError(
                f"The questions in {folder.path} are missing or damaged, and its question "
                f"{trace.question_id} is not among those asked now. Ask all of the run's "
                "questions, as they were, or use another --out."
            )
    return requested


def _not_stored(folder: RunFolder, imported: Sequence[Trace]) -> list[Trace]:
    stored = {trace.key: trace for trace in folder.read_traces()} if imported else {}
    for trace in imported:
        if stored.get(trace.key, trace) != trace:
            raise would_mix(
                f"the trace of question {trace.question_id} is not the one that this run holds",
                "Use another --out.",
            )
    return [trace for trace in imported if trace.key not in stored]
