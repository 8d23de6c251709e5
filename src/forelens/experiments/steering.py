"""Run steering trials through the decoding loop, and give a row for each of their arms."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from forelens.experiments.arms import Arms, arms_of
from forelens.experiments.trials import Trial
from forelens.lenses.interface import Lens
from forelens.models.decoding import Branch, Job, decode_all
from forelens.models.edits import Edit
from forelens.models.model import Model
from forelens.runs.tables import IDS
from forelens.scoring.experiments.steering import PLANT_LAGS
from forelens.scoring.experiments.trials import PLANT, REMOVE
from forelens.study import Sampling

SWAP_TOKENS = 64

STEERING_TRIALS = pa.schema(
    {
        "experiment": pa.string(),
        "question_id": pa.string(),
        "trial": pa.int32(),
        "skipped": pa.string(),
        "position": pa.int32(),
        "token": pa.int32(),
        "unrelated": pa.int32(),
        "middle": pa.int32(),
        "lag": pa.int32(),
        "foreseen_by": pa.string(),
        "direction": pa.string(),
        "dose": pa.float64(),
        "output_ids": IDS,
        "ending": pa.string(),
        "log_probs": pa.list_(pa.float32()),
    }
)


def run_trials(
    model: Model,
    lenses: Mapping[str, Lens],
    norms: Mapping[int, float],
    sampling: Sampling,
    questions: Sequence[Sequence[Trial]],
) -> pa.Table:
    """`questions` holds each question's trials. One that is skipped gives one row, saying why."""
    runnable = [trial for trials in questions for trial in trials if not trial.skipped]
    results = iter(_branches(model, lenses, norms, sampling, runnable) if runnable else [])
    rows = [
        row | {"trial": number}
        for trials in questions
        for number, trial in enumerate(trials)
        for row in _rows(trial, [] if trial.skipped else next(results))
    ]
    return pa.Table.from_pylist(rows, STEERING_TRIALS)


def _branches(
    model: Model,
    lenses: Mapping[str, Lens],
    norms: Mapping[int, float],
    sampling: Sampling,
    trials: Sequence[Trial],
) -> list[list[Branch]]:
    arms = Arms(model, lenses, norms, trials)
    results = decode_all(model, [_job(trial, arms.edits(trial)) for trial in trials], sampling)
    planted = [pair for pair in zip(trials, results, strict=True) if pair[0].experiment == PLANT]
    _score_fluency(model, sampling, planted)
    return results


def _job(trial: Trial, edits: Sequence[Edit | None]) -> Job:
    if trial.experiment == REMOVE:
        return Job(trial.ids, edits=edits, score_from=trial.positions.stop)
    budget = PLANT_LAGS[-1] if trial.experiment == PLANT else SWAP_TOKENS
    return Job(trial.ids, budget, trial.seed, edits)


def _score_fluency(
    model: Model, sampling: Sampling, planted: Sequence[tuple[Trial, list[Branch]]]
) -> None:
    """Give each branch the log probabilities of its text to the unedited model."""
    # Branches often write the same text, which is scored once.
    alike: dict[tuple[int, ...], list[Branch]] = {}
    for trial, branches in planted:
        for branch in branches:
            alike.setdefault((*trial.ids, *branch.output_ids), []).append(branch)
    jobs = [Job(ids, score_from=len(ids) - len(same[0].output_ids)) for ids, same in alike.items()]
    for same, (scored,) in zip(alike.values(), decode_all(model, jobs, sampling), strict=True):
        for branch in same:
            branch.log_probs = scored.log_probs


def _rows(trial: Trial, branches: Sequence[Branch]) -> Iterator[dict[str, Any]]:
    if trial.skipped:
        yield {name: getattr(trial, name) for name in ("experiment", "question_id", "skipped")}
        return
    for arm, branch in zip(arms_of(trial.experiment), branches, strict=True):
        yield vars(trial) | {"position": trial.positions[-1]} | arm._asdict() | vars(branch)
