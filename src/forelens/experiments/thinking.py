"""The trials of `forelens thinking`: each question with a thought and without one.

Both are asked unedited, and again with the silent content ablated.
"""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from forelens.decoding.jobs import Job, LiveEdit
from forelens.errors import RunError
from forelens.experiments.design import (
    Design,
    question_span,
    random_direction,
    start_with_design,
)
from forelens.experiments.effects import NONE, RANDOM
from forelens.experiments.readability import TOP_COLUMNS
from forelens.experiments.thinking_verdicts import MODES, REMOVAL, graded, weakness
from forelens.lenses.lens import Lens, SomeLayers, directions, transported
from forelens.lenses.reading import read_traces
from forelens.model.anatomy import StateHook
from forelens.model.model import Model
from forelens.questions.question_set import take_evenly
from forelens.records import JACOBIAN, LOGIT, OUTPUT, Question, Trace
from forelens.scoring.words import words_of
from forelens.settings import TOP_K, Study
from forelens.store.tables import IDS, TRACE_KEY
from forelens.store.updates import Begun, Update
from forelens.traces.generating import finish_together, trace_job
from forelens.workers.pool import Worker

if TYPE_CHECKING:
    from forelens.pipeline.experiment import ExperimentRun

DEFAULT_QUESTIONS, DEFAULT_REMOVALS = 100, 48

BOTH_MODES = (True, False)
REMOVED = (JACOBIAN, LOGIT, RANDOM)
REMOVAL_LAYERS = 3
# Reading starts this many tokens before the end of the question's own text.
QUESTION_TAIL = 4

THINKING_TRIALS = pa.schema(
    {
        "experiment": pa.string(),
        "question_id": pa.string(),
        "thinking": pa.bool_(),
        "direction": pa.string(),
        "prompt_ids": IDS,
        "output_ids": IDS,
        "answer_start": pa.int32(),
        "ending": pa.string(),
        "read_from": pa.int32(),
        "jacobian_ids": pa.list_(IDS),
        "logit_ids": pa.list_(IDS),
        "next_token_ids": pa.list_(IDS),  # Not in format version 1.
    }
)

# Keeps the projection defined where directions are spared, or are copies of one another.
RIDGE = 1e-5


class Unedited(NamedTuple):
    """A question, with the run's own thought if that can stand for its reply with thinking."""

    question: Question
    thought: Trace | None

    @property
    def modes_to_ask(self) -> Sequence[bool]:
        return (False,) if self.thought else BOTH_MODES


def run_trials(run: "ExperimentRun", limit: int | None, removals: bool) -> None:
    questions = [each for each in run.reported if each.answer is not None]
    if not questions:
        raise RunError(
            f"No reported question in {run.folder.path} has an answer to grade replies by. Use a "
            "run of several questions that have answers."
        )
    constants = {"question_tail": QUESTION_TAIL, "most_removal_layers": REMOVAL_LAYERS}
    design = start_with_design(run, constants)
    run.settings["removal_layers"] = removal_layers(design.band)
    wanted = {
        MODES: take_evenly(questions, limit or DEFAULT_QUESTIONS),
        REMOVAL: take_evenly(questions, limit or DEFAULT_REMOVALS),
    }
    run.plan(wanted)
    # An imported thought was not drawn with the random numbers that the removals share.
    thoughts = {} if run.study.traces else run.first_traces
    unedited = {q.id: Unedited(q, thoughts.get(q.id)) for q in wanted[MODES]}
    work = partial(_unedited_rows, design, run.study)
    run.store(MODES, work, unedited, lambda each: len(each.modes_to_ask), thinks=True)
    removed = {q.id: q for q in wanted[REMOVAL]}
    if removals or not _too_weak(run, removed):
        work = partial(_ablated_rows, design, words_of(run.chat.vocabulary).of_token, run.study)
        run.store(REMOVAL, work, removed, lambda _: len(BOTH_MODES) * len(REMOVED), thinks=True)
    else:
        run.plan({REMOVAL: []})


