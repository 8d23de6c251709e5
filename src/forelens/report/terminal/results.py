"""Scored runs, their experiments and their comparisons."""

from collections.abc import Sequence

import pandas as pd

from forelens.records import Verdict
from forelens.report.comparison import Comparison, lift_table
from forelens.report.content.facts import accuracy, left_out, unverified_notes
from forelens.report.content.headline import by_topic, headline_scores
from forelens.report.content.published import published_table
from forelens.report.content.wording import REASONING, figure, with_interval
from forelens.report.results import Results
from forelens.report.terminal import show
from forelens.scoring.experiments.estimates import NONE
from forelens.scoring.measures import headline_measures
from forelens.scoring.verdicts.wording import counted


def print_results(results: Results) -> None:
    scorecard, manifest = results.scorecard, results.manifest
    counts = scorecard.counts
    show.heading(f"{manifest.model.name}, {REASONING[manifest.model.reasoning]}")
    show.line(
        f"{counted(counts['questions'], 'question')}, of which {counts['questions reported']:,} "
        f"reported. {accuracy(counts)}"
    )
    show.table(_score_table(results))
    show.line("\nA floor is what other questions’ readings score, and lift is the gain over it.")
    if results.study.preset == "replication":
        show.table(published_table(scorecard))
    _verdicts(results.verdicts)
    show.caveats(left_out(counts), [*unverified_notes(manifest), *manifest.notes, *scorecard.notes])
    show.report_path(results.report_path)


def print_findings(results: Results, experiment: str) -> None:
    findings = results.scorecard.experiments[experiment]
    for (name, outcome), rows in findings.effects.groupby(["experiment", "outcome"], sort=False):
        show.heading(f"{name}: {outcome}")
        show.table(_effect_table(rows))
    _verdicts(findings.verdicts)
    show.caveats(left_out(findings.counts), findings.notes)
    show.report_path(results.report_path)


def print_comparison(comparison: Comparison) -> None:
    show.table(lift_table(comparison.runs))
    show.heading("Do they differ?")
    show.items(comparison.sentences)
    show.report_path(comparison.report_path)


def _score_table(results: Results) -> pd.DataFrame:
    scores = headline_scores(results.scorecard).set_index("lens")
    foresight, *recalls = headline_measures(results.study.horizons)
    columns = {
        f"{measure.metric}@{measure.horizon}\n(floor)": {
            row.Index: f"{figure(row.value)} ({figure(row.floor)})"
            for row in measure.rows(scores).itertuples()
        }
        for measure in recalls
    }
    columns["foresight lift\n[95% interval]"] = {
        row.Index: with_interval(row.lift, row.low, row.high)
        for row in foresight.rows(scores).itertuples()
    }
    return pd.DataFrame(columns).reset_index(names="readout")


def _effect_table(rows: pd.DataFrame) -> pd.DataFrame:
    # Dose 0 is stored once for each direction, and is the same run in all of them.
    rows = rows.assign(direction=rows["direction"].mask(rows["dose"] == 0, NONE))
    rows = rows.drop_duplicates(["condition", "direction", "dose"])
    labels = rows[["condition", "direction"]].assign(
        dose=["" if pd.isna(dose) else f"{dose:g}" for dose in rows["dose"]]
    )
    labels = labels.loc[:, ~labels.isin(["", NONE]).all()]
    values = [with_interval(r.value, r.low, r.high, signed=False) for r in rows.itertuples()]
    return labels.assign(**{"value [95% interval]": values}, questions=rows["questions"])


def _verdicts(verdicts: Sequence[Verdict]) -> None:
    for topic in by_topic(verdicts):
        show.heading(topic.question)
        show.items(verdict.sentence for verdict in topic.main)
        if topic.secondary:
            show.line(f"  The report has {len(topic.secondary)} more, on the recall metrics.")
