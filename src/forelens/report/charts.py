"""Which charts a run, its experiments and a comparison of runs get."""

import re
from collections.abc import Iterator, Mapping

import pandas as pd

from forelens.records import ALL_KINDS, LOGIT, REPORT
from forelens.report.content import SLIDER_METRICS, Palette, headline_scores, palette_for
from forelens.report.plots import Axis, Chart, bars, lines, noted
from forelens.scoring.metrics import (
    FORESIGHT,
    LIFT_VERDICTS,
    METRICS,
    RECALL_METRICS,
    Measure,
)
from forelens.scoring.readouts import BASELINES, NULL_BASELINES
from forelens.scoring.scorecard import Scorecard
from forelens.settings import FORESIGHT_LAGS
from forelens.wording import capitalised, counted, figure, lift_phrase

LIFT = Axis("lift over the floor")
_RECALL = Axis("share of positions", share=True)
_OVERLAP = Axis("share in common", share=True)
_GAIN = Axis("difference in lift")


def study_figures(scorecard: Scorecard, palette: Palette, horizon: int) -> dict[str, list[Chart]]:
    """A run's charts, by figure. `horizon` is used where a chart has room for only one."""
    scores = headline_scores(scorecard)
    reported = scorecard.scores[scorecard.scores["split"] == REPORT]
    reported = reported[~reported["lens"].isin(NULL_BASELINES)]
    figures = {
        "slider": _recall_bars(scores, palette, horizon),
        "horizons": _horizon_curves(scores, scorecard.comparisons, palette),
        "kinds": _kinds(reported, palette, horizon),
        "foresight": _lifts(scores, palette),
        "layers": _layers(reported, palette, horizon),
        "lags": _lags(scorecard.lags, palette),
        "agreement": _agreement(scorecard.agreement, palette),
    }
    return {name: list(charts) for name, charts in figures.items()}


def as_lift(rows: pd.DataFrame) -> pd.DataFrame:
    lifts = rows.assign(series=rows["lens"], value=rows["lift"])
    return noted(lifts.drop(columns="floor"))


def _as_recall(rows: pd.DataFrame) -> pd.DataFrame:
    """Rows for a chart of values. The lift's interval is moved up by the floor."""
    return rows.assign(
        series=rows["lens"],
        low=(rows["floor"] + rows["low"]).clip(0, 1),
        high=(rows["floor"] + rows["high"]).clip(0, 1),
        note=[f"{figure(row.value)} · {lift_phrase(row)}" for row in rows.itertuples()],
    )


def _recall_bars(scores: pd.DataFrame, palette: Palette, horizon: int) -> Iterator[Chart]:
    for metric in SLIDER_METRICS:
        rows = _as_recall(Measure(metric, horizon).rows(scores))
        about = f"Horizon {horizon}. Upright marks are floors."
        yield bars(f"recall-{metric}", rows, palette, METRICS[metric].title, about, _RECALL)


def _horizon_curves(
    scores: pd.DataFrame, comparisons: pd.DataFrame, palette: Palette
) -> Iterator[Chart]:
    for metric in RECALL_METRICS:
        rows = _as_recall(scores[scores["metric"] == metric])
        rows.loc[rows["lens"].isin(BASELINES), ["floor", "low", "high"]] = None
        about = "Dashed lines are the lenses’ floors."
        yield lines(
            f"horizons-{metric}", rows, palette, METRICS[metric].title, about, _RECALL, "horizon"
        )

    rows = comparisons[(comparisons["metric"] == "skip_next") & (comparisons["against"] == LOGIT)]
    rows = noted(rows.assign(series=rows["lens"], value=rows["difference"]))
    title, about = "Gain over the logit lens", "Next token excluded, paired by question."
    yield lines("horizons-gain", rows, palette, title, about, _GAIN, "horizon")


