"""Results as text on standard output. Users' and models' text is shown, and never acted on."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from forelens.console import printable
from forelens.experiments.base import experiment
from forelens.experiments.effects import NONE
from forelens.questions.question_set import QuestionSet
from forelens.records import Verdict
from forelens.report.comparison import Comparison, lift_table, verdict_table
from forelens.report.content import (
    accuracy,
    by_topic,
    depth_notes,
    headline_scores,
    left_out,
    published_line,
    unverified_notes,
)
from forelens.report.explorer import ThoughtView
from forelens.report.peek import Peek
from forelens.report.results import Results
from forelens.scoring.conclusions import QUESTIONS
from forelens.scoring.metrics import LIFT_VERDICTS, headline_measures
from forelens.scoring.scorecard import Scorecard
from forelens.settings import TOP_K
from forelens.wording import (
    MISSING,
    REASONING,
    capitalised,
    claim_and_evidence,
    counted,
    figure,
    listed,
    with_interval,
)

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
    print_heading(f"{manifest.model.name}, {REASONING[manifest.model.reasoning]}")
    print_line(
        f"{counted(totals.questions, 'question')}, of which {totals.reported:,} "
        f"reported. {accuracy(totals)}"
    )
    print_table(_score_table(results))
    if results.study.preset == "replication":
        print_line(published_line(scorecard))
    print_block(Padding(_answers(results.conclusions), (1, 0, 1, 0)))
    flagged = [*unverified_notes(manifest), *depth_notes(scorecard)]
    print_line(" ".join([*flagged, _losses(scorecard)]))
    print_path("Report", results.report_path, gap="")


def _answers(conclusions: Sequence[Verdict]) -> Table:
    grid = Table.grid(padding=(0, 1))
    grid.add_column()
    grid.add_column(overflow="fold")
    for number, each in enumerate(conclusions, 1):
        claim, evidence = claim_and_evidence(printable(each.sentence))
        word = (capitalised(each.answer) + ".", f"bold {_COLOURS.get(each.answer, 'yellow')}")
        line = Text.assemble((QUESTIONS[each.topic], "bold"), " ", word)
        grid.add_row(f"{number}.", line + Text(f"\n{capitalised(evidence or claim)}"))
    return grid


def _losses(scorecard: Scorecard) -> str:
    totals = scorecard.totals
    return (
        f"Of {counted(totals.traces, 'thought')}, {totals.cut_off:,} were cut off and "
        f"{totals.unread:,} too short to read. The report counts all that was left out."
    )


def print_findings(results: Results, command: str) -> None:
    """The findings of the experiment that this command runs."""
    started = results.scorecard.experiments
    (findings,) = (started[name] for name in started if experiment(name).command == command)
    for (name, outcome), rows in findings.effects.groupby(["experiment", "outcome"], sort=False):
        print_heading(f"{name}: {outcome}")
        print_table(_effect_table(rows))
    _verdicts(findings.verdicts, results)
    print_caveats(left_out(findings.counts), findings.notes)
    print_path("Report", results.report_path)


def print_comparison(comparison: Comparison) -> None:
    print_table(lift_table(comparison.runs))
    if len(comparison.differences):
        print_table(comparison.differences.reset_index())
    print_heading("Do they differ?")
    print_table(verdict_table(comparison))
    print_caveats([], comparison.notes)
    print_path("Report", comparison.report_path)


def _score_table(results: Results) -> pd.DataFrame:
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


def _verdicts(verdicts: Sequence[Verdict], results: Results) -> None:
    for topic in by_topic(verdicts, results.scorecard.experiments):
        print_heading(topic.question)
        print_items(verdict.sentence for verdict in topic.main)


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
    print_caveats([], question_set.notes)


def _opening(text: str) -> str:
    rest = len(text) - CHARACTERS_SHOWN
    if rest <= 0:
        return text
    return f"{text[:CHARACTERS_SHOWN]}… ({counted(rest, 'more character')})"


def print_peek(peek: Peek) -> None:
    thought, trace = peek.thought, peek.trace
    print_heading(f"{peek.model}, {REASONING[peek.reasoning]}")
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
    for word, lens, grid in thought.rank_grids(ranks):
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
        yield f"Rank of “{word}” through {lens}", Text("\n".join(lines))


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
    drawn = new_table()
    for name in frame.columns:
        drawn.add_column(Text(printable(name)), overflow="fold")
    for row in frame.itertuples(index=False):
        drawn.add_row(*(Text(printable(str(cell))) for cell in row))
    print_block(Padding(drawn, (1, 0, 0, 0), expand=False))


def print_caveats(losses: Sequence[str], notes: Sequence[str]) -> None:
    for title, lines in (("Left out or flagged", losses), ("Notes", notes)):
        if lines:
            print_heading(title)
            print_items(lines)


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
