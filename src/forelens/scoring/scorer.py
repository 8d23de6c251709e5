"""From a finished run folder to its scorecard."""

from dataclasses import replace

import pandas as pd

from forelens.errors import RunError, SettingsError
from forelens.runs.folder import RunFolder
from forelens.scoring import accounting, tables
from forelens.scoring.agreement import agreement_table
from forelens.scoring.layers import ChosenLayers, choose_layers, chosen_readouts
from forelens.scoring.measures import FAMILIES, LAG_WINDOWS, RAW_AT_24, REPORT, SELECT
from forelens.scoring.scorecard import Scorecard
from forelens.scoring.survey import Survey
from forelens.scoring.verdicts import Judge
from forelens.seeds import digest
from forelens.study import Study


def score_run(folder: RunFolder, study: Study | None = None) -> Scorecard:
    """Score a run, with the horizons and margins of `study` if one is given."""
    manifest = folder.read_manifest()
    study = _rescored(manifest.study, study or manifest.study)
    survey = Survey(folder, manifest)
    if not survey.questions:
        raise RunError(f"{folder.path} holds no questions. Run the same command again.")

    scores, layers, chosen = _score_every_layer(survey, study)
    published, foresight = (survey.readouts.only(chosen[family]) for family in FAMILIES)
    reported = survey.chosen_layers(published, foresight, study.horizons)
    comparisons = tables.comparison_table(reported, chosen)
    agreement = agreement_table(survey.sites, survey.halves[REPORT], published, foresight)
    windows = [lags for lags in LAG_WINDOWS if lags[-1] <= manifest.study.reach]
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
        lags=tables.lag_table(
            foresight.names, {lags: survey.lag_window(foresight, lags) for lags in windows}
        ),
        agreement=agreement,
        by_question=tables.question_table(survey, reported, chosen),
        split=survey.split,
        chosen_layers=layers,
        verdicts=judge.verdicts(),
        counts=counts,
        unread_traces=survey.unread_traces,
        notes=accounting.notes(survey, scores, counts),
        question_digests={q.id: digest(q.history, q.text) for q in survey.questions},
        margins=dict(zip(FAMILIES, (study.published_margin, study.margin), strict=True)),
        experiments={},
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


def _score_every_layer(
    survey: Survey, study: Study
) -> tuple[pd.DataFrame, ChosenLayers, tables.Chosen]:
    names = survey.readouts.names
    # Layers are chosen at one horizon, whether or not the study shows it.
    select = survey.every_layer(SELECT, sorted({*study.horizons, RAW_AT_24.horizon}))
    layers = choose_layers(survey.manifest, names, select)
    chosen = {family: chosen_readouts(names, layers, family) for family in FAMILIES}
    select = {
        m: o for m, o in select.items() if m.family == "foresight" or m.horizon in study.horizons
    }
    halves = [tables.score_table(survey, SELECT, select, chosen)]
    del select
    halves.append(
        tables.score_table(survey, REPORT, survey.every_layer(REPORT, study.horizons), chosen)
    )
    return pd.concat(halves, ignore_index=True), layers, chosen
