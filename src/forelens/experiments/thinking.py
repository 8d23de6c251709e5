"""Ask each question with thinking and without: unedited, and with the silent content removed."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from forelens.experiments.design import question_span
from forelens.experiments.silencing import Silencer
from forelens.lenses.interface import Lens
from forelens.lenses.reading import read_traces
from forelens.models.decoding import Job, LiveEdit, decode_resumably
from forelens.models.model import Model
from forelens.records import Question, Trace
from forelens.runs.storing import Begun, Update
from forelens.runs.tables import IDS
from forelens.scoring.experiments.estimates import JACOBIAN, LOGIT, NONE, RANDOM
from forelens.scoring.experiments.trials import MODES, REMOVAL
from forelens.study import Study
from forelens.traces.thinking import trace_job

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
    }
)


@dataclass(frozen=True)
class _OneLayer:
    name: str
    layers: list[int]
    transport: Callable[[Tensor, int], Tensor]


def removal_layers(band: Sequence[int]) -> list[int]:
    """The band's ends and its middle. Each layer costs a readout at every step."""
    places = np.linspace(0, len(band) - 1, REMOVAL_LAYERS).round().astype(int)
    return sorted({band[place] for place in places})


def run_modes(
    model: Model,
    readouts: Mapping[str, tuple[Lens, int]],
    study: Study,
    questions: Sequence[Question],
    begun: Begun,
) -> Iterator[Update]:
    """Unedited replies, each with what the lenses read from the end of the question on."""
    lenses = [_OneLayer(name, [layer], lens.transport) for name, (lens, layer) in readouts.items()]
    asked = list(product(questions, BOTH_MODES))
    jobs = [_job(model, study, *each, live=False) for each in asked]
    traces, keys = yield from _replies(model, study, asked, jobs, begun)
    starts = [max(question_span(model.chat, *each).stop - QUESTION_TAIL, 1) for each in asked]
    positions = [range(start, len(t.ids)) for start, t in zip(starts, traces, strict=True)]
    readings = read_traces(model, lenses, traces, positions).to_pandas().sort_values("position")
    tops = readings.groupby(["sample", "lens"])["top_ids"].agg(list)
    rows = [
        _row(MODES, NONE, thinking, trace)
        | {"read_from": start}
        | {f"{name}_ids": tops[trace.sample, name] for name in readouts}
        for (_, thinking), trace, start in zip(asked, traces, starts, strict=True)
    ]
    yield Update(pa.Table.from_pylist(rows, THINKING_TRIALS), settled=keys)


def run_removals(
    model: Model,
    lenses: Mapping[str, Lens],
    layers: Sequence[int],
    word_of: np.ndarray,
    study: Study,
    questions: Sequence[Question],
    begun: Begun,
) -> Iterator[Update]:
    asked = [each for each in product(questions, BOTH_MODES) for _ in REMOVED]
    labels = REMOVED * (len(asked) // len(REMOVED))
    jobs = [_job(model, study, *each, live=True) for each in asked]
    silencer = Silencer(model, lenses, layers, word_of, labels, [job.seed for job in jobs])
    traces, keys = yield from _replies(model, study, asked, jobs, begun, silencer)
    rows = [
        _row(REMOVAL, label, thinking, trace)
        for (_, thinking), label, trace in zip(asked, labels, traces, strict=True)
    ]
    yield Update(pa.Table.from_pylist(rows, THINKING_TRIALS), settled=keys)


def _job(model: Model, study: Study, question: Question, thinking: bool, live: bool) -> Job:
    """Every reply to a question has the random numbers of the run's own first thought on it."""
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
    """A trace for each job, whose index stands in for the sample number, and their texts' keys."""
    chat, traces, keys = model.chat, {}, []
    sampling = study.sampling(chat.convention.sampling)
    for written, finished in decode_resumably(model, jobs, sampling, begun, live):
        keys += [key for key, text in written.items() if text.ended]
        for at, branch in finished.items():
            (question, thinking), ending = asked[at], branch.ending or "stop"
            traces[at] = chat.trace(
                question, at, jobs[at].prompt_ids, branch.output_ids, ending, thinking
            )
        yield Update(written=written)
    return [traces[at] for at in range(len(jobs))], keys


def _row(experiment: str, direction: str, thinking: bool, trace: Trace) -> dict[str, Any]:
    return vars(trace) | {"experiment": experiment, "direction": direction, "thinking": thinking}
