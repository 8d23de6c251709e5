"""The calls that need no run folder: `generate`, `read`, `track`, `states`, `peek`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from forelens.console import notify, progress_bar
from forelens.errors import LensError, SettingsError
from forelens.lenses.catalog import resolve_lenses, shipped_file
from forelens.lenses.lens import Lens, LogitLens, SomeLayers
from forelens.lenses.reading import (
    States,
    all_states,
    read_states,
    read_traces,
    readings_table,
    top_tokens,
)
from forelens.lenses.tracking import RANKS, rank_table, track_words
from forelens.model.loading import ModelSource, Tokenizer, model_name
from forelens.pipeline.texts import as_layers, as_positions, as_texts, as_words, ids_of
from forelens.questions.question_set import as_questions
from forelens.records import FUTURE, LOGIT, OUTPUT, RAW, Question, Trace
from forelens.report.peek import Peek
from forelens.scoring.following import FollowedWord
from forelens.settings import ModelSettings, Study
from forelens.store.tables import READINGS
from forelens.traces.generating import think_in_memory
from forelens.wording import listed
from forelens.workers.pool import Worker, chat_for

PEEK_COLUMNS = ["word", "lens", "layer", "position", "rank", "log_prob", "first_token_only"]


def generate_traces(
    questions: Sequence[Question | str],
    model: ModelSource,
    tokenizer: "Tokenizer | None",
    settings: Mapping[str, Any],
) -> list[Trace]:
    study = Study(model=model_name(model), **settings)
    wanted = [(each, n) for each in as_questions(questions) for n in range(study.samples)]
    worker = Worker(study, model, chat_for(study, model, tokenizer))
    return think_in_memory(worker.model, study, wanted)


class Reader:
    """Some texts and positions, for `read`, `track` or `states`. Weights are loaded last."""

    def __init__(
        self,
        model: ModelSource,
        tokenizer: "Tokenizer | None",
        texts: Any,
        positions: Any,
        settings: Mapping[str, Any],
    ) -> None:
        of_its_run = texts.attrs.get("study", {}) if isinstance(texts, pd.DataFrame) else {}
        study = Study(model=model_name(model), **of_its_run | dict(settings))
        self._source, self._chat = model, chat_for(study, model, tokenizer)
        self._study = study.with_positions(self._chat.reasoning)
        self._texts = as_texts(texts, self._chat)
        self._ids = list(map(ids_of, self._texts))
        self._positions = as_positions(positions, self._texts, self._study)

    def readings(self, layers: Any) -> pd.DataFrame:
        named = self._named_lenses()
        worker = Worker(self._study, self._source, self._chat, named)
        lenses = list(worker.lenses.values())
        if layers is not None:
            wanted = as_layers(layers, worker.model.blocks)
            lenses = [LogitLens(wanted), *_at_layers(named, wanted)]
            lenses += [worker.lenses[OUTPUT]] * (
                worker.model.blocks - 1 in wanted or OUTPUT in self._study.lenses
            )
        # Each text goes by its number, as two may have the same key or none.
        numbered = [_as_trace(str(number), ids) for number, ids in enumerate(self._ids)]
        table = read_traces(worker.model, lenses, numbered, self._positions).to_pandas()
        table["text"] = text = table["question_id"].astype(int)
        keys = [each.key if isinstance(each, Trace) else (None, 0) for each in self._texts]
        own = pd.DataFrame(keys, columns=["question_id", "sample"])
        own = own.astype(table.dtypes[own.columns]).take(text).reset_index(drop=True)
        return self._with_tokens(table.assign(**own))

    def ranks(self, words: Any, layers: Any) -> pd.DataFrame:
        followed, asked = as_words(words, self._texts, self._chat), self._study.lenses
        named = self._named_lenses()
        worker = Worker(self._study, self._source, self._chat, named)
        wanted = as_layers(layers, worker.model.blocks)
        lenses: list[Lens] = [LogitLens(wanted)] * (LOGIT in asked)
        lenses += named if layers is None else _at_layers(named, wanted)
        lenses += [worker.lenses[OUTPUT]] * (OUTPUT in asked)
        if not lenses:
            raise SettingsError('lenses is empty. Name at least one, such as "logit".')
        table = track_words(worker.model, lenses, self._ids, self._positions, followed)
        return self._with_tokens(table)

    def states(self, layers: Any) -> States:
        model = Worker(self._study, self._source, self._chat).model
        wanted, rows = as_layers(layers, model.blocks), sum(map(len, self._positions))
        found = {layer: torch.empty(rows, model.width) for layer in wanted}
        ids = [ids for ids, at in zip(self._ids, self._positions, strict=True) if at]
        start = 0
        for _, states in read_states(model, ids, list(filter(None, self._positions)), wanted):
            part = slice(start, start := start + len(states[wanted[0]]))
            for layer in wanted:
                found[layer][part] = states[layer]
        return found

    def _named_lenses(self) -> list[Lens]:
        """Those that are not the model's own."""
        return resolve_lenses([e for e in self._study.lenses if e != OUTPUT], self._study.model)

    def _with_tokens(self, table: pd.DataFrame) -> pd.DataFrame:
        """With `token`: the text's own token at each row's position."""
        starts = np.cumsum([0, *map(len, self._ids)])
        ids = np.concatenate([np.empty(0, int), *self._ids])
        tokens, which = np.unique(
            ids[starts[table["text"]] + table["position"]], return_inverse=True
        )
        labels = pd.array([self._chat.vocabulary.label(token) for token in tokens], "str")
        return table.assign(token=labels.take(which))


