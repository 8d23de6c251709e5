"""Let the model think. A trace depends on the settings, its question and its sample alone."""

import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace

from forelens.console import progress_bar
from forelens.decoding.engine import decode
from forelens.decoding.jobs import Branch, Job, LiveEdit
from forelens.forecast import ThinkingForecast
from forelens.model.chat import Chat
from forelens.model.model import Model
from forelens.records import Question, Trace, TraceKey, Written
from forelens.seeds import digest, seed_for
from forelens.settings import Sampling, Study
from forelens.store.updates import Update

REPORT_SECONDS = 0.5


def with_defaults(study: Study, chat: Chat) -> Study:
    """`study` with its sampling and token budget spelled out, from the model's family."""
    sampling = study.sampling(chat.convention.sampling)
    budget = study.max_new_tokens or chat.token_budget
    return replace(study, max_new_tokens=budget, **vars(sampling))


def trace_job(
    chat: Chat, study: Study, question: Question, sample: int, thinking: bool = True
) -> Job:
    """The prompt, the token budget and the random numbers of one trace."""
    budget = study.max_new_tokens or chat.token_budget
    seed = seed_for("trace", study.seed, question.id, sample)
    return Job(chat.prompt_ids(question, thinking), budget, seed)


def think(
    model: Model,
    study: Study,
    wanted: Sequence[tuple[Question, int]],
    begun: Mapping[str, tuple[int, ...]],
) -> Iterator[tuple[dict[str, Written], list[Trace]]]:
    """Yield, every so often, the thoughts that have grown and the traces that are finished."""
    chat = model.chat
    jobs = [trace_job(chat, study, question, sample) for question, sample in wanted]
    sampling = study.sampling(chat.convention.sampling)
    for written, finished in decode_resumably(model, jobs, sampling, begun):
        traces = [
            chat.trace(*wanted[at], jobs[at].prompt_ids, branch.output_ids, branch.ending or "stop")
            for at, branch in finished.items()
        ]
        yield written, traces


def think_in_memory(
    model: Model, study: Study, wanted: Sequence[tuple[Question, int]]
) -> list[Trace]:
    """The traces in the order of `wanted`, with progress shown and nothing saved."""
    forecast = ThinkingForecast(len(wanted), study.max_new_tokens or model.chat.token_budget, {})
    found: dict[TraceKey, Trace] = {}
    with progress_bar("Thinking", len(wanted)) as advance:
        for written, traces in think(model, study, wanted, {}):
            found |= {trace.key: trace for trace in traces}
            advance(len(traces), *forecast.update(written))
    return [found[question.id, sample] for question, sample in wanted]


def finish_together(
    model: Model,
    study: Study,
    jobs: Sequence[Job],
    begun: Mapping[str, tuple[int, ...]],
    live: LiveEdit | None = None,
) -> Generator[Update, None, tuple[list[Branch], list[str]]]:
    """Yield the texts as they grow, to be saved. Return each job's branch, and the texts' keys."""
    branches: dict[int, Branch] = {}
    keys: list[str] = []
    sampling = study.sampling(model.chat.convention.sampling)
    for written, finished in decode_resumably(model, jobs, sampling, begun, live):
        keys += [key for key, text in written.items() if text.ended]
        branches |= finished
        yield Update(written=written)
    return [branches[at] for at in range(len(jobs))], keys


def decode_resumably(
    model: Model,
    jobs: Sequence[Job],
    sampling: Sampling,
    begun: Mapping[str, tuple[int, ...]],
    live: LiveEdit | None = None,
) -> Iterator[tuple[dict[str, Written], dict[int, Branch]]]:
    """Yield what has grown, by key, and the jobs that have finished, by index.

    Each job has one branch, which goes on from its entry in `begun`. A key is a digest of all that
    decides the text, so a text that was begun under other settings is never taken up.
    """
    shared = digest(model.record.identity, vars(sampling), sorted(model.chat.stop_ids))
    keys = [
        digest(shared, list(job.prompt_ids), job.seed, job.max_new_tokens, live and live.label(n))
        for n, job in enumerate(jobs)
    ]
    resumed = [replace(job, begun=[begun.get(k, ())]) for job, k in zip(jobs, keys, strict=True)]
    grown: dict[int, Branch] = {}
    reported = -REPORT_SECONDS
    for advanced in decode(model, resumed, sampling, live=live):
        grown |= {index: branch for index, (branch,) in advanced.items()}
        finished = {index: branch for index, branch in grown.items() if branch.ending}
        due = time.monotonic() - reported >= REPORT_SECONDS
        if due or finished:
            told = grown if due else finished
            yield (
                {keys[n]: Written(tuple(b.output_ids), n in finished) for n, b in told.items()},
                finished,
            )
            grown = {index: branch for index, branch in grown.items() if index not in told}
            reported = time.monotonic() if due else reported
