"""`forelens steer`: remove, plant and swap words in a finished run."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from forelens.experiments import trials as choose
from forelens.experiments.arms import DOSES, arms_of
from forelens.experiments.design import Design, state_norms
from forelens.experiments.lexicon import Lexicon
from forelens.experiments.steering import SWAP_TOKENS, run_trials
from forelens.experiments.trials import REMOVALS_A_QUESTION, WINDOW, Trial
from forelens.names import SELECT
from forelens.pipeline.lab import (
    DEFAULT_LIMIT,
    Lab,
    Resources,
    direction_lenses,
    open_lab,
    reported_questions,
)
from forelens.pipeline.reporting import score_and_report
from forelens.pipeline.workers import Worker
from forelens.questions import split_halves, take_evenly
from forelens.records import Question, Trace
from forelens.report import Results
from forelens.runs.folder import RunFolder
from forelens.runs.storing import Begun, Update
from forelens.scoring.experiments.steering import can_swap
from forelens.scoring.experiments.trials import PLANT, REMOVE, STEERING, SWAP
from forelens.scoring.words import Words
from forelens.study import Study, require_choice, require_whole

EXPERIMENTS = (REMOVE, PLANT, SWAP)
# Median norms are measured on the starts of a few traces.
NORM_TRACES, NORM_TOKENS = 8, 256

_FIXED = {
    "doses": DOSES,
    "window": WINDOW,
    "removals_a_question": REMOVALS_A_QUESTION,
    "swap_tokens": SWAP_TOKENS,
}


def steer(
    run: str | Path | Results,
    *,
    limit: int = DEFAULT_LIMIT,
    only: str | Sequence[str] = EXPERIMENTS,
    model: Any = None,
    tokenizer: Any = None,
    lenses: Sequence[Any] = (),
    device: str = "auto",
    ray: str | None = None,
    gpus_per_worker: int = 1,
    trust_remote_code: bool = False,
) -> Results:
    """Edit up to `limit` reported questions in each experiment, doing only what is missing.

    `model` and `lenses` are needed only where the run's own have moved, or were Python objects.
    """
    only = [only] if isinstance(only, str) else only
    require_whole("limit", limit)
    for experiment in only or [""]:
        require_choice("Each experiment", experiment, EXPERIMENTS)
    folder = RunFolder(run.path if isinstance(run, Results) else run)
    study = folder.read_manifest().study
    resources = Resources(model, tokenizer, lenses, device, ray, gpus_per_worker, trust_remote_code)
    with folder.writing():
        reported = reported_questions(folder)
        wanted = {
            name: take_evenly([q for q in reported if name != SWAP or can_swap(q)], limit)
            for name in EXPERIMENTS
            if name in only
        }
        with open_lab(folder, STEERING, _FIXED, resources) as lab:
            _store_trials(lab, wanted)
        return score_and_report(folder, study)


def _store_trials(lab: Lab, wanted: dict[str, list[Question]]) -> None:
    # A question's first sample.
    traces = {trace.question_id: trace for trace in reversed(lab.folder.read_traces())}
    first = lab.folder.read_questions()[: lab.design.first_questions]
    thoughts = (t.ids[t.thought_start : t.thought_end] for t in (traces[q.id] for q in first))
    lexicon = Lexicon(Words(lab.chat.vocabulary), thoughts)
    if "norms" not in lab.settings:
        halves = split_halves(first, lab.study.seed)
        held_out = [question for question in first if halves[question.id] == SELECT] or first
        texts = [traces[q.id].ids[:NORM_TOKENS] for q in take_evenly(held_out, NORM_TRACES)]
        (lab.settings["norms"],) = lab.pool.map(partial(_norms, lab.design), [texts])
    lab.plan(wanted)
    work = partial(_run, lab.design, lab.settings["norms"], lab.study)
    for experiment, questions in wanted.items():
        trials = _trials(lab, experiment, [(q, traces[q.id]) for q in questions], lexicon)
        lab.store(experiment, work, trials, _rows)


def _trials(
    lab: Lab, experiment: str, asked: Sequence[tuple[Question, Trace]], lexicon: Lexicon
) -> dict[str, list[Trial]]:
    seed = lab.study.seed
    if experiment == PLANT:
        return {q.id: [choose.planting(trace, lexicon, lab.study)] for q, trace in asked}
    if experiment == SWAP:
        return {q.id: [choose.swapping(q, trace, lab.chat, lexicon, seed)] for q, trace in asked}
    tops = choose.stored_tops(lab.folder, lab.design, [trace for _, trace in asked])
    return {q.id: choose.removals(trace, tops[q.id], lexicon, seed) for q, trace in asked}


def _rows(trials: list[Trial]) -> int:
    return sum(len(arms_of(trial.experiment)) for trial in trials if not trial.skipped)


def _norms(design: Design, worker: Worker, texts: Sequence[Sequence[int]]) -> Iterator[list[float]]:
    yield state_norms(worker.model, texts, design.band)


def _run(
    design: Design,
    norms: list[float],
    study: Study,
    _: Begun,
    worker: Worker,
    questions: list[list[Trial]],
) -> Iterator[Update]:
    model, by_layer = worker.model, dict(zip(design.band, norms, strict=True))
    sampling = study.sampling(model.chat.convention.sampling)
    yield Update(run_trials(model, direction_lenses(worker, design), by_layer, sampling, questions))
