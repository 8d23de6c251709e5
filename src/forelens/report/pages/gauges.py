"""The small plots beside the verdicts: each interval against zero and the margin."""

from collections.abc import Sequence

from forelens.records import Verdict
from forelens.scoring.measures import FORESIGHT, TIMING


def gauges(verdicts: Sequence[Verdict], margin: float) -> dict[Verdict, dict[str, float]]:
    """Places from 0 to 1 on one shared scale, for each verdict that rests on a single lift."""
    intervals = {
        verdict: {"value": verdict.value, "low": verdict.low, "high": verdict.high}
        for verdict in verdicts
        if verdict.metric in (FORESIGHT.metric, TIMING.metric)
        and verdict.topic != "kinds"
        and verdict.value is not None
        and verdict.low is not None
        and verdict.high is not None
    }
    fixed = {"zero": 0.0, "margin-low": -margin, "margin-high": margin}
    places = [place for marks in (fixed, *intervals.values()) for place in marks.values()]
    least, most = min(places), max(places)
    return {
        verdict: {
            name: round((place - least) / (most - least), 4)
            for name, place in (marks | fixed).items()
        }
        for verdict, marks in intervals.items()
    }
