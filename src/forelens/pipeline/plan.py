"""Work out what a run has to do, and refuse what it can't, before any weights are loaded."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from forelens.console import notify
from forelens.errors import LensError, RunError
from forelens.lenses.catalog import resolve_lenses, shipped_file, with_stored_lenses
from forelens.lenses.leakage import refuse_leakage
from forelens.lenses.lens import Lens, LensSource
from forelens.model.chat import Chat
from forelens.questions.question_set import QuestionSet, questions_of, split_halves, take_evenly
from forelens.records import FUTURE, TEXT, Question, Trace
from forelens.scoring.positions import eligible_positions
from forelens.settings import LISTED, Study
from forelens.store.folder import RunFolder
from forelens.store.manifest import Manifest
from forelens.store.resume import (
    joined_questions,
    joined_study,
    stored_keys,
    stored_trace_keys,
    with_kept_settings,
    would_mix,
)
from forelens.store.tables import TRACE_KEY, to_records
from forelens.traces.generating import with_defaults
from forelens.traces.importing import import_traces
from forelens.wording import counted

# The tokens of thought in one shard of reading: enough to fill batches, and little to redo.
SHARD_TOKENS = 16384


@dataclass(frozen=True)
class Plan:
    """What one `forelens run` command has to do."""

    study: Study
    earlier: Manifest | None
    """The folder's manifest, if it holds results."""
    questions: list[Question]
    """All of the run's, the stored ones first."""
    to_think: list[tuple[Question, int]]
    """Each thought that is missing: its question and sample number."""
    imported: list[Trace]
    """The imported traces that are not stored yet."""
    lenses: list[Lens]
    notes: list[str]
    untaken: frozenset[str]
    """The ids of stored questions whose request was never finished, and has been taken back."""
    adds_word_lists: bool
    """The folder has readings with no word list, and `lenses` has all that it takes to add them."""

    def includes(self, trace: Trace) -> bool:
        return _includes(self.study, self.untaken, trace)


def _includes(study: Study, untaken: Set[str], trace: Trace) -> bool:
    return trace.question_id not in untaken and (bool(study.traces) or trace.sample < study.samples)


def without_untaken_lenses(earlier: Manifest, named: Sequence[Lens]) -> Manifest:
    """A command that names its lenses takes back an unfinished one that it leaves out."""
    unfinished = earlier.unfinished.lenses if earlier.unfinished else []
    if untaken := set(unfinished) - {lens.name for lens in named}:
        notify(f"Leaving out the unfinished lens {', '.join(sorted(untaken))}, and its readings.")
    return replace(earlier, lenses=[lens for lens in earlier.lenses if lens.name not in untaken])


def resumed_request(
    folder: RunFolder, asked: Study, more_lenses: Sequence[LensSource], earlier: Manifest | None
) -> tuple[Study, list[Lens]]:
    """The study and its lenses: as `asked`, and else as the folder's run was begun."""
    begun = folder.read_manifest() if folder.started else None
    study = asked if begun is None else with_kept_settings(begun.study, asked)
    if begun and earlier is None and study.model != begun.study.model:
        begun, study = None, asked  # Nothing is stored, and those were chosen for another model.
    if begun is None or "lenses" in asked.stated():
        return study, resolve_lenses([*asked.lenses, *more_lenses], study.model)
    given = resolve_lenses(more_lenses, study.model)
    # Those that have readings are loaded again only if there is more to read.
    settled = {lens.name for lens in (*given, *(earlier.lenses if earlier else ()))}
    unread = [f"{e.name}={e.source}" for e in begun.lenses if e.source and e.name not in settled]
    return study, [*resolve_lenses(unread, study.model), *given]


def plan_run(
    folder: RunFolder, study: Study, earlier: Manifest | None, chat: Chat, lenses: Sequence[Lens]
) -> Plan:
    """Set the request against the folder. Anything that would mix results is refused here."""
    questions, imported, notes = _questions_and_traces(folder, study, chat)
    study = replace(study, questions=study.question_file)
    if earlier is None:  # A model that is already loaded may bring its own.
        study = replace(study, markers=chat.markers)
    study = replace(study if study.traces else with_defaults(study, chat), lenses=())
    study, untaken = study.with_positions(chat.reasoning), frozenset[str]()
    if earlier is not None:
        study = joined_study(earlier.finished_part.study, study, bool(folder.readings.files()))
        asked, stored = {q.id for q in questions}, _stored_questions(folder, study, chat, questions)
        questions = joined_questions(stored, questions, bool(folder.trials("steering").files()))
        pairs = zip(stored, questions, strict=False)
        if corrected := sum(replace(old, extras=new.extras) != new for old, new in pairs):
            notify(f"The answers of {counted(corrected, 'stored question')} are corrected.")
        untaken = frozenset(earlier.unfinished.questions if earlier.unfinished else ()) - asked
        if more := len(questions) - len(asked) - len(untaken):
            notify(f"{folder.path} holds {more} more questions, which are kept.")
            if earlier.study.questions != study.questions:
                source = Path(earlier.study.question_file or "the built-in bank").name
                notes = [*notes, f"Some of the questions came from {source}."]
        imported = _not_stored(folder, imported)

    done, samples = stored_trace_keys(folder), range(0 if study.traces else study.samples)
    active = [question for question in questions if question.id not in untaken]
    to_think = [(q, n) for q in active for n in samples if (q.id, n) not in done]
    for question, _ in to_think:
        chat.prompt_ids(question)  # Refuses one that is too long.
    adds_word_lists = False
    if earlier is not None:
        unread = {lens.name for lens in earlier.lenses}
        if not (to_think or imported):
            shards = missing_readings(
                folder, list(unread), study.reach, partial(_includes, study, untaken)
            )
            unread = {name for shard in shards for name in shard.lenses}
        lenses = with_stored_lenses(earlier, lenses, unread)
        if folder.readings.lacking("top_words"):
            lenses, adds_word_lists = _with_all_lenses(earlier, lenses)
    split = split_halves(questions, study.seed)
    for lens in lenses:
        refuse_leakage(lens, active, split)
    return Plan(
        study, earlier, questions, to_think, imported, list(lenses), notes, untaken, adds_word_lists
    )


