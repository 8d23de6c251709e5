"""Results as text on standard output. Users' and models' text is shown, and never acted on."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from rich import box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from forelens.console import printable
from forelens.experiments.base import Experiment, experiment
from forelens.experiments.effects import NONE
from forelens.questions.question_set import QuestionSet
from forelens.records import RAW, Verdict
from forelens.report.comparison import Comparison, verdict_table
from forelens.report.content import (
    NO_VERDICT,
    accuracy,
    by_topic,
    depth_notes,
    halves,
    headline_scores,
    in_brief,
    left_out,
    published_line,
    unverified_notes,
)
from forelens.report.explorer import ThoughtView
from forelens.report.peek import Peek
from forelens.report.results import Results
from forelens.scoring.conclusions import QUESTIONS
from forelens.scoring.intervals import LEAST_QUESTIONS, TOO_FEW
from forelens.scoring.metrics import FORESIGHT, LIFT_VERDICTS, headline_measures
from forelens.scoring.verdicts import ONE_KIND
from forelens.settings import TOP_K
from forelens.store.locations import without_folders
from forelens.wording import (
    MISSING,
    REASONING,
    capitalised,
    counted,
    figure,
    listed,
    with_interval,
)

MOST_LINES, LEAST_ROWS = 35, 3
LOSSES_SHOWN = 3

QUESTIONS_SHOWN = 5
CHARACTERS_SHOWN = 300

_COLOURS = {"yes": "green", "no": "red"}

WORDS_PER_CELL = 3
MAP_ROWS = 12
# The worst rank that each shade stands for.
_SHADES = {1: "█", 10: "▓", 100: "▒", 1000: "░"}
_MARGIN = len("layer 100–109 ")


def print_results(results: Results) -> None:
    """One table and the answers. The rest is in the report."""
    scorecard, manifest = results.scorecard, results.manifest
    totals = scorecard.totals
    above: list[Text | str] = [
        _bold(f"{without_folders(manifest.model.name)}, {REASONING[manifest.model.reasoning]}"),
        f"{counted(totals.questions, 'question')}: {halves(scorecard)}",
    ]
    losses = f"{totals.cut_off:,} of {counted(totals.traces, 'thought')} were cut off."
    notes = [accuracy(totals), losses, *unverified_notes(manifest), *depth_notes(scorecard)]
    if results.study.preset == "replication":
        notes.insert(0, published_line(scorecard))
    if any(each.answer == TOO_FEW for each in results.conclusions):
        notes.append(f"A verdict takes {LEAST_QUESTIONS} reported questions, or as many a kind.")
    answers = [_answer(QUESTIONS[each.topic], [each]) for each in results.conclusions]
    _print_summary(above, _score_table(results), answers, " ".join(notes), results.report_path)


def print_findings(results: Results, command: str) -> None:
    """The answers of the experiment that this command runs, and the figures of the first."""
    started = results.scorecard.experiments
    (name,) = (name for name in started if experiment(name).command == command)
    record, findings = experiment(name), started[name]
    topics = by_topic([each for each in findings.verdicts if each.against is None])
    answers = [_answer(record.topics[topic].question, each) for topic, each in topics.items()]
    notes = " ".join(f"{each}." for each in left_out(findings.counts)[:LOSSES_SHOWN])
    if any(each.answer == TOO_FEW for each in findings.verdicts):
        notes += f" A verdict takes {LEAST_QUESTIONS} questions that can be scored."
    notes += " The report has every figure, and counts all that was left out."
    table = _effect_table(findings.effects, record)
    _print_summary([_bold(record.title)], table, answers, notes.strip(), results.report_path)


def print_comparison(comparison: Comparison) -> None:
    for name, run in comparison.runs.items():
        print_line(
            f"{name}: {run.scorecard.totals.reported:,} reported. {accuracy(run.scorecard.totals)}"
        )
    differences = comparison.differences.iterrows()
    if differing := [f"{name} ({', '.join(values)})" for name, values in differences]:
        print_line(f"Settings that differ: {'; '.join(differing)}.")
    print_table(verdict_table(comparison).drop(columns=["questions", "lifts"]))
    print_line("\n" + " ".join(comparison.notes))
    print_path("Report", comparison.report_path, gap="")


def _print_summary(
    above: Sequence[Text | str],
    table: pd.DataFrame,
    answers: Sequence[Text],
    notes: str,
    page: Path,
) -> None:
    """A table that would take it past `MOST_LINES` loses its last rows, and says so."""
    grid = Table.grid(padding=(0, 1))
    grid.add_column()
    grid.add_column(overflow="fold")
    for number, answer in enumerate(answers, 1):
        grid.add_row(f"{number}.", answer)
    heading = [Text(printable(each)) if isinstance(each, str) else each for each in above]
    for rows in range(len(table), min(len(table), LEAST_ROWS) - 1, -1):
        more = f"The report has {counted(len(table) - rows, 'more row')}." * (rows < len(table))
        shown = [_as_table(table[:rows])] if rows else []
        summary = Group(*heading, *shown, Text(more), grid, Text(f"\n{printable(notes)}"))
        if len(Console().render_lines(summary)) < MOST_LINES:
            break
    print_block(summary)
    print_path("Report", page, gap="")


def _answer(question: str, verdicts: Sequence[Verdict]) -> Text:
    def word(verdict: Verdict) -> Text:
        colour = _COLOURS.get(verdict.answer, "yellow")
        return Text(capitalised(verdict.answer) + ".", f"bold {colour}")

    if len(verdicts) > 1:
        parts = (Text.assemble(f"{capitalised(e.metric or '')}: ", word(e)) for e in verdicts)
        return Text("\n").join([_bold(question), *parts])
    (verdict,) = verdicts
    gap = " " if verdict.answer in NO_VERDICT else "\n"
    evidence = "" if verdict.answer in (ONE_KIND, TOO_FEW) else gap + printable(in_brief(verdict))
    return Text.assemble(_bold(question), " ", word(verdict), evidence)


def _score_table(results: Results) -> pd.DataFrame:
    """The best readout first."""
    scores = headline_scores(results.scorecard).set_index("lens")
    columns = {
        f"{measure.metric} lift [95%]": {
            row.Index: with_interval(row.lift, row.low, row.high)
            for row in measure.rows(scores).itertuples()
        }
        for measure in LIFT_VERDICTS
    }
    _, raw, _ = headline_measures(results.study.horizons)
    columns[f"raw@{raw.horizon} (floor)"] = {
        row.Index: f"{figure(row.value)} ({figure(row.floor)})"
        for row in raw.rows(scores).itertuples()
    }
    order = FORESIGHT.rows(scores)["lift"].sort_values(ascending=False, kind="stable").index
    return pd.DataFrame(columns).loc[order].reset_index(names="readout")


def _effect_table(effects: pd.DataFrame, record: Experiment) -> pd.DataFrame:
    """The first outcome that has a verdict, at dose 1 if it has doses."""
    for topic in record.topics.values():
        rows = effects[
            (effects["experiment"] == topic.part) & (effects["outcome"] == topic.outcome)
        ]
        if len(rows):
            break
    else:
        return pd.DataFrame()
    along, title = rows[record.along], topic.outcome
    if record.along != "dose" and along.notna().any():
        curves = rows[along.isin(np.linspace(0, 1, 5))].pivot_table(
            "value", record.series, record.along
        )
        return curves.map(figure).rename(columns="at {:.0%}".format).reset_index(names=title)
    if along.notna().any():
        rows, title = rows[along == 1], f"{title} at dose 1"
    labels = rows[["condition", record.series]]
    values = [with_interval(r.value, r.low, r.high, signed=False) for r in rows.itertuples()]
    labels = labels.loc[:, ~labels.isin(["", NONE]).all()].rename(columns={"series": "readout"})
    return labels.assign(**{title: values})


def _bold(text: str) -> Text:
    return Text(printable(text), style="bold")


def print_questions(question_set: QuestionSet) -> None:
    questions = question_set.questions
    kinds = Counter(question.kind for question in questions).most_common()
    answered = sum(question.answer is not None for question in questions)
    print_heading(f"{counted(len(questions), 'question')}, {answered:,} with an answer")
    print_line("Kinds: " + listed([f"{kind} ({count:,})" for kind, count in kinds]))
    if question_set.mapping:
        print_table(pd.DataFrame(question_set.mapping.items(), columns=["read as", "column"]))
    print_heading(f"The first {min(len(questions), QUESTIONS_SHOWN)}")
    rows = [
        (q.id, q.kind, _opening(q.text), MISSING if q.answer is None else _opening(q.answer))
        for q in questions[:QUESTIONS_SHOWN]
    ]
    print_table(pd.DataFrame(rows, columns=["id", "kind", "question", "answer"]))
    if question_set.notes:
        print_heading("Notes")
        print_items(question_set.notes)


def _opening(text: str) -> str:
    rest = len(text) - CHARACTERS_SHOWN
    if rest <= 0:
        return text
    return f"{text[:CHARACTERS_SHOWN]}… ({counted(rest, 'more character')})"


def print_peek(peek: Peek) -> None:
    thought, trace = peek.thought, peek.trace
    print_heading(f"{peek.model}, {REASONING[peek.reasoning]}")
    if peek.reasoning != RAW:
        print_line(peek.question.text)
        print_heading("The thought" + (", cut off by the token budget" if trace.cut_off else ""))
    print_line("".join(thought.texts[trace.thought_start : trace.thought_end]))
    if reply := thought.reply:
        print_heading("Then it wrote")
        print_line(reply)
    if len(thought.positions):
        print_heading("What each lens reads, at the layer that foresees most in this thought")
        print_line(
            f"Its top {WORDS_PER_CELL} after each token. word+N is a new word among its first "
            f"{TOP_K} content words, written N tokens later."
        )
        print_block(_reading_table(thought))
    for title, picture in _rank_maps(thought, peek.ranks, Console().width):
        print_heading(title)
        print_block(picture)


def _reading_table(thought: ThoughtView) -> Table:
    table = new_table()
    table.add_column("at", justify="right", style="dim")
    table.add_column("token", overflow="fold", max_width=14)
    readouts = [thought.focus[lens] for lens in thought.lenses]
    for readout in readouts:
        lens, layer = thought.readouts[readout]
        table.add_column(Text(f"{printable(lens)}, layer {layer}"), overflow="fold")
    for at, position in enumerate(thought.positions.tolist()):
        cells = (_cell(thought, at, readout) for readout in readouts)
        table.add_row(str(position), Text(_visible(thought.texts[position])), *cells)
    return table


def _rank_maps(thought: ThoughtView, ranks: pd.DataFrame, width: int) -> Iterator[tuple[str, Text]]:
    """A title and a picture for each word and lens. A cell shows the best rank that it covers."""
    room = max(width - _MARGIN, 1)
    for word, _, title, grid in thought.rank_grids(ranks):
        columns = np.array_split(np.arange(grid.shape[1]), min(grid.shape[1], room))
        starts = [column[0] for column in columns]
        lines = []
        for layers in np.array_split(grid.index, min(len(grid), MAP_ROWS)):
            best = np.fmin.reduceat(grid.loc[layers].min().to_numpy(), starts)
            band = "–".join(map(str, sorted({layers[0], layers[-1]})))
            lines.append(f"layer {band}".ljust(_MARGIN) + "".join(map(_shade, best)))
        written = set(thought.occurrences(word))
        marks = "".join("^" if written.intersection(column) else " " for column in columns)
        key = "  ".join(f"{shade} top {worst:,}" for worst, shade in _SHADES.items())
        span = f"positions {grid.columns[0]} to {grid.columns[-1]}"
        layer, position = grid.stack().idxmin()
        lines += [
            "written".ljust(_MARGIN) + marks,
            f"{key}; {span}",
            f"Best: rank {grid.loc[layer, position]:,.0f} at layer {layer}, position {position}.",
        ]
        yield title, Text("\n".join(lines))


def _cell(thought: ThoughtView, at: int, readout: int) -> Text:
    tokens = thought.top[at, readout, :WORDS_PER_CELL].tolist()
    labels = {thought.words.of_token[t]: Text(_label(thought, t)) for t in tokens}
    for word in thought.top_words[at, readout, thought.hits[at, readout]].tolist():
        written = thought.written_at(at, word)
        label = _label(thought, thought.trace.ids[written])
        labels[word] = Text(f"{label}+{written - thought.positions[at]}", style="bold reverse")
    return Text(" ").join(labels.values())


def _label(thought: ThoughtView, token: int) -> str:
    return _visible(printable(thought.vocabulary.label(token)))


def _visible(label: str) -> str:
    spelled = label.replace("\n", "↵").replace("\t", "⇥")
    return spelled.strip() or "␣" * len(spelled) or "·"


def _shade(rank: float) -> str:
    return next((shade for worst, shade in _SHADES.items() if rank <= worst), "·")


def print_heading(text: str) -> None:
    print_block(Text(f"\n{printable(text)}", style="bold"))


def print_line(text: str) -> None:
    print_block(Text(printable(text)))


def print_items(texts: Iterable[str]) -> None:
    grid = Table.grid(padding=(0, 1))
    grid.add_column()
    grid.add_column(overflow="fold")
    for text in texts:
        grid.add_row("-", Text(printable(text)))
    print_block(grid)


def new_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def print_table(frame: pd.DataFrame) -> None:
    print_block(_as_table(frame))


def _as_table(frame: pd.DataFrame) -> Padding:
    drawn = new_table()
    for name in frame.columns:
        drawn.add_column(Text(printable(name)), overflow="fold")
    for row in frame.itertuples(index=False):
        drawn.add_row(*(Text(printable(str(cell))) for cell in row))
    return Padding(drawn, (1, 0, 0, 0), expand=False)


def print_path(label: str, path: Path, gap: str = "\n") -> None:
    # Unbroken, so that the path can be clicked or copied.
    Console().print(Text(f"{gap}{label}: {printable(str(path))}"), soft_wrap=True)


def print_block(content: RenderableType) -> None:
    """Print without the padding that tables leave at the ends of lines."""
    console = Console(markup=False, highlight=False, emoji=False)
    rows = [
        Text.assemble(*((part.text, part.style or "") for part in parts))
        for parts in console.render_lines(content, pad=False)
    ]
    for row in rows:
        row.rstrip()
    console.print(Text("\n").join(rows), soft_wrap=True)
