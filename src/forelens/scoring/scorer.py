"""From a finished run folder to its scorecard."""

from dataclasses import replace

import pandas as pd

from forelens.errors import SettingsError
from forelens.names import REPORT
from forelens.runs.folder import RunFolder
from forelens.scoring.experiments import score_experiments
from forelens.scoring.measures import LAG_WINDOWS, PUBLISHED_METRICS, RAW_AT_24, margins
from forelens.scoring.metrics.agreement import agreement_table
from forelens.scoring.scorecard import Scorecard
from forelens.scoring.summary import accounting, tables
from forelens.scoring.summary.layers import ChosenLayers, choose_layers, chosen_readouts, is_chosen
from forelens.scoring.survey import Survey
from forelens.scoring.verdicts.judge import Judge
from forelens.seeds import digest
from forelens.study import Study


def score_run(folder: RunFolder, study: Study | None = None) -> Scorecard:
    """Score a run, with the horizons and margins of `study` if one is given."""
    manifest = folder.read_manifest()
    study = _rescored(manifest.study, study or manifest.study)
    survey = Survey(folder, manifest)
    scores, layers = _score_every_layer(survey, study)

    chosen = {
        family: survey.readouts.only(chosen_readouts(survey.readouts.names, layers, family))
        for family in ("published", "foresight")
    }
    reported = survey.chosen_layers(chosen, study.horizons)
    comparisons = tables.comparison_table(reported, chosen)
    agreement = agreement_table(survey.sites, survey.halves[REPORT], **chosen)
    windows = {
        lags: survey.lag_window(chosen["foresight"], lags)
        for lags in LAG_WINDOWS
        if lags[-1] <= manifest.study.reach
    }

    judge = Judge(
        scores=scores,
        comparisons=comparisons,
        agreement=agreement,
        lenses=list(layers),
        study=study,
        reasoning=manifest.model.reasoning,
        questions=len(survey.questions),
    )
    counts = accounting.count(survey, scores)
    return Scorecard(
        scores=scores,
        comparisons=comparisons,
        lags=tables.lag_table(chosen["foresight"].names, windows),
        agreement=agreement,
        by_question=tables.question_table(survey, reported, chosen),
        split=survey.split,
        chosen_layers=layers,
        verdicts=judge.verdicts(),
        counts=counts,
        unread_traces=survey.unread_traces,
        notes=accounting.notes(survey, scores, counts),
        question_digests={q.id: digest(q.history, q.text) for q in survey.questions},
        margins=margins(study),
        experiments=score_experiments(folder, survey, layers),
    )


def _rescored(stored: Study, wanted: Study) -> Study:
    """The stored study, with the settings that can change without reading again."""
    if wanted.reach > stored.reach:
        raise SettingsError(
            f"This run's positions have {stored.reach} tokens of thought after them, too few for "
            f"a horizon of {wanted.reach}. Use horizons up to {stored.reach}, or start a new run."
        )
    return replace(
        stored,
        horizons=wanted.horizons,
        margin=wanted.margin,
        published_margin=wanted.published_margin,
    )


def _score_every_layer(survey: Survey, study: Study) -> tuple[pd.DataFrame, ChosenLayers]:
    # Layers are chosen at one horizon, whether or not the study shows it.
    horizons = sorted({*study.horizons, RAW_AT_24.horizon})
    scores = pd.concat(
        tables.score_table(survey, half, survey.every_layer(half, horizons))
        for half in survey.halves
    )
    layers = choose_layers(survey.manifest, scores)
    shown = scores["horizon"].isin(study.horizons) | ~scores["metric"].isin(PUBLISHED_METRICS)
    scores = scores[shown].reset_index(drop=True)
    return scores.assign(chosen=is_chosen(scores, layers)), layers