def with_shipped_future_lens(plan: Plan) -> Plan:
    """For a new run that names no lenses. One that would be refused is left out, with a note."""
    names = {lens.name for lens in plan.lenses}
    if not shipped_file(plan.study.model, FUTURE) or {FUTURE, TEXT} & names:
        return plan
    (lens,) = resolve_lenses([FUTURE], plan.study.model)
    try:
        refuse_leakage(lens, plan.questions, split_halves(plan.questions, plan.study.seed))
    except LensError as error:
        return replace(plan, notes=[*plan.notes, f"The future lens was not read. {error}"])
    return replace(plan, lenses=[*plan.lenses, lens])


def _with_all_lenses(earlier: Manifest, given: Sequence[Lens]) -> tuple[list[Lens], bool]:
    """All the run's lenses and True, or else those `given` and False."""
    try:
        return with_stored_lenses(earlier, given, [lens.name for lens in earlier.lenses]), True
    except RunError as error:
        notify(f"Word lists can't be added to this run's older readings. {error}")
        return list(given), False


def _questions_and_traces(
    folder: RunFolder, study: Study, chat: Chat
) -> tuple[list[Question], list[Trace], list[str]]:
    """The questions asked for, their imported traces, and what reading them assumed."""
    found, questions, notes = None, [], []
    if study.questions or not study.traces:
        found = _listed_before(folder) if study.questions == LISTED else questions_of(study)
        questions, notes = found.questions, found.notes
        if study.questions and found.mapping:
            roles = ", ".join(f"{role} from {column}" for role, column in found.mapping.items())
            notify(f"Read {len(questions):,} questions: {roles}.")
    traces: list[Trace] = []
    if study.traces:
        imported = import_traces(study.traces, chat, found)
        questions, traces, notes = imported.questions, imported.traces, notes + imported.notes
    taken = take_evenly(questions, study.limit)
    ids = {question.id for question in taken}
    return taken, [trace for trace in traces if trace.question_id in ids], notes


def _listed_before(folder: RunFolder) -> QuestionSet:
    if not folder.started:
        raise RunError("This study's questions came in a list. Give them again: questions=[...].")
    return QuestionSet(folder.read_questions(), {}, [])


def earlier_run(folder: RunFolder) -> Manifest | None:
    """The folder's manifest, if it holds results, with the lenses that have readings.

    Settings can change until the first result is stored. Damaged shards are set aside here.
    """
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
    """The run's questions. If their file is lost, those `requested`, if the prompts agree."""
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


class ReadingShard(NamedTuple):
    """Some traces, and the lenses that have yet to read them."""

    traces: list[Trace]
    lenses: tuple[str, ...]


def missing_readings(
    folder: RunFolder, lenses: Sequence[str], reach: int, is_wanted: Callable[[Trace], bool]
) -> Iterator[ReadingShard]:
    """The wanted traces that some lens has not read."""
    done = stored_keys(folder.readings, [*TRACE_KEY, "lens"])
    for shard in shards_of(folder.traces.read(), lenses, lambda key: key not in done, reach):
        if traces := list(filter(is_wanted, shard.traces)):
            yield shard._replace(traces=traces)


def shards_of(
    table: pa.Table | None,
    lenses: Sequence[str],
    is_due: Callable[[tuple[str, int, str]], bool],
    reach: int,
) -> Iterator[ReadingShard]:
    """The reading that `is_due`, which is asked of each trace's key followed by a lens's name.

    Shards are cut from all the traces in a fixed order, so a resumed run batches them as an
    unbroken one does, and rounds alike.
    """
    for traces in _trace_groups(table):
        due = defaultdict(list)
        for trace in traces:
            names = tuple(name for name in lenses if is_due((*trace.key, name)))
            if names and eligible_positions(trace, reach):
                due[names].append(trace)
        yield from (ReadingShard(some, names) for names, some in due.items())


def _trace_groups(table: pa.Table | None) -> Iterator[list[Trace]]:
    if table is None:
        return
    table = table.sort_by([("question_id", "ascending"), ("sample", "ascending")])
    start = tokens = 0
    for end, length in enumerate(table["thought_end"].to_pylist(), 1):
        tokens += length
        if tokens >= SHARD_TOKENS or end == len(table):
            yield to_records(table[start:end], Trace)
            start, tokens = end, 0
