"""Differences in lift between runs, at each run's own chosen layers.

Two runs are paired over the questions that both report, by id and text, or on request by id alone.
Runs that share too few are compared as independent samples, with their intervals' half-widths added
in quadrature. A comparison gives many verdicts, so each interval is widened for their number.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any

import pandas as pd

from forelens.records import OUTPUT, TEXT
from forelens.scoring.intervals import LEAST_QUESTIONS, Effect, Interval, mean_interval
from forelens.scoring.metrics import RECALL_METRICS, TIMING, Measure, headline_measures
from forelens.scoring.scorecard import Scorecard
from forelens.scoring.verdicts import caveat, difference_claim
from forelens.wording import capitalised, counted, lens_phrase, with_interval

SAME_READINGS = "same readings"

_COLUMNS = [
    *("run", "lens", "against_run", "against", "metric", "horizon", "lift", "against_lift"),
    *("difference", "low", "high", "questions", "targets", "paired"),
]


@dataclass(frozen=True)
class RunComparison:
    """Differences between runs, as a table and in sentences."""

    table: pd.DataFrame
    """run, lens, against_run, against, metric, horizon, lift, against_lift, difference, low, high,
    questions, targets, paired. Each run is set against every earlier one. The rows that have a
    verdict also have its answer, and the corrected_low and corrected_high that it rests on."""
    sentences: list[str]
    """One for each verdict."""
    notes: list[str]


def compare_runs(scorecards: Mapping[str, Scorecard], pair_by_id: bool = False) -> RunComparison:
    """Compare the runs, which are given by the names that they go by."""
    lifts = {name: _lifts(scorecard, pair_by_id) for name, scorecard in scorecards.items()}
    rows = [
        {"run": run, "lens": lens, "against_run": earlier, "against": against, **measure._asdict()}
        | _difference(lifts[run][lens, measure], lifts[earlier][against, measure])
        for earlier, run in combinations(scorecards, 2)
        for lens, against in _lens_pairs(scorecards[run], scorecards[earlier])
        for measure in (measure for name, measure in lifts[run] if name == lens)
        if (against, measure) in lifts[earlier]
    ]
    table = pd.DataFrame(rows, columns=_COLUMNS)
    judged = table[[_is_judged(row, table) for row in table.itertuples()]] if rows else table
    verdicts = pd.DataFrame(
        [_verdict(row, scorecards, len(judged), pair_by_id) for row in judged.itertuples()],
        judged.index,
        ["answer", "corrected_low", "corrected_high", "sentence"],
    )
    sentences = verdicts.pop("sentence").tolist()
    notes = [_summary(judged.join(verdicts))] if len(judged) else []
    notes += [
        f"{name} has no reported position, and can't be compared."
        for name in scorecards
        if not lifts[name]
    ]
    notes += _on_pairing(scorecards, table, pair_by_id)
    return RunComparison(table.join(verdicts), sentences, notes)


def _summary(judged: pd.DataFrame) -> str:
    differing, paired = judged["answer"].isin(["better", "worse"]).sum(), judged[judged["paired"]]
    sentence = (
        f"The runs differ in {differing} of these {len(judged)} comparisons, whose intervals are "
        "widened to hold all at once."
    )
    if len(paired):
        most = counted(paired["questions"].max(), "question")
        sentence += f" Paired figures rest on up to {most} that both runs report."
    return sentence


def _on_pairing(
    scorecards: Mapping[str, Scorecard], table: pd.DataFrame, pair_by_id: bool
) -> Iterator[str]:
    for (earlier, theirs), (run, ours) in combinations(scorecards.items(), 2):
        shared = ours.question_digests.keys() & theirs.question_digests.keys()
        changed = sum(ours.question_digests[n] != theirs.question_digests[n] for n in shared)
        differ = f"{changed:,} of the {len(shared):,} ids that {run} and {earlier} share"
        rows = table[(table["run"] == run) & (table["against_run"] == earlier)]
        if pair_by_id and not rows["paired"].any():
            yield (
                f"{run} and {earlier} report too few of the same ids to be paired. Give both the "
                "same seed, and the same ids and kinds in the same order."
            )
        elif pair_by_id:
            yield f"Questions are paired by id alone. The prompts differ for {differ}."
        elif changed:
            yield (
                f"The prompts differ for {differ}. If these are versions of the same questions, "
                "--pair-by-id pairs them."
            )


def _lifts(scorecard: Scorecard, by_id: bool) -> dict[tuple[str, Measure], pd.DataFrame]:
    """The questions that have a lift, indexed by what pairs them."""
    table = scorecard.by_question
    ids = table["question_id"]
    table = table.set_index(ids if by_id else ids + ids.map(scorecard.question_digests).astype(str))
    groups = table.groupby(["lens", "metric", "horizon"], sort=False)
    return {
        (lens, Measure(metric, horizon)): rows[["lift", "donor_variance", "targets"]].dropna()
        for (lens, metric, horizon), rows in groups
    }


def _lens_pairs(ours: Scorecard, theirs: Scorecard) -> Iterator[tuple[str, str]]:
    """The lenses to compare: those of one name, and then those that only one run has."""
    a, b = ours.chosen_layers, theirs.chosen_layers
    yield from ((lens, lens) for lens in a if lens in b)
    yield from product((lens for lens in a if lens not in b), (lens for lens in b if lens not in a))
    if TEXT in ours.reading_digests.keys() & theirs.reading_digests.keys() - a.keys():
        yield TEXT, TEXT
    yield OUTPUT, OUTPUT


def _difference(ours: pd.DataFrame, theirs: pd.DataFrame) -> dict[str, Any]:
    shared = ours.index.intersection(theirs.index)
    paired = len(shared) >= max(min(LEAST_QUESTIONS, len(ours), len(theirs)), 1)
    if paired:
        ours, theirs = ours.loc[shared], theirs.loc[shared]
    a, b = (mean_interval(side["lift"], side["donor_variance"].mean()) for side in (ours, theirs))
    if paired:
        # However the two runs' noise is correlated, their difference varies at least this much.
        spreads = [math.sqrt(side["donor_variance"].mean()) for side in (ours, theirs)]
        difference = mean_interval(ours["lift"] - theirs["lift"], (spreads[0] - spreads[1]) ** 2)
    else:
        mean, half_width = a.mean - b.mean, math.hypot(a.high - a.mean, b.high - b.mean)
        difference = Interval(mean, mean - half_width, mean + half_width)
    return {
        "lift": a.mean,
        "against_lift": b.mean,
        "difference": difference.mean,
        "low": difference.low,
        "high": difference.high,
        "questions": min(len(ours), len(theirs)),
        "targets": min(ours["targets"].sum(), theirs["targets"].sum()),
        "paired": paired,
    }


def _is_judged(row: Any, table: pd.DataFrame) -> bool:
    """Foresight, timing and two measures of recall, at horizons that both runs have."""
    pair = table[(table["run"] == row.run) & (table["against_run"] == row.against_run)]
    horizons = pair.loc[pair["metric"].isin(RECALL_METRICS), "horizon"].tolist() or [0]
    return (row.metric, row.horizon) in (TIMING, *headline_measures(horizons))


def _verdict(
    row: Any, scorecards: Mapping[str, Scorecard], verdicts: int, pair_by_id: bool
) -> tuple[str, float, float, str]:
    ours, theirs = scorecards[row.run], scorecards[row.against_run]
    measure = Measure(row.metric, row.horizon)
    margin = ours.margins[measure.family]
    effect = Effect(row.difference, row.low, row.high, row.questions, row.targets, margin)
    effect = effect.among(verdicts)
    lens = f"{lens_phrase(row.lens)} in {row.run}"
    against = f"{lens_phrase(row.against)} in {row.against_run}"
    if ours.reading_digests[row.lens] == theirs.reading_digests[row.against]:
        answer = SAME_READINGS
        claim = f"{capitalised(lens)} and {against} read the same traces alike"
        rest = f" Only the scoring of {measure.phrase} can differ."
    else:
        answer = effect.judge_difference()
        claim, rest = difference_claim(answer, lens, against, measure), caveat(effect, answer)
    basis = (
        f"paired{' by id' * pair_by_id} over {counted(row.questions, 'shared question')}"
        if row.paired
        else "unpaired, as the runs share too few reported questions"
    )
    figures = with_interval(effect.mean, effect.low, effect.high)
    sentence = f"{claim}: the difference in lift is {figures}, {basis}.{rest}"
    return answer, effect.low, effect.high, sentence
