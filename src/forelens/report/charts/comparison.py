"""The charts that set several runs side by side."""

from collections.abc import Iterator, Mapping

import pandas as pd

from forelens.names import ALL_KINDS, BASELINES, OUTPUT, REPORT
from forelens.report.charts.plots import Chart, bars, lines
from forelens.report.charts.study import LIFT, as_lift
from forelens.report.content.headline import headline_scores
from forelens.report.content.palette import palette_for
from forelens.report.content.wording import METRICS
from forelens.scoring.measures import FORESIGHT, TIMING
from forelens.scoring.scorecard import Scorecard


def comparison_figures(scorecards: Mapping[str, Scorecard]) -> dict[str, list[Chart]]:
    return {"lifts": list(_lifts(scorecards)), "layers": list(_layers(scorecards))}


def _lifts(scorecards: Mapping[str, Scorecard]) -> Iterator[Chart]:
    scores = pd.concat(headline_scores(card).assign(group=run) for run, card in scorecards.items())
    scores = scores[~scores["lens"].isin(BASELINES) | (scores["lens"] == OUTPUT)]
    palette = palette_for(scores["lens"])
    for measure in (FORESIGHT, TIMING):
        name, rows = f"comparison-{measure.metric}", as_lift(measure.rows(scores))
        about = "Each lens at the layer that its own run chose."
        yield bars(name, rows, palette, METRICS[measure.metric], about, LIFT)


def _layers(scorecards: Mapping[str, Scorecard]) -> Iterator[Chart]:
    """One panel for each lens, with layers as a share of each model's depth."""
    parts = []
    for run, scorecard in scorecards.items():
        rows = FORESIGHT.rows(scorecard.scores)
        rows = as_lift(rows[(rows["split"] == REPORT) & (rows["kind"] == ALL_KINDS)])
        depth = ((rows["layer"] + 1) / (rows["layer"].max() + 1)).round(2)
        parts.append(rows.assign(series=run, depth=depth, ringed=rows["chosen"]))
    scores = pd.concat(parts)
    # Naming the lenses first keeps their colours from being given to runs.
    palette = palette_for([*scores["lens"], *scorecards])
    lenses = scores[~scores["lens"].isin(BASELINES)].groupby("lens", sort=False)
    for number, (lens, rows) in enumerate(lenses, 1):
        name, title = f"comparison-layers-{number}", f"Foresight by depth: {lens}"
        about = "Rings mark the chosen layers."
        yield lines(name, rows, palette, title, about, LIFT, "depth")
