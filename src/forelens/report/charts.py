"""Which charts a run, its experiments and a comparison of runs get."""

import re
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from forelens.experiments.base import experiment
from forelens.experiments.effects import NONE
from forelens.records import ALL_KINDS, JACOBIAN, LOGIT, REPORT, TEXT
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

MOST_CURVES_WITH_INTERVALS = 4

LIFT = Axis("lift over the floor")
_RECALL = Axis("share of positions", share=True)
_OVERLAP = Axis("share in common", share=True)
_GAIN = Axis("difference in lift")


def study_charts(scorecard: Scorecard, palette: Palette, horizon: int) -> Iterator[Chart]:
    """`horizon` is used where a chart has room for only one."""
    scores = headline_scores(scorecard)
    reported = scorecard.scores[scorecard.scores["split"] == REPORT]
    seeing = reported[~reported["lens"].isin(NULL_BASELINES)]
    yield from _lifts(scores[~scores["lens"].isin(NULL_BASELINES)], palette)
    yield from _recall_bars(scores, palette, horizon)
    yield from _horizon_curves(scores, scorecard.comparisons, palette)
    yield from _kinds(seeing, palette, horizon, scorecard.conclusions[0].lens)
    yield from _layers(seeing, palette, horizon)
    yield from _lags(scorecard.lags, palette)
    yield from _agreement(scorecard.agreement, palette)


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


def _kinds(
    reported: pd.DataFrame, palette: Palette, horizon: int, lead: str | None
) -> Iterator[Chart]:
    rows = reported[reported["chosen"] & (reported["kind"] != ALL_KINDS)]
    rows = rows.assign(group=rows["kind"])
    # These two are for the page, which has room for few bars a kind.
    published = _as_recall(Measure("raw", horizon).rows(rows[rows["lens"].isin((LOGIT, JACOBIAN))]))
    about = f"By kind, at horizon {horizon}. Upright marks are floors."
    yield bars("kinds-published", published, palette, METRICS["raw"].title, about, _RECALL)
    leading = as_lift(FORESIGHT.rows(rows[rows["lens"].isin((lead, TEXT))]))
    yield bars("kinds-leading", leading, palette, METRICS["foresight"].title, "By kind.", LIFT)
    for metric in SLIDER_METRICS:
        recall = _as_recall(Measure(metric, horizon).rows(rows))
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
    for metric, _ in LIFT_VERDICTS:
        lifts, title = as_lift(rows[rows["metric"] == metric]), f"{METRICS[metric].title} by layer"
        about = "Rings mark the layers that the other half chose."
        yield lines(f"layers-{metric}", lifts, palette, title, about, LIFT, "layer")
    recall = _as_recall(Measure("raw", horizon).rows(rows))
    about = f"Horizon {horizon}. Dashed lines are floors."
    yield lines("layers-raw", recall, palette, "Raw recall by layer", about, _RECALL, "layer")


def _lags(lags: pd.DataFrame, palette: Palette) -> Iterator[Chart]:
    bands = [
        str(first) if first == last else f"{first}–{last}"
        for first, last in zip(lags["first_lag"], lags["last_lag"], strict=True)
    ]
    lags = lags.assign(lag=bands)[~lags["lens"].isin(NULL_BASELINES)]
    timing = lags.assign(**{name: lags[f"timing_{name}"] for name in ("lift", "low", "high")})
    about = "New words in the list, by how many tokens ahead they lie."
    yield lines("lags", as_lift(lags), palette, "Foresight by lag", about, LIFT, "lag")
    yield lines("lags-timing", as_lift(timing), palette, "Timing by lag", about, LIFT, "lag")
    far = as_lift(lags[lags["first_lag"] >= FORESIGHT_LAGS.start])
    title = f"Foresight from lag {FORESIGHT_LAGS.start}"
    yield lines("lags-far", far, palette, title, about, LIFT, "lag")


def _agreement(agreement: pd.DataFrame, palette: Palette) -> Iterator[Chart]:
    """One panel for each lens, against the readouts that follow it."""
    for number, (lens, rows) in enumerate(agreement.groupby("lens", sort=False), 1):
        overlaps = noted(rows.assign(series=rows["other"], group=rows["measure"]), signed=False)
        title, about = f"Overlap with {lens}", "Each at its chosen layer."
        yield bars(f"agreement-{number}", overlaps, palette, title, about, _OVERLAP)


def experiment_charts(scorecard: Scorecard) -> Iterator[Chart]:
    """One for each outcome of each experiment."""
    for name, findings in scorecard.experiments.items():
        record = experiment(name)
        for (part, outcome), rows in findings.effects.groupby(
            ["experiment", "outcome"], sort=False
        ):
            rows = noted(rows.assign(series=rows[record.series].replace("", NONE)), signed=False)
            palette = palette_for([*scorecard.chosen_layers, *rows["series"]])
            is_curve = rows.groupby("series")[record.along].nunique().max() > 1
            is_crowded = is_curve and rows["series"].nunique() > MOST_CURVES_WITH_INTERVALS
            about = f"On up to {counted(rows['questions'].max(), 'question')}"
            about += "." if is_crowded else ", with 95% intervals."
            labels = palette, capitalised(outcome), about, Axis()
            file = chart_name(name, part, outcome)
            if is_curve:
                rows = rows.assign(low=np.nan, high=np.nan) if is_crowded else rows
                yield lines(file, rows, *labels, record.along)
            elif rows["condition"].ne("").any():
                yield bars(file, rows.assign(group=rows["condition"]), *labels)
            else:
                yield bars(file, rows, *labels)


def chart_name(experiment: str, part: str, outcome: str) -> str:
    return "-".join([experiment, part, *re.findall(r"\w+", outcome.lower())])


def comparison_charts(scorecards: Mapping[str, Scorecard]) -> list[Chart]:
    return [*_lifts_by_run(scorecards), *_layers_by_run(scorecards)]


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
