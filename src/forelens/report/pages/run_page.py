"""Gather everything that `report.html` shows."""

from forelens.report.charts.experiments import experiment_figures
from forelens.report.charts.export import export_figures
from forelens.report.charts.study import study_figures
from forelens.report.content.facts import (
    experiment_facts,
    run_facts,
    unverified_lenses,
    without_folders,
)
from forelens.report.content.headline import all_verdicts, by_topic, headline_scores
from forelens.report.content.palette import palette_for
from forelens.report.content.published import published_table
from forelens.report.explorer.examples import select_examples
from forelens.report.explorer.selection import pack_thoughts
from forelens.report.pages.gauges import gauges
from forelens.report.pages.rendering import render
from forelens.report.pages.slider import slider_frames
from forelens.runs.folder import RunFolder
from forelens.scoring.measures import headline_measures
from forelens.scoring.scorecard import Scorecard
from forelens.study import Study


def run_page(folder: RunFolder, scorecard: Scorecard, study: Study) -> str:
    """The page, whose charts are saved in the folder as they are drawn."""
    manifest = folder.read_manifest()
    scores = headline_scores(scorecard)
    palette = palette_for(scores["lens"])
    _, raw, _ = headline_measures(study.horizons)
    figures = study_figures(scorecard, palette, raw.horizon) | experiment_figures(scorecard)
    held = pack_thoughts(folder, manifest, scorecard)
    return render(
        "report.html",
        model=without_folders(manifest.model.name),
        reasoning=manifest.model.reasoning,
        versions=manifest.versions,
        study=study,
        counts=scorecard.counts,
        topics=by_topic(all_verdicts(scorecard)),
        gauges=gauges(scorecard.verdicts, study.margin),
        lens_kinds={lens.kind for lens in manifest.lenses},
        unverified=unverified_lenses(manifest),
        facts=run_facts(manifest, scorecard),
        palette=palette,
        horizon=raw.horizon,
        slider=slider_frames(scores, palette),
        published=published_table(scorecard) if study.preset == "replication" else None,
        charts=export_figures(figures, folder.path),
        experiments=scorecard.experiments,
        experiment_facts={
            name: experiment_facts(findings, manifest.study)
            for name, findings in scorecard.experiments.items()
        },
        thoughts=list(held),
        packed=list(held.values()),
        examples=select_examples(list(held)),
    )
