"""Let the model think. A trace depends on the settings, its question and its sample alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from forelens.forecast import ThinkingForecast
from forelens.models.chat import Chat
from forelens.models.decoding import Job, decode_resumably
from forelens.models.model import Model
from forelens.progress import progress_bar
from forelens.records import Question, Trace, TraceKey, Written
from forelens.seeds import seed_for
from forelens.study import Study


def settled(study: Study, chat: Chat) -> Study:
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
