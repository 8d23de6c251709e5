"""Which of a run's traces the explorer holds, within the page's size budget."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from forelens.names import REPORT
from forelens.records import Question, Trace
from forelens.report.explorer.packing import pack
from forelens.report.explorer.thought import Thought, arrange
from forelens.runs import tables
from forelens.runs.folder import RunFolder
from forelens.runs.manifest import Manifest
from forelens.runs.positions import read_positions
from forelens.scoring.scorecard import Scorecard
from forelens.scoring.words import Words

MOST_TRACES = 200
MOST_BYTES = 6_000_000
# Bounds memory and time where every position of long thoughts was read.
MOST_READINGS = 1_500_000


def pack_thoughts(
    folder: RunFolder, manifest: Manifest, scorecard: Scorecard
) -> dict[Thought, str]:
    """Thoughts with their packed form, as many as fit, and at least one if any was read."""
    held: dict[Thought, str] = {}
    size = 0
    for thought in _thoughts(folder, manifest, scorecard):
        packed = pack(thought)
        size += len(packed)
        if held and size > MOST_BYTES:
            break
        held[thought] = packed
    return held


def _thoughts(folder: RunFolder, manifest: Manifest, scorecard: Scorecard) -> Iterator[Thought]:
    questions = {question.id: question for question in folder.read_questions()}
    traces = _candidates(folder, manifest, _in_turn(list(questions.values()), scorecard.split))
    if not traces:
        return
    wanted = pa.array({trace.question_id for trace in traces}, pa.string())
    shards = [
        shard.filter(pc.is_in(shard["question_id"], wanted))
        for shard in folder.readings.tables(tables.READINGS_WITHOUT_LOGITS)
    ]
    readings = pa.concat_tables(shards).combine_chunks()
    rows = readings.select(["question_id", "sample"]).to_pandas().groupby(["question_id", "sample"])
    vocabulary = folder.read_vocabulary()
    words = Words(vocabulary)
    lenses = [lens.name for lens in manifest.lenses]
    chosen = {lens: layers["foresight"] for lens, layers in scorecard.chosen_layers.items()}
    for trace in traces:
        if trace.key in rows.indices:
            arranged = arrange(readings.take(rows.indices[trace.key]), lenses)
            yield Thought(questions[trace.question_id], trace, vocabulary, words, *arranged, chosen)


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
    line = sorted((sample, places[id_], id_, row) for row, (sample, id_) in enumerate(keys))
    traces = chain.from_iterable(tables.to_records(stored.slice(row, 1), Trace) for *_, row in line)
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