def _too_weak(run: "ExperimentRun", questions: dict[str, Question]) -> bool:
    """Whether the unedited model is too seldom right on these for a drop to show."""
    rows = pd.concat(table.to_pandas() for table in run.trials.tables())
    unedited = rows[(rows["experiment"] == MODES) & rows["question_id"].isin(questions)]
    return weakness(graded(unedited, questions, run.chat.vocabulary)) is not None


def removal_layers(band: Sequence[int]) -> list[int]:
    """The band's ends and its middle. Each layer costs a readout at every step."""
    places = np.linspace(0, len(band) - 1, REMOVAL_LAYERS).round().astype(int)
    return sorted({band[place] for place in places})


def _unedited_rows(
    design: Design, study: Study, begun: Begun, worker: Worker, items: list[Unedited]
) -> Iterator[Update]:
    """Unedited replies, each with what the lenses read from the end of the question on."""
    model = worker.model
    readouts = {name: (worker.lenses[lens], at) for name, (lens, at) in design.readouts.items()}
    readouts[OUTPUT] = worker.lenses[OUTPUT], model.blocks - 1
    lenses = [SomeLayers(name, [layer], lens.transport) for name, (lens, layer) in readouts.items()]
    new = [(each.question, thinking) for each in items for thinking in each.modes_to_ask]
    jobs = [_job(model, study, *each, live=False) for each in new]
    replies, keys = yield from _replies(model, study, new, jobs, begun)
    reply_to = {(each.question.id, True): each.thought for each in items if each.thought}
    reply_to |= {(q.id, thinking): reply for (q, thinking), reply in zip(new, replies, strict=True)}
    asked = [(each.question, thinking) for each in items for thinking in BOTH_MODES]
    # Readings are keyed by question and sample, so each reply needs a number of its own.
    traces = [replace(reply_to[q.id, thinking], sample=n) for n, (q, thinking) in enumerate(asked)]
    starts = [max(question_span(model.chat, *each).stop - QUESTION_TAIL, 1) for each in asked]
    positions = [range(start, len(t.ids)) for start, t in zip(starts, traces, strict=True)]
    readings = read_traces(model, lenses, traces, positions).to_pandas().sort_values("position")
    tops = readings.groupby([*TRACE_KEY, "lens"])["top_ids"].agg(list)
    rows = [
        _row(MODES, NONE, thinking, trace)
        | {"read_from": start}
        | {column: tops[*trace.key, name] for name, column in TOP_COLUMNS.items()}
        for (_, thinking), trace, start in zip(asked, traces, starts, strict=True)
    ]
    yield Update(pa.Table.from_pylist(rows, THINKING_TRIALS), settled=keys)