def _kinds(reported: pd.DataFrame, palette: Palette, horizon: int) -> Iterator[Chart]:
    rows = reported[reported["chosen"] & (reported["kind"] != ALL_KINDS)]
    rows = rows.assign(group=rows["kind"])
    for metric in SLIDER_METRICS:
        recall = _as_recall(Measure(metric, horizon).rows(rows))
        about = f"By kind, at horizon {horizon}. Upright marks are floors."
        yield bars(f"kinds-{metric}", recall, palette, METRICS[metric].title, about, _RECALL)
    for measure in LIFT_VERDICTS:
        name, lifts = f"kinds-{measure.metric}", as_lift(measure.rows(rows))
        yield bars(name, lifts, palette, METRICS[measure.metric].title, "By kind.", LIFT)


def _lifts(scores: pd.DataFrame, palette: Palette) -> Iterator[Chart]:
    for measure, verdict in LIFT_VERDICTS.items():
        rows, about = as_lift(measure.rows(scores)), f"The floor is {verdict.floor}."
        yield bars(measure.metric, rows, palette, METRICS[measure.metric].title, about, LIFT)


def _layers(reported: pd.DataFrame, palette: Palette, horizon: int) -> Iterator[Chart]:
    rows = reported[reported["kind"] == ALL_KINDS].dropna(subset="layer")
    rows = rows.assign(ringed=rows["chosen"] & ~rows["lens"].isin(BASELINES))
    lifts, about = as_lift(FORESIGHT.rows(rows)), "Rings mark the chosen layers."
    yield lines("layers-foresight", lifts, palette, "Foresight by layer", about, LIFT, "layer")
    recall = _as_recall(Measure("raw", horizon).rows(rows))
    about = f"Horizon {horizon}. Dashed lines are floors."
    yield lines("layers-raw", recall, palette, "Raw recall by layer", about, _RECALL, "layer")


def _lags(lags: pd.DataFrame, palette: Palette) -> Iterator[Chart]:
    bands = [
        str(first) if first == last else f"{first}–{last}"
        for first, last in zip(lags["first_lag"], lags["last_lag"], strict=True)
    ]
    rows = as_lift(lags.assign(lag=bands)[~lags["lens"].isin(NULL_BASELINES)])
    about = "New words in the list, by how far ahead they lie."
    yield lines("lags", rows, palette, "Lag profile", about, LIFT, "lag")
    far = rows[rows["first_lag"] >= FORESIGHT_LAGS.start]
    title = f"Lag profile from lag {FORESIGHT_LAGS.start}"
    yield lines("lags-far", far, palette, title, "The same, on a finer scale.", LIFT, "lag")


def _agreement(agreement: pd.DataFrame, palette: Palette) -> Iterator[Chart]:
    """One panel for each lens, against the readouts that follow it."""
    for number, (lens, rows) in enumerate(agreement.groupby("lens", sort=False), 1):
        overlaps = noted(rows.assign(series=rows["other"], group=rows["measure"]), signed=False)
        title, about = f"Overlap with {lens}", "Each at its chosen layer."
        yield bars(f"agreement-{number}", overlaps, palette, title, about, _OVERLAP)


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


def comparison_figures(scorecards: Mapping[str, Scorecard]) -> dict[str, list[Chart]]:
    return {"lifts": list(_lifts_by_run(scorecards)), "layers": list(_layers_by_run(scorecards))}


def _lifts_by_run(scorecards: Mapping[str, Scorecard]) -> Iterator[Chart]:
    scores = pd.concat(headline_scores(card).assign(group=run) for run, card in scorecards.items())
    scores = scores[~scores["lens"].isin(NULL_BASELINES)]
    palette = palette_for(scores["lens"])
    for measure in LIFT_VERDICTS:
        name, rows = f"comparison-{measure.metric}", as_lift(measure.rows(scores))
        about = "Each lens at the layer that its own run chose."
        yield bars(name, rows, palette, METRICS[measure.metric].title, about, LIFT)


def _layers_by_run(scorecards: Mapping[str, Scorecard]) -> Iterator[Chart]:
    """One panel for each lens, with layers as a share of each model's depth."""
    parts = []
    for run, scorecard in scorecards.items():
        rows = FORESIGHT.rows(scorecard.scores)
        rows = rows[(rows["split"] == REPORT) & (rows["kind"] == ALL_KINDS)]
        rows = as_lift(rows.dropna(subset="layer"))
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
