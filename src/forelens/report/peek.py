"""One thought, read at every position: what `peek` returns."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd
import pyarrow as pa

from forelens.errors import SettingsError
from forelens.records import Question, Trace, Vocabulary
from forelens.report.content import (
    palette_for,
)
from forelens.report.explorer import ThoughtView, arrange, pack
from forelens.report.page import notebook_frame, render
from forelens.scoring.words import words_of
from forelens.store.locations import without_folders
from forelens.store.tables import write_text


@dataclass(frozen=True, eq=False, repr=False)
class Peek:
    """One thought, read at every position. In a notebook, it draws the explorer."""

    question: Question
    trace: Trace
    vocabulary: Vocabulary
    model: str
    reasoning: str
    """"native", "prompted" or "raw"."""
    readings: pa.Table
    """As in a run folder, at every position of the thought."""
    ranks: pd.DataFrame
    """As `track` gives them, without `text` and `token`. Empty when no word is tracked."""

    @cached_property
    def thought(self) -> ThoughtView:
        """The readings as arrays, for the page and the terminal."""
        words = words_of(self.vocabulary)
        arranged = arrange(self.readings, self.readings["lens"].unique().to_pylist(), words)
        return ThoughtView(self.question, self.trace, self.vocabulary, words, *arranged, {})

    def save(self, path: str | Path) -> Path:
        """Write the explorer as one offline page."""
        file = Path(path).expanduser()
        if file.exists() and not (file.is_file() and _is_replaceable(file)):
            raise SettingsError(
                f"{file} exists and is not an earlier peek, so it was left alone. Name another."
            )
        write_text(file, self._page())
        return file

    def __repr__(self) -> str:
        return f"Peek({self.question.text!r}, model={self.model!r})"

    def _repr_html_(self) -> str:
        return notebook_frame(self._page())

    def _page(self) -> str:
        return render(
            "peek.html",
            model=without_folders(self.model),
            reasoning=self.reasoning,
            palette=palette_for(self.thought.focus),
            thoughts=[self.thought],
            packed=[pack(self.thought, self.ranks)],
            examples=[],
        )


def _is_replaceable(file: Path) -> bool:
    with file.open("rb") as opened:
        start = opened.read(2048)
    return not start or b"<title>One thought of " in start
