"""Which thoughts a lens is trained on: the model's own to some questions, or imported ones."""

from collections.abc import Sequence
from itertools import accumulate, islice, product
from typing import NamedTuple

from forelens.console import notify
from forelens.errors import SettingsError
from forelens.lenses.training_prompts import training_prompts
from forelens.model.chat import Chat
from forelens.questions.question_set import load_questions, split_halves, take_evenly
from forelens.records import SELECT, Question, Trace
from forelens.settings import QuestionSource
from forelens.store.folder import RunFolder
from forelens.traces.importing import import_traces
from forelens.wording import counted


class TrainingThoughts(NamedTuple):
    """What a fit has to get, and what it has."""

    questions: list[Question]
    to_think: list[tuple[Question, int]]
    imported: list[Trace]


def to_think(
    chat: Chat, source: QuestionSource | None, thoughts: int, seed: int
) -> TrainingThoughts:
    """A file with too few questions gives several samples of each."""
    if source is None:
        questions = list(islice(training_prompts(chat.vocabulary, seed), thoughts))
    else:
        found = load_questions(source)
        questions = take_evenly(found.questions, thoughts)
        for note in found.notes:
            notify(note)
        _count_unused(len(found.questions) - len(questions), "question")
    for question in questions:
        chat.prompt_ids(question)  # Refuses one that is too long.
    every = product(range(-(-thoughts // len(questions))), questions)
    return TrainingThoughts(questions, [(q, sample) for sample, q in islice(every, thoughts)], [])


def imported(
    chat: Chat, sources: Sequence[str], questions: QuestionSource | None, tokens: int
) -> TrainingThoughts:
    """Of a run's folder, only the `select` half is taken."""
    given = None if questions is None else load_questions(questions)
    found = import_traces(sources, chat, given)
    for note in found.notes:
        notify(note)
    reported = {text for source in sources for text in _reported_texts(RunFolder(source))}
    by_id = {each.id: each for each in found.questions if each.text not in reported}
    if reported:
        notify(f"Left out the reported half: {counted(len(reported), 'question')}.")
    traces = [trace for trace in found.traces if trace.question_id in by_id]
    if not traces:
        raise SettingsError("That run has no question in its select half. Use a larger one.")
    totals = accumulate(trace.thought_end - trace.thought_start for trace in traces)
    kept = traces[: 1 + sum(total < tokens for total in totals)]
    _count_unused(len(traces) - len(kept), "trace")
    return TrainingThoughts([by_id[id_] for id_ in {t.question_id for t in kept}], [], kept)


def _reported_texts(folder: RunFolder) -> set[str]:
    if not folder.started:
        return set()
    questions = folder.read_questions()
    split = split_halves(questions, folder.read_manifest().study.seed)
    return {question.text for question in questions if split[question.id] != SELECT}


def _count_unused(count: int, noun: str) -> None:
    if count:
        notify(f"The budget leaves {counted(count, noun)} unused. --tokens raises it.")