def _ablated_rows(
    design: Design,
    word_of: np.ndarray,
    study: Study,
    begun: Begun,
    worker: Worker,
    questions: list[Question],
) -> Iterator[Update]:
    """Replies in both modes, under each direction's ablation. `word_of` is `Words.of_token`."""
    model, lenses, layers = worker.model, design.lenses(worker), removal_layers(design.band)
    asked = [each for each in product(questions, BOTH_MODES) for _ in REMOVED]
    labels = REMOVED * (len(asked) // len(REMOVED))
    jobs = [_job(model, study, *each, live=True) for each in asked]
    ablation = LiveAblation(model, lenses, layers, word_of, labels, [job.seed for job in jobs])
    traces, keys = yield from _replies(model, study, asked, jobs, begun, ablation)
    rows = [
        _row(REMOVAL, label, thinking, trace)
        for (_, thinking), label, trace in zip(asked, labels, traces, strict=True)
    ]
    yield Update(pa.Table.from_pylist(rows, THINKING_TRIALS), settled=keys)


def _job(model: Model, study: Study, question: Question, thinking: bool, live: bool) -> Job:
    """The job of one reply. It has the random numbers of the run's own first thought."""
    job = trace_job(model.chat, study, question, 0, thinking)
    if not live:
        return job
    # Without a thought, the silent steps are taken while the question is being read.
    return replace(job, live_from=question_span(model.chat, question, thinking).start)


def _replies(
    model: Model,
    study: Study,
    asked: Sequence[tuple[Question, bool]],
    jobs: Sequence[Job],
    begun: Begun,
    live: LiveEdit | None = None,
) -> Generator[Update, None, tuple[list[Trace], list[str]]]:
    """A trace for each job, and their texts' keys."""
    branches, keys = yield from finish_together(model, study, jobs, begun, live)
    return [
        model.chat.trace(q, 0, job.prompt_ids, b.output_ids, b.ending or "stop", mode)
        for (q, mode), job, b in zip(asked, jobs, branches, strict=True)
    ], keys


def _row(experiment: str, direction: str, thinking: bool, trace: Trace) -> dict[str, Any]:
    return vars(trace) | {"experiment": experiment, "direction": direction, "thinking": thinking}


class LiveAblation:
    """A `LiveEdit` that removes the words that the state holds but is not about to write.

    At each layer, a row's state is read through its lens, and the span of its top 10 tokens'
    directions is projected out. Words among the unedited twin's top 10 next tokens are spared, in
    every spelling. A `random` row works out what the Jacobian lens would remove from it, and moves
    as far in a random direction instead. Each job has a direction in `labels`, and one of `seeds`.
    """

    def __init__(
        self,
        model: Model,
        lenses: Mapping[str, Lens],
        layers: Sequence[int],
        word_of: np.ndarray,
        labels: Sequence[str],
        seeds: Sequence[int],
    ) -> None:
        self.layers = layers
        self._model, self._lenses, self._labels = model, lenses, labels
        device = model.head.device
        self._word_of = torch.tensor(word_of, device=device)
        self._random = torch.stack([random_direction(s, model.width) for s in seeds]).to(device)
        self._is_random = torch.tensor([label == RANDOM for label in labels], device=device)

    def label(self, job: int) -> str:
        return f"{self._labels[job]} at {list(self.layers)}"

    def step(self, jobs: Sequence[int], twin: Tensor) -> StateHook:
        spared = self._word_of[self._model.head.best(twin, TOP_K)[1]]
        random, is_random = self._random[list(jobs)], self._is_random[list(jobs), None]
        rows_of: dict[str, list[int]] = {}
        for row, job in enumerate(jobs):
            rows_of.setdefault(LOGIT if self._labels[job] == LOGIT else JACOBIAN, []).append(row)

        def hook(layer: int, states: Tensor) -> Tensor:
            held = states.flatten(0, 1).to(random.device, torch.float32)
            silent = torch.empty_like(held)
            for name, rows in rows_of.items():
                silent[rows] = self._silent(self._lenses[name], layer, held[rows], spared[rows])
            silent = torch.where(is_random, silent.norm(dim=-1, keepdim=True) * random, silent)
            return (held - silent).to(states).view_as(states)

        return hook

    def _silent(self, lens: Lens, layer: int, states: Tensor, spared: Tensor) -> Tensor:
        _, tokens = self._model.head.top(transported(lens, states, layer), TOP_K)
        unspoken = (self._word_of[tokens][:, :, None] != spared[:, None]).all(-1)
        return projection(
            states, directions(self._model, lens, tokens, layer) * unspoken[..., None]
        )


def projection(states: Tensor, spans: Tensor) -> Tensor:
    """The part of each state [row, width] in its own span [row, rank, width] of unit or 0 rows."""
    gram = spans @ spans.mT + RIDGE * torch.eye(spans.shape[1], device=spans.device)
    return (torch.linalg.solve(gram, spans @ states[:, :, None]) * spans).sum(1)