def _at_layers(lenses: Sequence[Lens], wanted: list[int]) -> list[Lens]:
    found: list[Lens] = []
    for lens in lenses:
        shared = [layer for layer in wanted if layer in lens.layers]
        if not shared:
            raise LensError(
                f"The lens {lens.name} has none of these layers. Choose among "
                f"{sorted(lens.layers)}, or leave it out."
            )
        if missing := [str(layer) for layer in wanted if layer not in shared]:
            notify(f"The lens {lens.name} is not read at layers that it lacks: {listed(missing)}.")
        found.append(SomeLayers(lens.name, shared, lens.transport))
    return found


def _as_trace(name: str, ids: tuple[int, ...]) -> Trace:
    """A text as a thought with no prompt."""
    return Trace(name, 0, RAW, (), ids, 0, len(ids), None, "stop")


def peek_at(
    text: str,
    track: Sequence[str],
    raw: bool,
    model: ModelSource,
    tokenizer: "Tokenizer | None",
    settings: Mapping[str, Any],
) -> Peek:
    if not text.strip():
        raise SettingsError("The question is empty. Give one in quotes.")
    if raw and (unused := settings.keys() - {*ModelSettings.__annotations__, "lenses"}):
        raise SettingsError(f"Nothing is generated from raw text, so leave out {min(unused)}.")
    study = Study(model=model_name(model), **settings)
    adds_future = "lenses" not in settings and shipped_file(study.model, FUTURE)
    lenses = resolve_lenses([*study.lenses, FUTURE] if adds_future else study.lenses, study.model)
    chat, question = chat_for(study, model, tokenizer), Question("peek", text)
    (words,) = as_words([list(track)], [()], chat)
    as_given = _as_trace(question.id, ids_of(*as_texts(text, chat))) if raw else None
    worker = Worker(study, model, chat, lenses)
    trace = as_given or think_in_memory(worker.model, study, [(question, 0)])[0]
    readings, ranks = _read_throughout(worker, trace, words)
    reasoning = RAW if raw else chat.reasoning
    return Peek(question, trace, chat.vocabulary, study.model, reasoning, readings, ranks)


def _read_throughout(
    worker: Worker, trace: Trace, words: Sequence[FollowedWord]
) -> tuple[pa.Table, pd.DataFrame]:
    """The readings at every position of a thought, and the ranks of `words` there."""
    model, positions = worker.model, range(trace.thought_start, trace.thought_end)
    readings, ranks = [READINGS.empty_table()], [RANKS.empty_table()]
    if positions:
        with progress_bar("Reading", len(worker.lenses)) as advance:
            states = all_states(model, [trace.ids], [positions], range(model.blocks))
            for lens in worker.lenses.values():
                tops = top_tokens(model, [lens], states)
                readings.append(readings_table([trace], [positions], [lens], tops))
                if words:
                    ranks.append(rank_table(model, [lens], states, [(0, positions, words)]))
                advance(1)
    return pa.concat_tables(readings), pa.concat_tables(ranks).select(PEEK_COLUMNS).to_pandas()
