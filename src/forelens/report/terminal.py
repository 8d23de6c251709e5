"""Results as text, on standard output."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd
from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from forelens.escaping import printable
from forelens.questions import QuestionSet
from forelens.records import Verdict
from forelens.report.comparison import Comparison, lift_table
from forelens.report.facts import accuracy, left_out, unverified_lenses
from forelens.report.headline import by_topic, headline_scores
from forelens.report.peek import Peek
from forelens.report.peek_text import rank_maps, reading_table
from forelens.report.published import published_table
from forelens.report.results import Results
from forelens.report.wording import MISSING, REASONING, figure, with_interval
from forelens.scoring.measures import headline_measures
from forelens.scoring.wording import counted, listed

QUESTIONS_SHOWN = 5


def print_results(results: Results) -> None:
    scorecard, manifest = results.scorecard, results.manifest
    counts = scorecard.counts
    _heading(f"{manifest.model.name}, {REASONING[manifest.model.reasoning]}")
    _line(
        f"{counted(counts['questions'], 'question')}, of which {counts['questions reported']:,} "
        f"reported. {accuracy(counts)}"
    )
    _table(_score_table(results))
    _line("\nA floor is what other questions’ readings score, and lift is the gain over it.")
    if results.study.preset == "replication":
        _table(published_table(scorecard))
    _verdicts(results.verdicts)
    unverified = [f"The lens {name} is unverified." for name in unverified_lenses(manifest)]
    _caveats(left_out(counts), [*unverified, *manifest.notes, *scorecard.notes])
    _where(results.report_path)


def print_findings(results: Results, experiment: str) -> None:
    findings = results.scorecard.experiments[experiment]
    for (name, outcome), rows in findings.effects.groupby(["experiment", "outcome"], sort=False):
        _heading(f"{name}: {outcome}")
        labels = rows[["condition", "direction"]].assign(
            dose=["" if pd.isna(dose) else f"{dose:g}" for dose in rows["dose"]]
        )
        values = [with_interval(r.value, r.low, r.high, signed=False) for r in rows.itertuples()]
        labels = labels.loc[:, labels.ne("").any()]
        _table(labels.assign(**{"value [95% interval]": values}, questions=rows["questions"]))
    _verdicts(findings.verdicts)
    _caveats(left_out(findings.counts), findings.notes)
    _where(results.report_path)


def print_comparison(comparison: Comparison) -> None:
    _table(lift_table(comparison.runs))
    _heading("Do they differ?")
    _items(comparison.sentences)
    _where(comparison.report_path)


def print_peek(peek: Peek) -> None:
    thought, trace = peek.thought, peek.trace
    _heading(f"{peek.model}, {REASONING[peek.reasoning]}")
    _line(peek.question.text)
    _heading("The thought" + (", cut off by the token budget" if trace.cut_off else ""))
    _line("".join(thought.texts[trace.thought_start : trace.thought_end]))
    if reply := thought.reply:
        _heading("Then it wrote")
        _line(reply)
    if len(thought.positions):
        _heading("What each lens reads, at the layer that foresees most in this thought")
        _line("Its first words; word+N is a new word in its top 10, written N tokens later.")
        _print(reading_table(thought))
    for title, picture in rank_maps(thought, peek.ranks, Console().width):
        _heading(title)
        _print(picture)


def print_questions(question_set: QuestionSet) -> None:
    questions = question_set.questions
    kinds = Counter(question.kind for question in questions).most_common()
    answered = sum(question.answer is not None for question in questions)
    _heading(f"{counted(len(questions), 'question')}, {answered:,} with an answer")
    _line("Kinds: " + listed([f"{kind} ({count:,})" for kind, count in kinds]))
    if question_set.mapping:
        _table(pd.DataFrame(question_set.mapping.items(), columns=["read as", "column"]))
    _heading(f"The first {min(len(questions), QUESTIONS_SHOWN)}")
    rows = [
        (q.id, q.kind, _opening(q.text), MISSING if q.answer is None else _opening(q.answer))
        for q in questions[:QUESTIONS_SHOWN]
    ]
    _table(pd.DataFrame(rows, columns=["id", "kind", "question", "answer"]))
    _caveats([], question_set.notes)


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


def _opening(text: str, length: int = 300) -> str:
    rest = len(text) - length
    return text if rest <= 0 else f"{text[:length]}… ({counted(rest, 'more character')})"


def _verdicts(verdicts: Sequence[Verdict]) -> None:
    for topic in by_topic(verdicts):
        _heading(topic.question)
        _items(verdict.sentence for verdict in topic.main)
        if topic.secondary:
            _line(f"  The report has {len(topic.secondary)} more, on the recall metrics.")


def _caveats(losses: Sequence[str], notes: Sequence[str]) -> None:
    for title, lines in (("Left out or flagged", losses), ("Notes", notes)):
        if lines:
            _heading(title)
            _items(lines)


def _where(report: Path) -> None:
    # Unbroken, so that the path can be clicked or copied.
    Console().print(Text(f"\nReport: {printable(str(report))}"), soft_wrap=True)


def _heading(text: str) -> None:
    _print(Text(f"\n{printable(text)}", style="bold"))


def _line(text: str) -> None:
    _print(Text(printable(text)))


def _items(lines: Iterable[str]) -> None:
    grid = Table.grid(padding=(0, 1))
    grid.add_column()
    grid.add_column(overflow="fold")
    for line in lines:
        grid.add_row("-", Text(printable(line)))
    _print(grid)


def _table(frame: pd.DataFrame) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in frame.columns:
        table.add_column(Text(printable(name)), overflow="fold")
    for row in frame.itertuples(index=False):
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    _print(Padding(table, (1, 0, 0, 0), expand=False))


def _print(content: RenderableType) -> None:
    """Print without the padding that tables leave at the ends of lines."""
    console = Console(markup=False, highlight=False, emoji=False)
    lines = [
        Text.assemble(*((part.text, part.style or "") for part in line))
        for line in console.render_lines(content, pad=False)
    ]
    for line in lines:
        line.rstrip()
    console.print(Text("\n").join(lines), soft_wrap=True)
