"""The names of what is measured."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from forelens.study import FORESIGHT_LAGS, Study

PUBLISHED_METRICS = ("raw", "skip_next", "not_next")
# The metrics of one family share a chosen layer and a margin.
FAMILY_OF = dict.fromkeys(PUBLISHED_METRICS, "published") | {
    "foresight": "foresight",
    "timing": "foresight",
}
LAG_WINDOWS = (range(1, 2), range(2, 4), range(4, 9), range(9, 17), range(17, 25), range(25, 49))


class Measure(NamedTuple):
    """A metric at a horizon."""

    metric: str
    horizon: int

    @property
    def family(self) -> str:
        return FAMILY_OF[self.metric]

    def rows(self, table: pd.DataFrame) -> pd.DataFrame:
        return table[(table["metric"] == self.metric) & (table["horizon"] == self.horizon)]


FORESIGHT = Measure("foresight", FORESIGHT_LAGS[-1])
TIMING = Measure("timing", FORESIGHT_LAGS[-1])
RAW_AT_24 = Measure("raw", 24)


def margins(study: Study) -> dict[str, float]:
    """By family."""
    return {"published": study.published_margin, "foresight": study.margin}


def headline_measures(horizons: Sequence[int]) -> list[Measure]:
    """The measures on which verdicts compare lenses."""
    nearest = min(horizons, key=lambda horizon: abs(horizon - RAW_AT_24.horizon))
    return [FORESIGHT, Measure("raw", nearest), Measure("skip_next", max(horizons))]
