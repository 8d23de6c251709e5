"""The stages of a run, one at a time and in memory: `generate`, `read` and `peek`."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa

from forelens.console import notify, progress_bar
from forelens.errors import SettingsError
from forelens.lenses.catalog import resolve_lenses
from forelens.lenses.lens import Lens
from forelens.lenses.reading import (
    States,
    all_states,
    read_traces,
    readings_table,
    top_tokens,
    word_ranks,
)
from forelens.model.loading import ModelSource, Tokenizer, model_name
from forelens.model.model import Model
from forelens.records import Question, Trace
from forelens.report.peek import Peek
from forelens.scoring.positions import read_positions
from forelens.settings import Study
from forelens.store.tables import READINGS
from forelens.traces.generating import think_in_memory
from forelens.workers.pool import Worker, chat_for

RANK_COLUMNS = ["word", "lens", "layer", "position", "rank"]


def generate_traces(
    questions: Sequence[Question | str],
    model: ModelSource,
    tokenizer: "Tokenizer | None",
    settings: Mapping[str, Any],
) -> list[Trace]:
    study = Study(model=model_name(model), **settings)
    worker = Worker(study, model, chat_for(study, model, tokenizer))
    asked = [questions] if isinstance(questions, Question | str) else questions
    wanted = [
        (each if isinstance(each, Question) else Question(str(number), each), sample)
        for number, each in enumerate(asked, 1)
        for sample in range(study.samples)
    ]
    if len({(question.id, sample) for question, sample in wanted}) < len(wanted):
        raise SettingsError("Two questions have the same id. Give each its own.")
    return think_in_memory(worker.model, study, wanted)


def read_in_memory(
    traces: Sequence[Trace],
    model: ModelSource,
    tokenizer: "Tokenizer | None",
    settings: Mapping[str, Any],
) -> pd.DataFrame:
    study = Study(model=model_name(model), **settings)
    resolved = resolve_lenses(study.lenses, study.model)
    worker = Worker(study, model, chat_for(study, model, tokenizer), resolved)
    study = study.with_positions(worker.model.chat.reasoning)
    positions = [read_positions(trace, study) for trace in traces]
    if unread := positions.count([]):
        notify(f"{unread} of {len(traces)} thoughts are too short to have a position to read.")
    return read_traces(worker.model, list(worker.lenses.values()), traces, positions).to_pandas()


def peek_at(
    text: str,
    track: Sequence[str],
    model: ModelSource,
    tokenizer: "Tokenizer | None",
    settings: Mapping[str, Any],
) -> Peek:
    if not text.strip():
        raise SettingsError("The question is empty. Give one in quotes.")
    study = Study(model=model_name(model), **settings)
    lenses = resolve_lenses(study.lenses, study.model)
    chat = chat_for(study, model, tokenizer)
    words = {word: chat.spellings(word) for word in track}
    worker, question = Worker(study, model, chat, lenses), Question("peek", text)
    (trace,) = think_in_memory(worker.model, study, [(question, 0)])
    readings, ranks = _read_throughout(worker, trace, words)
    return Peek(question, trace, chat.vocabulary, study.model, chat.reasoning, readings, ranks)


def _read_throughout(
    worker: Worker, trace: Trace, words: dict[str, list[int]]
) -> tuple[pa.Table, pd.DataFrame]:
    """The readings at every position of a thought, and the ranks of `words` there."""
    model, positions = worker.model, range(trace.thought_start, trace.thought_end)
    readings, ranks = [READINGS.empty_table()], []
    if positions:
        with progress_bar("Reading", len(worker.lenses)) as advance:
            states = all_states(model, [trace.ids], [positions], range(model.blocks))
            for lens in worker.lenses.values():
                tops = top_tokens(model, [lens], states)
                readings.append(readings_table([trace], [positions], [lens], tops))
                if words:
                    ranks.append(_ranks(model, lens, states, positions, words))
                advance(1)
    ranks = ranks or [pd.DataFrame(columns=RANK_COLUMNS)]
    return pa.concat_tables(readings), pd.concat(ranks, ignore_index=True)


def _ranks(
    model: Model, lens: Lens, states: States, positions: range, words: dict[str, list[int]]
) -> pd.DataFrame:
    ranks = word_ranks(model, [lens], states, list(words.values()))
    index = pd.MultiIndex.from_product([words, [lens.name], lens.layers, positions])
    return pd.Series(ranks.T.ravel(), index).reset_index().set_axis(RANK_COLUMNS, axis=1)
