"""The charts of one run, gathered into the report's figures."""

from collections.abc import Iterator

import pandas as pd

from forelens.names import ALL_KINDS, BASELINES, FREQUENT, LOGIT, NEXT_TOKEN, REPORT
from forelens.report.charts.plots import Axis, Chart, bars, lines, noted
from forelens.report.content.headline import SLIDER_METRICS, headline_scores
from forelens.report.content.palette import Palette
from forelens.report.content.wording import METRICS, figure, lift_phrase
from forelens.scoring.measures import FORESIGHT, PUBLISHED_METRICS, TIMING, Measure
from forelens.scoring.scorecard import Scorecard
from forelens.study import FORESIGHT_LAGS

LIFT = Axis("lift over the floor")
_RECALL = Axis("share of positions", share=True)
_OVERLAP = Axis("share in common", share=True)
_GAIN = Axis("difference in lift")


def study_figures(scorecard: Scorecard, palette: Palette, horizon: int) -> dict[str, list[Chart]]:
    """`horizon` is the one to use where a chart has room for only one."""
    scores = headline_scores(scorecard)
    reported = scorecard.scores[scorecard.scores["split"] == REPORT]
    reported = reported[~reported["lens"].isin([NEXT_TOKEN, FREQUENT])]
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
    """The lift's interval is moved up by the floor, so that it lies around the value."""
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
        yield bars(f"recall-{metric}", rows, palette, METRICS[metric], about, _RECALL)


def _horizon_curves(
    scores: pd.DataFrame, comparisons: pd.DataFrame, palette: Palette
) -> Iterator[Chart]:
    for metric in PUBLISHED_METRICS:
        rows = _as_recall(scores[scores["metric"] == metric])
        rows.loc[rows["lens"].isin(BASELINES), ["floor", "low", "high"]] = None
        about = "Dashed lines are the lenses’ floors."
        yield lines(f"horizons-{metric}", rows, palette, METRICS[metric], about, _RECALL, "horizon")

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
        yield bars(f"kinds-{metric}", recall, palette, METRICS[metric], about, _RECALL)
    for measure in (FORESIGHT, TIMING):
        name, lifts = f"kinds-{measure.metric}", as_lift(measure.rows(rows))
        yield bars(name, lifts, palette, METRICS[measure.metric], "By kind.", LIFT)


def _lifts(scores: pd.DataFrame, palette: Palette) -> Iterator[Chart]:
    floors = {FORESIGHT: "other questions’ readings", TIMING: "the same thought’s earlier readings"}
    for measure, floor in floors.items():
        rows, about = as_lift(measure.rows(scores)), f"The floor is {floor}."
        yield bars(measure.metric, rows, palette, METRICS[measure.metric], about, LIFT)


def _layers(reported: pd.DataFrame, palette: Palette, horizon: int) -> Iterator[Chart]:
    rows = reported[reported["kind"] == ALL_KINDS]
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
    rows = as_lift(lags.assign(lag=bands)[~lags["lens"].isin([NEXT_TOKEN, FREQUENT])])
    about = "New words in the top 10, by how far ahead they lie."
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
