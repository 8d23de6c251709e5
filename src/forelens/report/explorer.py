"""The data behind the explorer: thoughts beside what each lens reads in them."""

import base64
import codecs
import gzip
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from forelens.console import printable
from forelens.records import OUTPUT, RAW, REPORT, Question, Trace, Vocabulary
from forelens.scoring.following import TokenText
from forelens.scoring.positions import read_positions
from forelens.scoring.readouts import Depth, Readout, tops_of
from forelens.scoring.scorecard import Scorecard
from forelens.scoring.words import SHORTEST_BEGINNING, Words, words_of
from forelens.settings import FORESIGHT_LAGS, TOP_K
from forelens.store.folder import RunFolder
from forelens.store.manifest import Manifest
from forelens.store.tables import to_records

MOST_TRACES = 200
MOST_BYTES = 6_000_000
# Bounds memory and time where every position of long thoughts was read.
MOST_READINGS = 1_500_000

# Positions times readouts. This many pack into about 2 MB.
READINGS_PER_THOUGHT = 80_000


@dataclass(frozen=True, eq=False)
class ThoughtView:
    """One thought, with its readings as arrays."""

    question: Question
    trace: Trace
    vocabulary: Vocabulary
    words: Words
    positions: np.ndarray
    readouts: list[Readout]
    """Lens by lens, shallowest layer first, and `output` last."""
    top: np.ndarray
    """[position, readout, rank]: token ids."""
    top_words: np.ndarray
    """The same for the first content words, and -1 past the end of a short list."""
    chosen_layers: Mapping[str, int]
    """Empty for a thought that is not part of a study."""

    @cached_property
    def texts(self) -> list[str]:
        """One text a token. A character spelled in several tokens goes to the last of them."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="backslashreplace")
        pieces = [self.vocabulary.pieces[token] for token in self.trace.ids]
        texts = [decoder.decode(piece, final=n == len(pieces)) for n, piece in enumerate(pieces, 1)]
        return [
            _running_text(text.removesuffix("\r") if after.startswith("\n") else text)
            for text, after in zip(texts, [*texts[1:], ""], strict=True)
        ]

    @cached_property
    def beginnings(self) -> dict[str, int]:
        """The first few letters of each word, with the index by which they are first written."""
        texts = [text.lower() for text in self.texts]
        ends = np.cumsum([len(text) for text in texts])
        found = [*re.finditer(rf"\b\w{{{SHORTEST_BEGINNING}}}", "".join(texts))][::-1]
        indices = np.searchsorted(ends, [each.end() for each in found]).tolist()
        return {each[0]: index for each, index in zip(found, indices, strict=True)}

    @cached_property
    def targets(self) -> list[np.ndarray]:
        """For each position, the indices at which its target words are written."""
        end = self.trace.thought_end
        first_occurrences = self.words.first_occurrences(self.trace.ids[:end])
        return [
            first_occurrences.targets(position, FORESIGHT_LAGS, end)[1]
            for position in self.positions
        ]

    @cached_property
    def word_at(self) -> np.ndarray:
        """[index]: the word id of each token of the trace."""
        return self.words.of_token[list(self.trace.ids)]

    @cached_property
    def hits(self) -> np.ndarray:
        """[position, readout, rank]: whether that word is one of the position's targets."""
        hits = np.zeros(self.top_words.shape, bool)
        for at, written in enumerate(self.targets):
            hits[at] = (self.top_words[at, :, :, None] == self.word_at[written]).any(-1)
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
        return _running_text(self.vocabulary.text(after, keep_special=False).strip())

    def written_at(self, at: int, word: int) -> int:
        """The index at which a hit of the position numbered `at` is written."""
        written = self.targets[at]
        return int(written[self.word_at[written] == word][0])

    def occurrences(self, word: str) -> list[int]:
        """The numbers of the positions at which `word` is written."""
        return np.flatnonzero(np.isin(self.positions, self._text.written_at(word))).tolist()

    @cached_property
    def _text(self) -> TokenText:
        return TokenText(self.trace.ids, self.vocabulary)

    def rank_grids(self, ranks: pd.DataFrame) -> Iterator[tuple[str, str, str, pd.DataFrame]]:
        """Each word and lens, with a title, and ranks by layer (deepest first) and position."""
        if ranks.empty:
            return
        lenses_only = ranks[ranks["lens"] != OUTPUT]
        for (word, lens), rows in lenses_only.groupby(["word", "lens"], sort=False):
            grid = rows.pivot_table("rank", "layer", "position", "min")
            partly = ", by its first token," if rows["first_token_only"].any() else ""
            title = f"Rank of “{word}”{partly} through {lens}"
            yield word, lens, title, grid.reindex(columns=self.positions)[::-1]


