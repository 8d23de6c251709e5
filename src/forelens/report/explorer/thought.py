"""One thought, with its readings as arrays."""

import codecs
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from forelens.escaping import printable
from forelens.names import OUTPUT
from forelens.records import Question, Trace
from forelens.runs.vocabulary import Vocabulary
from forelens.scoring.material.readouts import Readout
from forelens.scoring.words import Words
from forelens.study import FORESIGHT_LAGS, TOP_K


@dataclass(frozen=True, eq=False)
class Thought:
    question: Question
    trace: Trace
    vocabulary: Vocabulary
    words: Words
    positions: np.ndarray
    readouts: list[Readout]
    """Lens by lens, shallowest layer first, and `output` last."""
    top: np.ndarray
    """[position, readout, rank]: token ids."""
    chosen_layers: Mapping[str, int]
    """Empty for a thought that is not part of a study."""

    @cached_property
    def texts(self) -> list[str]:
        """One text a token. A character spelled in several tokens goes to the last of them."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="backslashreplace")
        ids = self.trace.ids
        return [
            printable(decoder.decode(self.vocabulary.pieces[token], final=index == len(ids)))
            for index, token in enumerate(ids, 1)
        ]

    @cached_property
    def targets(self) -> list[np.ndarray]:
        """For each position, the indices at which its target words are written."""
        end = self.trace.thought_end
        debuts = self.words.debuts(self.trace.ids[:end])
        return [debuts.targets(position, FORESIGHT_LAGS, end)[1] for position in self.positions]

    @cached_property
    def word_at(self) -> np.ndarray:
        """[index]: the word id of each token of the trace."""
        return self.words.of_token[list(self.trace.ids)]

    @cached_property
    def hits(self) -> np.ndarray:
        """[position, readout, rank]: whether that token is one of the position's targets."""
        hits = np.zeros(self.top.shape, bool)
        for at, written in enumerate(self.targets):
            read = self.words.of_token[self.top[at]]
            hits[at] = (read[..., None] == self.word_at[written]).any(-1)
        return hits

    @cached_property
    def focus(self) -> dict[str, int]:
        """Each lens's readout at its chosen layer, or else where it foresees most in this text."""
        focus = {}
        for lens in dict.fromkeys(readout.lens for readout in self.readouts):
            own = [index for index, readout in enumerate(self.readouts) if readout.lens == lens]
            chosen = [i for i in own if self.readouts[i].layer == self.chosen_layers.get(lens)]
            focus[lens] = (
                chosen[0] if chosen else max(own[::-1], key=lambda i: self.hits[:, i].any(-1).sum())
            )
        return focus

    @property
    def lenses(self) -> list[str]:
        return [lens for lens in self.focus if lens != OUTPUT]

    @property
    def reply(self) -> str:
        """What the model wrote after its thought."""
        after = self.trace.ids[self.trace.thought_end :]
        return printable(self.vocabulary.text(after, keep_special=False).strip())

    def written_at(self, at: int, token: int) -> int:
        """The index at which a hit of the position numbered `at` is written."""
        written = self.targets[at]
        return int(written[self.word_at[written] == self.words.of_token[token]][0])

    def occurrences(self, word: str) -> list[int]:
        """The numbers of the positions whose own token is `word`."""
        written = [self.words.label(token) for token in self.word_at[self.positions].tolist()]
        return [at for at, label in enumerate(written) if label == word.strip().casefold()]

    def rank_grids(self, ranks: pd.DataFrame) -> Iterator[tuple[str, str, pd.DataFrame]]:
        """Each tracked word and lens, with its ranks by layer (deepest first) and position."""
        if ranks.empty:
            return
        lenses_only = ranks[ranks["lens"] != OUTPUT]
        for (word, lens), rows in lenses_only.groupby(["word", "lens"], sort=False):
            grid = rows.pivot_table("rank", "layer", "position", "min")
            yield word, lens, grid.reindex(columns=self.positions)[::-1]


def arrange(
    readings: pa.Table, lenses: Sequence[str]
) -> tuple[np.ndarray, list[Readout], np.ndarray]:
    """One trace's readings as a `Thought`'s positions, readouts and top ids."""
    names = [*(lens for lens in lenses if lens != OUTPUT), OUTPUT]
    readings = readings.filter(pc.is_in(readings["lens"], pa.array(names)))
    lens = pc.index_in(readings["lens"], pa.array(names)).to_numpy().astype(np.int64)
    positions, at = np.unique(readings["position"].to_numpy(), return_inverse=True)
    keys, readout = np.unique(lens << 16 | readings["layer"].to_numpy(), return_inverse=True)
    ids = pc.list_flatten(pc.list_slice(readings["top_ids"], 0, TOP_K)).to_numpy()
    top = np.zeros((len(positions), len(keys), TOP_K), np.int32)
    top[at, readout] = ids.reshape(-1, TOP_K)
    return positions, [Readout(names[key >> 16], key & 0xFFFF) for key in keys.tolist()], top
