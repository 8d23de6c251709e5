"""One thought beside what each lens reads at every position of it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd
import pyarrow as pa

from forelens.errors import SettingsError
from forelens.records import Question, Trace
from forelens.report.content.facts import without_folders
from forelens.report.content.palette import palette_for
from forelens.report.explorer.packing import pack
from forelens.report.explorer.thought import Thought, arrange
from forelens.report.pages.rendering import notebook_frame, render
from forelens.runs.files import write_text
from forelens.runs.vocabulary import Vocabulary
from forelens.scoring.words import Words


@dataclass(frozen=True, eq=False, repr=False)
class Peek:
    question: Question
    trace: Trace
    vocabulary: Vocabulary
    model: str
    reasoning: str
    """"native" or "prompted"."""
    readings: pa.Table
    """As in a run folder, at every position of the thought."""
    ranks: pd.DataFrame
    """word, lens, layer, position, rank (from 1). Empty when no word is tracked."""

    @cached_property
    def thought(self) -> Thought:
        arranged = arrange(self.readings, self.readings["lens"].unique().to_pylist())
        words = Words(self.vocabulary)
        return Thought(self.question, self.trace, self.vocabulary, words, *arranged, {})

    def save(self, path: str | Path) -> Path:
        """Write the explorer as one offline page."""
        file = Path(path).expanduser()
        if file.exists() and file.suffix.lower() not in (".html", ".htm"):
            raise SettingsError(
                f"{file} exists and is not a page, so it was left alone. Name an .html file."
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
            examples=([], []),
        )
