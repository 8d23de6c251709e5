"""`forelens thinking`: a finished run's questions, with thinking and without."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from forelens.errors import RunError
from forelens.experiments.design import Design
from forelens.experiments.thinking import (
    BOTH_MODES,
    QUESTION_TAIL,
    REMOVAL_LAYERS,
    REMOVED,
    removal_layers,
    run_modes,
    run_removals,
)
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
from forelens.questions import take_evenly
from forelens.records import Question
from forelens.report import Results
from forelens.runs.folder import RunFolder
from forelens.runs.storing import Begun, Update
from forelens.scoring.experiments.thinking import graded, weakness
from forelens.scoring.experiments.trials import MODES, REMOVAL, THINKING
from forelens.scoring.words import Words
from forelens.study import Study, require_whole

DEFAULT_REMOVALS = 48

_FIXED = {"question_tail": QUESTION_TAIL, "most_removal_layers": REMOVAL_LAYERS}


def thinking(
    run: str | Path | Results,
    *,
    limit: int | None = None,
    removals: bool = False,
    model: Any = None,
    tokenizer: Any = None,
    lenses: Sequence[Any] = (),
    device: str = "auto",
    ray: str | None = None,
    gpus_per_worker: int = 1,
    trust_remote_code: bool = False,
) -> Results:
    """Ask up to `limit` reported questions in both modes, doing only what is missing.

    By default that is 100, of which 48 are asked again with the silent content removed. `removals`
    does so even where the model is too seldom right for a drop to show. `model` and `lenses` are
    needed only where the run's own have moved, or were Python objects.
    """
    if limit is not None:
        require_whole("limit", limit)
    folder = RunFolder(run.path if isinstance(run, Results) else run)
    study = folder.read_manifest().study
    resources = Resources(model, tokenizer, lenses, device, ray, gpus_per_worker, trust_remote_code)
    with folder.writing():
        questions = [each for each in reported_questions(folder) if each.answer is not None]
        if not questions:
            raise RunError(
                f"No reported question in {folder.path} has an answer to grade replies by. Use a "
                "run of several questions that have answers."
            )
        wanted = {
            MODES: take_evenly(questions, limit or DEFAULT_LIMIT),
            REMOVAL: take_evenly(questions, limit or DEFAULT_REMOVALS),
        }
        with open_lab(folder, THINKING, _FIXED, resources) as lab:
            _store_trials(lab, wanted, removals)
        return score_and_report(folder, study)


def _store_trials(lab: Lab, wanted: dict[str, list[Question]], forced: bool) -> None:
    modes, removed = ({q.id: q for q in wanted[name]} for name in (MODES, REMOVAL))
    lab.settings["removal_layers"] = layers = removal_layers(lab.design.band)
    lab.plan(wanted)
    lab.store(
        MODES, partial(_modes, lab.design, lab.study), modes, lambda _: len(BOTH_MODES), thinks=True
    )
    if forced or not _too_weak(lab, removed):
        work = partial(
            _removals, lab.design, layers, Words(lab.chat.vocabulary).of_token, lab.study
        )
        lab.store(REMOVAL, work, removed, lambda _: len(BOTH_MODES) * len(REMOVED), thinks=True)
    else:
        lab.plan({REMOVAL: []})


def _too_weak(lab: Lab, questions: dict[str, Question]) -> bool:
    rows = pa.concat_tables(lab.folder.trials(THINKING).tables()).to_pandas()
    unedited = rows[(rows["experiment"] == MODES) & rows["question_id"].isin(questions)]
    return weakness(graded(unedited, questions, lab.chat.vocabulary)) is not None


def _modes(
    design: Design, study: Study, begun: Begun, worker: Worker, questions: list[Question]
) -> Iterator[Update]:
    readouts = {name: (worker.lenses[lens], at) for name, (lens, at) in design.readouts.items()}
    return run_modes(worker.model, readouts, study, questions, begun)


def _removals(
    design: Design,
    layers: list[int],
    word_of: np.ndarray,
    study: Study,
    begun: Begun,
    worker: Worker,
    questions: list[Question],
) -> Iterator[Update]:
    lenses = direction_lenses(worker, design)
    return run_removals(worker.model, lenses, layers, word_of, study, questions, begun)
