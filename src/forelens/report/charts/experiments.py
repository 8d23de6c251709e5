"""One panel for each outcome of each experiment, whatever those turn out to be."""

import re

import pandas as pd

from forelens.report.charts.plots import Axis, Chart, bars, lines, noted
from forelens.report.content.palette import palette_for
from forelens.scoring.scorecard import Scorecard
from forelens.scoring.verdicts.wording import capitalised, counted


def experiment_figures(scorecard: Scorecard) -> dict[str, list[Chart]]:
    figures: dict[str, list[Chart]] = {}
    for name, findings in scorecard.experiments.items():
        groups = findings.effects.groupby(["experiment", "outcome"], sort=False)
        for (experiment, outcome), rows in groups:
            figure = f"{name}-{experiment}"
            slug = "-".join(re.findall(r"\w+", outcome.lower()))
            panel = _panel(f"{figure}-{slug}", rows, list(scorecard.chosen_layers))
            figures.setdefault(figure, []).append(panel)
    return figures


def _panel(name: str, rows: pd.DataFrame, lenses: list[str]) -> Chart:
    experiment, outcome = rows.iloc[0][["experiment", "outcome"]]
    rows = noted(rows.assign(series=rows["direction"].replace("", "none")), signed=False)
    palette = palette_for([*lenses, *rows["series"]])
    title = capitalised(outcome)
    about = f"{experiment.capitalize()}: up to {counted(rows['questions'].max(), 'question')}."
    if rows.groupby("series")["dose"].nunique().max() > 1:
        return lines(name, rows, palette, title, about, Axis(), "dose")
    if rows["condition"].ne("").any():
        rows = rows.assign(group=rows["condition"])
    return bars(name, rows, palette, title, about, Axis())
