"""Headings, lists and tables on standard output. Text is shown as it is, and never acted on."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd
from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from forelens.escaping import printable


def heading(text: str) -> None:
    block(Text(f"\n{printable(text)}", style="bold"))


def line(text: str) -> None:
    block(Text(printable(text)))


def items(texts: Iterable[str]) -> None:
    grid = Table.grid(padding=(0, 1))
    grid.add_column()
    grid.add_column(overflow="fold")
    for text in texts:
        grid.add_row("-", Text(printable(text)))
    block(grid)


def new_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def table(frame: pd.DataFrame) -> None:
    drawn = new_table()
    for name in frame.columns:
        drawn.add_column(Text(printable(name)), overflow="fold")
    for row in frame.itertuples(index=False):
        drawn.add_row(*(Text(printable(str(cell))) for cell in row))
    block(Padding(drawn, (1, 0, 0, 0), expand=False))


def caveats(losses: Sequence[str], notes: Sequence[str]) -> None:
    for title, lines in (("Left out or flagged", losses), ("Notes", notes)):
        if lines:
            heading(title)
            items(lines)


def report_path(path: Path) -> None:
    # Unbroken, so that the path can be clicked or copied.
    Console().print(Text(f"\nReport: {printable(str(path))}"), soft_wrap=True)


def block(content: RenderableType) -> None:
    """Print without the padding that tables leave at the ends of lines."""
    console = Console(markup=False, highlight=False, emoji=False)
    rows = [
        Text.assemble(*((part.text, part.style or "") for part in parts))
        for parts in console.render_lines(content, pad=False)
    ]
    for row in rows:
        row.rstrip()
    console.print(Text("\n").join(rows), soft_wrap=True)
