"""One thought's readings and tracked ranks, drawn in characters."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from rich.console import Console
from rich.table import Table
from rich.text import Text

from forelens.escaping import printable
from forelens.report.content.wording import REASONING
from forelens.report.explorer.thought import Thought
from forelens.report.peek import Peek
from forelens.report.terminal import show
from forelens.study import TOP_K

WORDS_PER_CELL = 3
MAP_ROWS = 12
# The worst rank that each shade stands for.
_SHADES = {1: "█", 10: "▓", 100: "▒", 1000: "░"}
_MARGIN = len("layer 100–109 ")


def print_peek(peek: Peek) -> None:
    thought, trace = peek.thought, peek.trace
    show.heading(f"{peek.model}, {REASONING[peek.reasoning]}")
    show.line(peek.question.text)
    show.heading("The thought" + (", cut off by the token budget" if trace.cut_off else ""))
    show.line("".join(thought.texts[trace.thought_start : trace.thought_end]))
    if reply := thought.reply:
        show.heading("Then it wrote")
        show.line(reply)
    if len(thought.positions):
        show.heading("What each lens reads, at the layer that foresees most in this thought")
        show.line(
            f"Its top {WORDS_PER_CELL} after each token. word+N is a new word in its top {TOP_K}, "
            "written N tokens later."
        )
        show.block(_reading_table(thought))
    for title, picture in _rank_maps(thought, peek.ranks, Console().width):
        show.heading(title)
        show.block(picture)


def _reading_table(thought: Thought) -> Table:
    table = show.new_table()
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


def _rank_maps(thought: Thought, ranks: pd.DataFrame, width: int) -> Iterator[tuple[str, Text]]:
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


def _cell(thought: Thought, at: int, readout: int) -> Text:
    words = []
    for rank, token in enumerate(thought.top[at, readout].tolist()):
        label = _visible(printable(thought.vocabulary.label(token)))
        if thought.hits[at, readout, rank]:
            lag = thought.written_at(at, token) - thought.positions[at]
            words.append(Text(f"{label}+{lag}", style="bold reverse"))
        elif rank < WORDS_PER_CELL:
            words.append(Text(label))
    return Text(" ").join(words)


def _visible(label: str) -> str:
    spelled = label.replace("\n", "↵").replace("\t", "⇥")
    return spelled.strip() or "␣" * len(spelled) or "·"


def _shade(rank: float) -> str:
    return next((shade for worst, shade in _SHADES.items() if rank <= worst), "·")