def _running_text(text: str) -> str:
    return printable(re.sub("\r\n?", "\n", text))


def arrange(
    readings: pa.Table, lenses: Sequence[str], words: Words
) -> tuple[np.ndarray, list[Readout], np.ndarray, np.ndarray]:
    """One trace's readings as a `ThoughtView`'s positions, readouts, top tokens and top words."""
    names = [*(lens for lens in lenses if lens != OUTPUT), OUTPUT]
    readings = readings.filter(pc.is_in(readings["lens"], pa.array(names)))
    lens = pc.index_in(readings["lens"], pa.array(names)).to_numpy().astype(np.int64)
    positions, at = np.unique(readings["position"].to_numpy(), return_inverse=True)
    keys, readout = np.unique(lens << 16 | readings["layer"].to_numpy(), return_inverse=True)
    shape = len(positions), len(keys), TOP_K
    top, top_words = np.zeros(shape, np.int32), np.full(shape, -1, np.int32)
    tokens, lists = tops_of(readings, words)
    top[at, readout], top_words[at, readout, : lists.shape[1]] = tokens, lists[:, :TOP_K]
    readouts = [Readout(names[key >> 16], key & 0xFFFF) for key in keys.tolist()]
    return positions, readouts, top, top_words


def pack_thoughts(
    folder: RunFolder, manifest: Manifest, scorecard: Scorecard
) -> dict[ThoughtView, str]:
    """Thoughts with their packed form, as many as fit, and at least one if any was read."""
    held: dict[ThoughtView, str] = {}
    size = 0
    for thought in _thoughts(folder, manifest, scorecard):
        packed = pack(thought)
        size += len(packed)
        if held and size > MOST_BYTES:
            break
        held[thought] = packed
    return held


def _thoughts(folder: RunFolder, manifest: Manifest, scorecard: Scorecard) -> Iterator[ThoughtView]:
    questions = {
        question.id: question
        for question in folder.read_questions()
        if question.id in scorecard.split
    }
    traces = _candidates(folder, manifest, _in_turn(list(questions.values()), scorecard.split))
    if not traces:
        return
    wanted = pa.array({trace.question_id for trace in traces}, pa.string())
    shards = [
        _shown(shard.filter(pc.is_in(shard["question_id"], wanted)))
        for shard in folder.readings.tables((scorecard.depth or Depth()).columns)
    ]
    readings = pa.concat_tables(shards).combine_chunks()
    rows = readings.select(["question_id", "sample"]).to_pandas().groupby(["question_id", "sample"])
    vocabulary = folder.read_vocabulary()
    words = words_of(vocabulary)
    lenses = manifest.lens_names
    chosen = {lens: layers["foresight"] for lens, layers in scorecard.chosen_layers.items()}
    for trace in traces:
        if trace.key in rows.indices:
            arranged = arrange(readings.take(rows.indices[trace.key]), lenses, words)
            yield ThoughtView(
                questions[trace.question_id], trace, vocabulary, words, *arranged, chosen
            )


def _shown(readings: pa.Table) -> pa.Table:
    if "top_words" not in readings.schema.names:
        return readings
    first = pc.list_slice(readings["top_words"], 0, TOP_K)
    return readings.drop_columns("top_words").append_column("top_words", first)


def _in_turn(questions: list[Question], split: dict[str, str]) -> dict[str, int]:
    """Each question's place in line: the reported half first, and the kinds in turn."""
    seen: Counter[tuple[bool, str]] = Counter()
    places = {}
    for question in questions:
        selects = split.get(question.id) != REPORT
        seen[selects, question.kind] += 1
        places[question.id] = selects * len(questions) + seen[selects, question.kind]
    return places


