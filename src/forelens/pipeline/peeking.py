"""`forelens peek`: one thought, read at every position."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa

from forelens.errors import SettingsError
from forelens.lenses.interface import Lens
from forelens.lenses.reading import readings_table, top_tokens, word_ranks
from forelens.lenses.resolving import resolve_lenses
from forelens.models.decoding.states import States, all_states
from forelens.models.loading import model_name
from forelens.models.model import Model
from forelens.pipeline.workers import Worker, chat_for
from forelens.progress import progress_bar
from forelens.records import Question
from forelens.report import Peek
from forelens.runs.tables import READINGS
from forelens.study import DEFAULT_MODEL, Study
from forelens.traces.thinking import settled, think_in_memory

RANK_COLUMNS = ["word", "lens", "layer", "position", "rank"]


def peek(
    text: str,
    model: Any = DEFAULT_MODEL,
    *,
    track: str | Sequence[str] = (),
    tokenizer: Any = None,
    **settings: Any,
) -> Peek:
    """Let `model` think about `text`. `track` names words whose rank is followed.

    `settings` are `Study`'s, such as `lenses`, `seed` and `max_new_tokens`.
    """
    if not text.strip():
        raise SettingsError("The question is empty. Give one in quotes.")
    study = Study(model=model_name(model), **settings)
    lenses = resolve_lenses(study.lenses, study.model)
    chat = chat_for(study, model, tokenizer)
    study = settled(replace(study, lenses=()), chat)
    words = {word: chat.spellings(word) for word in ([track] if isinstance(track, str) else track)}
    worker, question = Worker(study, model, chat, lenses), Question("peek", text)
    (trace,) = think_in_memory(worker.model, study, [(question, 0)])
    positions = range(trace.thought_start, trace.thought_end)
    readouts = list(worker.lenses.values())
    readings, ranks = READINGS.empty_table(), pd.DataFrame(columns=RANK_COLUMNS)
    if positions:
        with progress_bar("Reading", len(readouts) * (1 + bool(words))) as advance:
            model, tables, frames = worker.model, [], []
            states = all_states(model, [trace.ids], [positions], range(model.blocks))
            for lens in readouts:
                tops = top_tokens(model, [lens], states)
                tables.append(readings_table([trace], [positions], [lens], *tops))
                advance(1)
                if words:
                    frames.append(_ranks(model, lens, states, positions, words))
                    advance(1)
        readings, ranks = pa.concat_tables(tables), pd.concat(frames or [ranks], ignore_index=True)
    return Peek(question, trace, chat.vocabulary, study.model, chat.reasoning, readings, ranks)


def _ranks(
    model: Model, lens: Lens, states: States, positions: range, words: dict[str, list[int]]
) -> pd.DataFrame:
    ranks = word_ranks(model, [lens], states, list(words.values()))
    index = pd.MultiIndex.from_product([words, [lens.name], lens.layers, positions])
    return pd.Series(ranks.T.ravel(), index).reset_index().set_axis(RANK_COLUMNS, axis=1)
