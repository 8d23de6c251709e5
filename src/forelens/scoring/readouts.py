"""The top tokens of every lens and baseline at every read position.

A **baseline** is a readout that needs no lens, to show what a score is worth. `BASELINES` has a row
for each.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from forelens.errors import RunError
from forelens.records import OUTPUT
from forelens.scoring.positions import ReadPositions, Span, find, paired_keys
from forelens.settings import FORESIGHT_LAGS, TOP_K
from forelens.store.folder import RunFolder
from forelens.store.manifest import Manifest
from forelens.store.tables import READINGS_WITHOUT_LOGITS


class Readout(NamedTuple):
    """A lens at a layer, or a baseline."""

    lens: str
    layer: int | None


@dataclass(frozen=True)
class Readouts:
    """What some readouts hold at every read position."""

    names: list[Readout]
    top_token: np.ndarray  # [position, readout]
    top_tokens: np.ndarray  # [position, readout, TOP_K]

    def only(self, names: Sequence[Readout]) -> Self:
        columns = [self.names.index(name) for name in names]
        return type(self)(
            list(names), self.top_token.take(columns, 1), self.top_tokens.take(columns, 1)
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
    """From the positions and the `select` half, its top token [position] and its top tokens
    [position, rank]; or None where it can't be made. Only `output` has no such function, as
    workers read it like a lens."""


def load_readouts(
    folder: RunFolder, manifest: Manifest, positions: ReadPositions, select: Span
) -> tuple[Readouts, int]:
    """The stored readouts and then the other baselines, and how many stored rows were of no use."""
    if taken := [lens.name for lens in manifest.lenses if lens.name in BASELINES]:
        raise RunError(f"A lens is named {taken[0]}, as a baseline is. Give it another name.")
    stored = [
        Readout(lens.name, layer) for lens in manifest.lenses for layer in sorted(lens.layers)
    ]
    stored.append(Readout(OUTPUT, manifest.model.blocks - 1))
    made = {
        Readout(name, None): tops
        for name, baseline in BASELINES.items()
        if baseline.tops and (tops := baseline.tops(positions, select))
    }
    names, token_type = [*stored, *made], np.min_scalar_type(len(positions.words.of_token))
    top_tokens = np.empty((len(positions), len(names), TOP_K), token_type)
    unused = _fill_from_shards(top_tokens, folder, stored, positions)
    top_token = top_tokens[:, :, 0].copy()
    for column, tops in enumerate(made.values(), len(stored)):
        top_token[:, column], top_tokens[:, column] = tops
    return Readouts(names, top_token, top_tokens), unused


def _next_token(positions: ReadPositions, _: Span) -> tuple[ArrayLike, ArrayLike]:
    following = positions.future(np.arange(len(positions)), range(1, 2))
    return following[:, 0], following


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
    commonest = words[np.argsort(-counts, kind="stable")] if len(words) else np.array([token])
    # A word's id is one of its tokens, and repeats fill a short list without adding hits.
    return token, np.resize(commonest, TOP_K)


BASELINES = {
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
    top_tokens: np.ndarray, folder: RunFolder, stored: list[Readout], positions: ReadPositions
) -> int:
    locate = _Locator(stored, positions)
    filled = np.zeros((len(positions), len(stored)), bool)
    rows = 0
    for shard in folder.readings.tables(READINGS_WITHOUT_LOGITS):
        for batch in shard.to_batches():
            at, readout = locate(batch)
            ids = _top_ids(batch, len(positions.words.of_token), folder)
            wanted = np.flatnonzero((at >= 0) & (readout >= 0))
            at, readout = at[wanted], readout[wanted]
            top_tokens[at, readout] = ids.take(wanted, axis=0)
            filled[at, readout] = True
            rows += batch.num_rows
    if missing := filled.size - np.count_nonzero(filled):
        raise RunError(
            f"{folder.path} is unfinished: {missing:,} of {filled.size:,} readings are missing. "
            "Repeat its `forelens run` command to finish it."
        )
    return rows - filled.size


def _top_ids(batch: pa.RecordBatch, tokens: int, folder: RunFolder) -> np.ndarray:
    lengths = pc.list_value_length(batch["top_ids"]).to_numpy(zero_copy_only=False)
    width = lengths[0] if len(lengths) else TOP_K
    ids = batch["top_ids"].flatten().to_numpy(zero_copy_only=False)
    in_vocabulary = ids.min(initial=0) >= 0 and ids.max(initial=0) < tokens
    if not (width >= TOP_K and (lengths == width).all() and in_vocabulary):
        raise RunError(
            f"Not every reading in {folder.readings.path} holds {TOP_K} tokens of this run's "
            "vocabulary. Delete that folder and run the same command again."
        )
    return ids.reshape(-1, width)[:, :TOP_K]


class _Locator:
    """Finds the position and the readout of each stored row, or -1 if the study has no such one."""

    def __init__(self, stored: list[Readout], positions: ReadPositions) -> None:
        self._questions = {question.id: n for n, question in enumerate(positions.questions)}
        self._lenses = {lens: n for n, lens in enumerate(dict.fromkeys(r.lens for r in stored))}
        self._traces = paired_keys(
            np.array([self._questions[trace.question_id] for trace in positions.traces], int),
            np.array([trace.sample for trace in positions.traces], int),
        )
        self._positions = paired_keys(positions.trace, positions.position)
        self._readouts = paired_keys(
            np.array([self._lenses[readout.lens] for readout in stored]),
            np.array([readout.layer for readout in stored]),
        )

    def __call__(self, batch: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
        question = _numbered(batch["question_id"], self._questions)
        trace = find(self._traces, paired_keys(question, batch["sample"].to_numpy()))
        at = find(self._positions, paired_keys(trace, batch["position"].to_numpy()))
        lens = _numbered(batch["lens"], self._lenses)
        return at, find(self._readouts, paired_keys(lens, batch["layer"].to_numpy()))


def _numbered(texts: pa.Array, numbers: dict[str, int]) -> np.ndarray:
    encoded = texts.dictionary_encode()
    known = np.array([numbers.get(text, -1) for text in encoded.dictionary.to_pylist()], int)
    return known[encoded.indices.to_numpy()]
