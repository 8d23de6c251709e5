"""The top token and the word list of every lens and baseline at every read position.

A **baseline** is a readout that needs no lens, to show what a score is worth. `BASELINES` has a row
for each.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple, Self
from weakref import finalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from forelens.errors import RunError
from forelens.records import OUTPUT, TEXT, TEXT_LAYER
from forelens.scoring.positions import ReadPositions, Span, find, paired_keys
from forelens.scoring.words import Words
from forelens.settings import FORESIGHT_LAGS, TOP_K, TOP_WORDS
from forelens.store.folder import RunFolder
from forelens.store.manifest import Manifest
from forelens.store.tables import READING_KEY

ROWS_AT_ONCE = 16384


class Readout(NamedTuple):
    """A lens at a layer, or a baseline."""

    lens: str
    layer: int | None


class Depth(NamedTuple):
    """Which of a reading's words count. All the readings that are scored together have one."""

    words: int = TOP_WORDS
    from_tokens: bool = False
    """The lists are the content words among the top tokens, as format version 1 stored no more."""

    @property
    def columns(self) -> list[str]:
        """Those of the readings that `tops_of` needs."""
        return [*READING_KEY, "top_ids", *([] if self.from_tokens else ["top_words"])]

    @property
    def phrase(self) -> str:
        if not self.from_tokens:
            return f"top {self.words} words"
        first = f"first {self.words} " if self.words < TOP_K else ""
        return f"{first}content words among the top {TOP_K} tokens"


class WordLists:
    """Lists of word ids in a temporary file, as a large run's would not fit in memory."""

    def __init__(self, length: int, tokens: int, beside: Path | None = None) -> None:
        self.padding = tokens
        """No word's id, which fills a short list."""
        self._length, self._dtype, self._count = length, np.min_scalar_type(tokens), 0
        # The system's temporary folder may be small, or be memory itself.
        folder = beside if beside and os.access(beside, os.W_OK) else None
        self._file = TemporaryFile(dir=folder)  # noqa: SIM115
        finalize(self, self._file.close)

    def add(self, lists: np.ndarray) -> np.ndarray:
        """Keep the start of each row, in which -1 is no word. Gives the rows' numbers."""
        kept = np.full((len(lists), self._length), self.padding, self._dtype)
        lists = lists[:, : self._length]
        np.copyto(kept[:, : lists.shape[1]], lists, "unsafe", where=lists >= 0)
        self._file.write(kept.tobytes())
        self._file.flush()
        self._count += len(lists)
        return np.arange(self._count - len(lists), self._count)

    def take(self, numbers: np.ndarray) -> np.ndarray:
        if not numbers.size:
            return np.empty((*numbers.shape, self._length), self._dtype)
        # A map that outlived this call would keep every page that it had touched.
        mapped = np.memmap(self._file, self._dtype, "r", shape=(self._count, self._length))
        return np.asarray(mapped).take(numbers, axis=0)


@dataclass(frozen=True)
class Readouts:
    """What some readouts hold at every read position."""

    names: list[Readout]
    top_token: np.ndarray  # [position, readout]
    list_number: np.ndarray  # [position, readout]
    lists: WordLists

    def top_words(self, at: np.ndarray) -> np.ndarray:
        """[position, readout, rank], for the positions with these indices."""
        return self.lists.take(self.list_number[at])

    def only(self, names: Sequence[Readout]) -> Self:
        columns = [self.names.index(name) for name in names]
        return replace(
            self,
            names=list(names),
            top_token=self.top_token.take(columns, 1),
            list_number=self.list_number.take(columns, 1),
        )


class Baseline(NamedTuple):
    """A row of `BASELINES`."""

    description: str
    """A phrase for the page."""
    shade: str
    """The grey that charts draw it in."""
    is_null: bool
    """Whether it can't foresee anything. Charts and tables of foresight then leave it out."""
    tops: Callable[[ReadPositions, Span], tuple[ArrayLike, ArrayLike] | None] | None = None
    """From the positions and the `select` half, its top token [position] and its words [position,
    rank], or one of each for all positions; or None where it can't be made. A baseline that needs
    the model has no such function, as workers read it with the lenses."""


def load_readouts(
    folder: RunFolder, manifest: Manifest, positions: ReadPositions, select: Span, depth: Depth
) -> tuple[Readouts, int]:
    """The stored readouts and then the other baselines, and how many stored rows were of no use."""
    stored = [
        Readout(lens.name, layer) for lens in manifest.lenses for layer in sorted(lens.layers)
    ]
    stored += [Readout(name, None) for name in manifest.text_baselines.values()]
    stored.append(Readout(OUTPUT, manifest.model.blocks - 1))
    made = {
        Readout(name, None): tops
        for name, baseline in BASELINES.items()
        if baseline.tops and (tops := baseline.tops(positions, select))
    }
    names, tokens = [*stored, *made], len(positions.words.of_token)
    baselines = {name.lens for name in names if name.layer is None} | {OUTPUT}
    if taken := [lens.name for lens in manifest.lenses if lens.name in baselines]:
        raise RunError(f"A lens is named {taken[0]}, as a baseline is. Give it another name.")
    shape = len(positions), len(names)
    readouts = Readouts(
        names,
        np.empty(shape, np.min_scalar_type(tokens)),
        np.empty(shape, np.uint32),
        WordLists(min(depth.words, TOP_K if depth.from_tokens else TOP_WORDS), tokens, folder.path),
    )
    unused = _fill_from_shards(readouts, folder, stored, positions, depth)
    for column, (token, words) in enumerate(made.values(), len(stored)):
        lists = np.atleast_2d(words)
        parts = np.split(lists, range(ROWS_AT_ONCE, len(lists), ROWS_AT_ONCE))
        readouts.top_token[:, column] = token
        readouts.list_number[:, column] = np.concatenate(list(map(readouts.lists.add, parts)))
    return readouts, unused


