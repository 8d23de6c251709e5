"""The horizon slider's bars: a ready-made frame for each readout at each horizon."""

from typing import Any

import pandas as pd

from forelens.report.content.headline import SLIDER_METRICS
from forelens.report.content.palette import Palette
from forelens.report.content.wording import figure, lift_phrase

Frame = dict[str, dict[str, Any]]


def slider_frames(scores: pd.DataFrame, palette: Palette) -> dict[str, dict[str, list[Frame]]]:
    """By metric and then by readout, shortest horizon first."""
    scores = scores.sort_values("horizon")
    return {
        metric: {
            lens: [
                _frame(row)
                for row in scores[
                    (scores["metric"] == metric) & (scores["lens"] == lens)
                ].itertuples()
            ]
            for lens in palette
        }
        for metric in SLIDER_METRICS
    }


def _frame(row: Any) -> Frame:
    layer = "" if pd.isna(row.layer) else f" · layer {row.layer}"
    lengths = {
        "value": row.value,
        "floor": row.floor,
        "low": row.floor + row.low,
        "high": row.floor + row.high,
    }
    return {
        "texts": {"value": figure(row.value), "detail": lift_phrase(row) + layer},
        "lengths": {
            name: None if pd.isna(length) else round(min(max(length, 0), 1), 4)
            for name, length in lengths.items()
        },
    }
