"""`forelens peek`: one thought, read at every position."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from forelens.errors import SettingsError
from forelens.lenses.reading import read_traces, token_ranks
from forelens.lenses.resolving import resolve_lenses
from forelens.models.loading import model_name
from forelens.pipeline.workers import Worker, chat_for
from forelens.progress import progress_bar
from forelens.records import Question, Trace
from forelens.report import Peek
from forelens.study import DEFAULT_MODEL, Study
from forelens.traces.thinking import settled, think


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

    traces: list[Trace] = []
    with progress_bar("Thinking", study.max_new_tokens or 0) as advance:
        for step, finished in enumerate(think(worker.model, study, [(question, 0)])):
            traces += finished
            advance((study.max_new_tokens or 0) - step if finished else 1)
    (trace,) = traces
    positions = range(trace.thought_start, trace.thought_end)
    readings = read_traces(worker.model, list(worker.lenses.values()), [trace], [positions])
    ranks = _ranks(worker, trace, positions, words)
    return Peek(question, trace, chat.vocabulary, study.model, chat.reasoning, readings, ranks)


def _ranks(
    worker: Worker, trace: Trace, positions: range, words: dict[str, list[int]]
) -> pd.DataFrame:
    rows = []
    if words and positions:
        model = worker.model
        states = model.states([trace.ids], [positions], range(model.blocks))
        for lens in worker.lenses.values():
            for layer in lens.layers:
                ranks = token_ranks(model, lens, states[layer], layer, list(words.values()))
                rows += [
                    (word, lens.name, layer, position, rank)
                    for word, column in zip(words, ranks.T, strict=True)
                    for position, rank in zip(positions, column.tolist(), strict=True)
                ]
    return pd.DataFrame(rows, columns=["word", "lens", "layer", "position", "rank"])