def _next_token(positions: ReadPositions, _: Span) -> tuple[ArrayLike, ArrayLike]:
    following = positions.future(np.arange(len(positions)), range(1, 2))
    return following[:, 0], positions.words.among(following)


def _commonest(positions: ReadPositions, span: Span) -> tuple[ArrayLike, ArrayLike] | None:
    """The commonest token of these thoughts, and their commonest targets."""
    if not len(span.indices):
        return None
    traces = [positions.traces[trace] for trace in np.unique(positions.trace[span.indices])]
    thoughts = [np.array(t.ids[t.thought_start : t.thought_end], np.int32) for t in traces]
    token = int(np.bincount(np.concatenate(thoughts)).argmax())
    words, counts = np.unique(
        positions.targets(span.indices, FORESIGHT_LAGS).word, return_counts=True
    )
    return token, words[np.argsort(-counts, kind="stable")]


BASELINES = {
    TEXT: Baseline("a map trained on the text alone", "#97846b", is_null=False),
    OUTPUT: Baseline("the model’s own prediction", "#68707b", is_null=False),
    "next-token": Baseline(
        "an oracle that knows only the next token", "#878e98", is_null=True, tops=_next_token
    ),
    "frequent": Baseline(
        "a constant guess of the commonest token", "#a6acb4", is_null=True, tops=_commonest
    ),
}
NULL_BASELINES = [name for name, baseline in BASELINES.items() if baseline.is_null]


def _fill_from_shards(
    readouts: Readouts,
    folder: RunFolder,
    stored: list[Readout],
    positions: ReadPositions,
    depth: Depth,
) -> int:
    locate = _Locator(stored, positions)
    filled = np.zeros((len(positions), len(stored)), bool)
    rows = 0
    for shard in folder.readings.tables(depth.columns):
        for batch in shard.to_batches(ROWS_AT_ONCE):
            at, readout = locate(batch)
            wanted = (at >= 0) & (readout >= 0)
            cells = at[wanted], readout[wanted]
            ids, words = tops_of(batch.filter(wanted), positions.words, folder)
            readouts.top_token[cells] = ids[:, 0]
            readouts.list_number[cells] = readouts.lists.add(words)
            filled[cells] = True
            rows += batch.num_rows
    if missing := filled.size - np.count_nonzero(filled):
        raise RunError(
            f"{folder.path} is unfinished: {missing:,} of {filled.size:,} readings are missing. "
            "Repeat its `forelens run` command to finish it."
        )
    return rows - filled.size


def stored_depth(folder: RunFolder, words: int) -> Depth:
    """The depth at which all of a run's readings can be scored alike."""
    return Depth(words, bool(folder.readings.lacking("top_words")))


def tops_of(
    readings: pa.Table | pa.RecordBatch, words: Words, folder: RunFolder | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Top tokens and word lists [row, rank]. With no `top_words`, the tokens give the lists."""

    def as_rows(column: str, least: int) -> np.ndarray:
        lengths = pc.list_value_length(readings[column]).to_numpy(zero_copy_only=False)
        width = lengths[0] if len(lengths) else least
        ids = pc.list_flatten(readings[column]).to_numpy(zero_copy_only=False)
        in_vocabulary = ids.min(initial=0) >= 0 and ids.max(initial=0) < len(words.of_token)
        if not (width >= least and (lengths == width).all() and in_vocabulary):
            raise RunError(
                f"Not every reading in {folder.readings.path if folder else 'this table'} holds "
                f"{TOP_K} tokens of this run's vocabulary, and a list of words. Delete that folder "
                "and run the same command again."
            )
        return ids.reshape(-1, width)

    ids = as_rows("top_ids", TOP_K)[:, :TOP_K]
    if "top_words" in readings.schema.names:
        return ids, as_rows("top_words", 1)
    return ids, words.among(ids)


class _Locator:
    """Finds the position and the readout of each stored row, or -1 if the study has no such one."""

    def __init__(self, stored: list[Readout], positions: ReadPositions) -> None:
        ids = dict.fromkeys(trace.question_id for trace in positions.traces)
        self._questions = {question_id: n for n, question_id in enumerate(ids)}
        self._lenses = {lens: n for n, lens in enumerate(dict.fromkeys(r.lens for r in stored))}
        self._traces = paired_keys(
            np.array([self._questions[trace.question_id] for trace in positions.traces], int),
            np.array([trace.sample for trace in positions.traces], int),
        )
        self._positions = paired_keys(positions.trace, positions.position)
        self._readouts = paired_keys(
            np.array([self._lenses[readout.lens] for readout in stored]),
            np.array([0 if r.layer is None else r.layer - TEXT_LAYER for r in stored]),
        )

    def __call__(self, batch: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
        question = _numbered(batch["question_id"], self._questions)
        trace = find(self._traces, paired_keys(question, batch["sample"].to_numpy()))
        at = find(self._positions, paired_keys(trace, batch["position"].to_numpy()))
        lens = _numbered(batch["lens"], self._lenses)
        return at, find(self._readouts, paired_keys(lens, batch["layer"].to_numpy() - TEXT_LAYER))


def _numbered(texts: pa.Array, numbers: dict[str, int]) -> np.ndarray:
    encoded = texts.dictionary_encode()
    known = np.array([numbers.get(text, -1) for text in encoded.dictionary.to_pylist()], int)
    return known[encoded.indices.to_numpy()]