def _candidates(folder: RunFolder, manifest: Manifest, places: dict[str, int]) -> list[Trace]:
    stored = folder.traces.read()
    if stored is None:
        return []
    keys = zip(stored["sample"].to_pylist(), stored["question_id"].to_pylist(), strict=True)
    samples = math.inf if manifest.study.traces else manifest.study.samples
    rows = ((row, sample, id_) for row, (sample, id_) in enumerate(keys) if sample < samples)
    line = sorted((sample, places[id_], id_, row) for row, sample, id_ in rows if id_ in places)
    traces = chain.from_iterable(to_records(stored.slice(row, 1), Trace) for *_, row in line)
    readouts = 1 + sum(len(lens.layers) for lens in manifest.lenses)
    candidates: list[Trace] = []
    readings = 0
    for trace in traces:
        if positions := read_positions(trace, manifest.study):
            candidates.append(trace)
            readings += len(positions) * readouts
        if len(candidates) == MOST_TRACES or readings > MOST_READINGS:
            break
    return candidates


def pack(thought: ThoughtView, ranks: pd.DataFrame | None = None) -> str:
    trace, vocabulary = thought.trace, thought.vocabulary
    kept = kept_readouts(thought)
    span = slice(trace.thought_start, trace.thought_end)
    # A reading is shown as its top token, and then its words.
    shown = np.concatenate([thought.top[:, kept, :1], thought.top_words[:, kept]], axis=2)
    tokens, top = np.unique(np.append(shown, -1), return_inverse=True)
    content = {
        "question": "" if thought.trace.kind == RAW else _running_text(thought.question.text),
        "about": _about(thought, layers_left_out=len(thought.readouts) - len(kept)),
        "reply": thought.reply,
        # Indices count from the start of the thought.
        "start": trace.thought_start,
        "texts": thought.texts[span],
        "textWords": thought.word_at[span].tolist(),
        "positions": (thought.positions - trace.thought_start).tolist(),
        "targets": [(written - trace.thought_start).tolist() for written in thought.targets],
        "readouts": [thought.readouts[index]._asdict() for index in kept],
        "focus": [kept.index(index) for index in thought.focus.values()],
        # [position, readout, rank], flat: indices into the two lists that follow, or -1.
        "top": (top[:-1] - 1).tolist(),
        "labels": [printable(vocabulary.label(token)) for token in tokens[1:].tolist()],
        "labelWords": thought.words.of_token[tokens[1:]].tolist(),
        "rankMaps": [] if ranks is None else _rank_maps(thought, ranks, kept),
    }
    packed = gzip.compress(json.dumps(content, separators=(",", ":")).encode(), 4, mtime=0)
    return base64.b64encode(packed).decode()


def kept_readouts(thought: ThoughtView) -> list[int]:
    """Every readout or, in a long thought, those in focus and an even spread of the layers."""
    layers = np.unique([layer for _, layer in thought.readouts])
    room = READINGS_PER_THOUGHT // max(len(thought.positions), 1)
    if len(thought.readouts) <= room:
        return list(range(len(thought.readouts)))
    count = max(room - len(thought.focus), 0) // len(thought.lenses)
    spread = set(layers[np.linspace(len(layers) - 2, 0, count).round().astype(int)].tolist())
    return [
        index
        for index, (_, layer) in enumerate(thought.readouts)
        if layer in spread or index in thought.focus.values()
    ]


def _about(thought: ThoughtView, layers_left_out: int) -> str:
    question, trace = thought.question, thought.trace
    parts = [
        trace.kind != RAW and question.kind,
        f"{trace.thought_end - trace.thought_start:,} tokens",
        f"{len(thought.positions):,} read",
        question.answer is not None and f"expected answer: {question.answer}",
        trace.cut_off and "cut off by the token budget",
        trace.retokenised and "re-tokenised from text",
        layers_left_out > 0
        and f"{layers_left_out} of {len(thought.readouts)} lens layers left out to keep the "
        "page small",
    ]
    return printable(" · ".join(part for part in parts if part))


def _rank_maps(thought: ThoughtView, ranks: pd.DataFrame, kept: list[int]) -> list[dict[str, Any]]:
    shown = {thought.readouts[index] for index in kept}
    maps = []
    for word, lens, title, grid in thought.rank_grids(ranks):
        layers = [layer for layer in grid.index.tolist() if (lens, layer) in shown]
        maps.append(
            {
                "title": printable(title),
                "layers": layers,
                "ranks": grid.loc[layers].fillna(len(thought.vocabulary)).to_numpy(int).tolist(),
                "written": thought.occurrences(word),
            }
        )
    return maps
