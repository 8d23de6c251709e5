"""The top tokens of every lens and baseline at every site."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from forelens.errors import RunError
from forelens.names import BASELINES, FREQUENT, NEXT_TOKEN, OUTPUT
from forelens.runs.folder import RunFolder
from forelens.runs.manifest import Manifest
from forelens.runs.tables import READINGS_WITHOUT_LOGITS
from forelens.scoring.arrays import find, paired_keys
from forelens.scoring.material.sites import Sites, Span
from forelens.study import FORESIGHT_LAGS, TOP_K


class Readout(NamedTuple):
    """A lens at a layer, or a baseline."""

    lens: str
    layer: int | None


@dataclass(frozen=True)
class Readouts:
    names: list[Readout]
    top_token: np.ndarray  # [site, readout]
    top_tokens: np.ndarray  # [site, readout, TOP_K]

    def only(self, names: Sequence[Readout]) -> Self:
        columns = [self.names.index(name) for name in names]
        return type(self)(
            list(names), self.top_token.take(columns, 1), self.top_tokens.take(columns, 1)
        )


def load_readouts(
    folder: RunFolder, manifest: Manifest, sites: Sites, select: Span
) -> tuple[Readouts, int]:
    """The stored readouts, then the baselines; and how many stored rows were of no use."""
    if taken := [lens.name for lens in manifest.lenses if lens.name in BASELINES]:
        raise RunError(f"A lens is named {taken[0]}, as a baseline is. Give it another name.")
    stored = [
        Readout(lens.name, layer) for lens in manifest.lenses for layer in sorted(lens.layers)
    ]
    stored.append(Readout(OUTPUT, manifest.model.blocks - 1))
    names = [*stored, Readout(NEXT_TOKEN, None)]
    if len(select.sites):
        names.append(Readout(FREQUENT, None))

    token_type = np.min_scalar_type(len(sites.words.of_token))
    top_tokens = np.empty((len(sites), len(names), TOP_K), token_type)
    unused = _fill_from_shards(top_tokens, folder, stored, sites)
    top_tokens[:, len(stored)] = sites.future(np.arange(len(sites)), range(1, 2))
    top_token = top_tokens[:, :, 0].copy()
    if len(select.sites):
        top_token[:, -1], top_tokens[:, -1] = _commonest(sites, select)
    return Readouts(names, top_token, top_tokens), unused


def _commonest(sites: Sites, span: Span) -> tuple[int, np.ndarray]:
    """The commonest token of these thoughts, and their commonest targets."""
    traces = [sites.traces[trace] for trace in np.unique(sites.trace[span.sites])]
    thoughts = [np.array(t.ids[t.thought_start : t.thought_end], np.int32) for t in traces]
    token = int(np.bincount(np.concatenate(thoughts)).argmax())
    words, counts = np.unique(sites.targets(span.sites, FORESIGHT_LAGS).word, return_counts=True)
    commonest = words[np.argsort(-counts, kind="stable")] if len(words) else np.array([token])
    # A word's id is one of its tokens, and repeats fill a short list without adding hits.
    return token, np.resize(commonest, TOP_K)


def _fill_from_shards(
    top_tokens: np.ndarray, folder: RunFolder, stored: list[Readout], sites: Sites
) -> int:
    locate = _Locator(stored, sites)
    filled = np.zeros((len(sites), len(stored)), bool)
    rows = 0
    for shard in folder.readings.tables(READINGS_WITHOUT_LOGITS):
        for batch in shard.to_batches():
            site, readout = locate(batch)
            ids = _top_ids(batch, len(sites.words.of_token), folder)
            wanted = np.flatnonzero((site >= 0) & (readout >= 0))
            site, readout = site[wanted], readout[wanted]
            top_tokens[site, readout] = ids.take(wanted, axis=0)
            filled[site, readout] = True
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
    """Finds the site and the readout of each stored row, or -1 if the study has no such one."""

    def __init__(self, stored: list[Readout], sites: Sites) -> None:
        self._questions = {question.id: n for n, question in enumerate(sites.questions)}
        self._lenses = {lens: n for n, lens in enumerate(dict.fromkeys(r.lens for r in stored))}
        self._traces = paired_keys(
            np.array([self._questions[trace.question_id] for trace in sites.traces], int),
            np.array([trace.sample for trace in sites.traces], int),
        )
        self._sites = paired_keys(sites.trace, sites.position)
        self._readouts = paired_keys(
            np.array([self._lenses[readout.lens] for readout in stored]),
            np.array([readout.layer for readout in stored]),
        )

    def __call__(self, batch: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
        question = _numbered(batch["question_id"], self._questions)
        trace = find(self._traces, paired_keys(question, batch["sample"].to_numpy()))
        site = find(self._sites, paired_keys(trace, batch["position"].to_numpy()))
        lens = _numbered(batch["lens"], self._lenses)
        return site, find(self._readouts, paired_keys(lens, batch["layer"].to_numpy()))


def _numbered(texts: pa.Array, numbers: dict[str, int]) -> np.ndarray:
    encoded = texts.dictionary_encode()
    known = np.array([numbers.get(text, -1) for text in encoded.dictionary.to_pylist()], int)
    return known[encoded.indices.to_numpy()]
