"""Let the model think. A trace depends on the settings, its question and its sample alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from forelens.models.chat import Chat
from forelens.models.decoding import Job, decode
from forelens.models.model import Model
from forelens.records import Question, Trace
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
    model: Model, study: Study, wanted: Sequence[tuple[Question, int]]
) -> Iterator[list[Trace]]:
    """After every decoding step, yield the traces that it finished, if any."""
    chat = model.chat
    jobs = [trace_job(chat, study, question, sample) for question, sample in wanted]
    for finished in decode(model, jobs, study.sampling(chat.convention.sampling)):
        yield [
            chat.trace(*wanted[at], jobs[at].prompt_ids, branch.output_ids, branch.ending or "stop")
            for at, (branch,) in finished
        ]
