"""The stages of a run, one at a time and in memory.

`model` is anything that `load_model` takes; load it once to call several stages.
"""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from forelens.errors import SettingsError
from forelens.lenses.reading import read_traces
from forelens.lenses.resolving import resolve_lenses
from forelens.models.loading import model_name
from forelens.pipeline.workers import Worker, chat_for
from forelens.progress import notify
from forelens.records import Question, Trace
from forelens.runs.positions import read_positions
from forelens.study import Study
from forelens.traces.thinking import think_in_memory


def generate(
    model: Any, questions: Sequence[Question | str], *, tokenizer: Any = None, **settings: Any
) -> list[Trace]:
    """Let the model think. `settings` are `Study`'s, such as `samples` and `temperature`."""
    study = Study(model=model_name(model), **settings)
    worker = Worker(study, model, chat_for(study, model, tokenizer), ())
    asked = [questions] if isinstance(questions, Question | str) else questions
    wanted = [
        (each if isinstance(each, Question) else Question(str(number), each), sample)
        for number, each in enumerate(asked, 1)
        for sample in range(study.samples)
    ]
    if len({(question.id, sample) for question, sample in wanted}) < len(wanted):
        raise SettingsError("Two questions have the same id. Give each its own.")
    return think_in_memory(worker.model, study, wanted)


def read(
    model: Any,
    traces: Sequence[Trace],
    lenses: Sequence[Any] = ("logit", "jacobian"),
    *,
    tokenizer: Any = None,
    **settings: Any,
) -> pd.DataFrame:
    """Each lens's top tokens at each layer. `settings` are `Study`'s, such as `positions`."""
    study = Study(model=model_name(model), lenses=lenses, **settings)
    resolved = resolve_lenses(study.lenses, study.model)
    worker = Worker(study, model, chat_for(study, model, tokenizer), resolved)
    positions = [read_positions(trace, study) for trace in traces]
    if unread := positions.count([]):
        notify(f"{unread} of {len(traces)} thoughts are too short to have a position to read.")
    return read_traces(worker.model, list(worker.lenses.values()), traces, positions).to_pandas()
