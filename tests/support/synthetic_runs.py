"""Complete run folders made without a model, with a planted signal whose size is known."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from forelens.records import Question, Trace, Vocabulary
from forelens.report.results import scored_in_memory
from forelens.scoring.positions import read_positions
from forelens.scoring.words import Words
from forelens.seeds import stream
from forelens.settings import TOP_K, TOP_WORDS, Study
from forelens.store import tables
from forelens.store.folder import RunFolder
from forelens.store.manifest import LensRecord, Manifest, ModelRecord

KINDS = ("factual", "multi-hop", "analogy", "arithmetic")
SIGNAL = {"logit": 0.05, "jacobian": 0.4, "output": 0.05}
TRACES_PER_SHARD = 100

_SPECIAL = ["<|end|>", "<think>", "</think>"]
_END, _OPEN, _CLOSE = range(3)
_COMMON = [
    *[" the", ",", " of", ".", " is", " and", " to", " a", " that", " in", " it", " so", " we"],
    *[" The", "\n", " was", " for", " this", " which", "ing", "ed", " 1", "2", " but", " not"],
]
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
_CONTENT = [f" {a}{b}{c}" for a in _SYLLABLES for b in _SYLLABLES[::3] for c in "lnr"]
_FIRST_COMMON = len(_SPECIAL)
_FIRST_CONTENT = _FIRST_COMMON + len(_COMMON)


def write_synthetic_run(
    path,
    questions=48,
    *,
    layers=5,
    lenses=("logit", "jacobian"),
    kinds=KINDS,
    texts=(),
    thought_tokens=(100, 160),
    reasoning="native",
    signal=SIGNAL,
    readouts=None,
    **settings,
):
    """Write a finished run of nonsense thoughts, and return its `RunFolder`.

    Each of `lenses` is read at layers 0..`layers`-1, and the model has one block more.
    `signal` gives each lens's chance of holding a word 4 to 24 tokens ahead, at its best layer,
    `best_layer(layers)`. `readouts` adds lenses, as in `write_run`.
    The first questions take their text from `texts`, which their thoughts quote as well; a `bytes`
    entry is quoted as one token a byte. Thoughts have from `thought_tokens[0]` to `[1]` tokens.
    `settings` go to `Study`: samples, positions, seed, horizons, preset and so on.
    """
    study = Study(**{"model": "synthetic/model", "lenses": lenses, "positions": 16} | settings)
    pieces = {text.encode(): None for text in _SPECIAL + _COMMON + _CONTENT}
    quoted = [_split(text) for text in texts]
    pieces |= {piece: None for split in quoted for piece in split}
    vocabulary = Vocabulary(tuple(pieces), frozenset({_END, _OPEN, _CLOSE}))
    token_of = {piece: token for token, piece in enumerate(pieces)}

    asked, traces = [], []
    for number in range(questions):
        random = stream("synthetic question", number)
        topic = _draw_content(random, 12)
        quote = [token_of[piece] for piece in quoted[number]] if number < len(quoted) else []
        prompt = quote or _draw_text(random, 18, topic)
        question = Question(
            id=f"q{number:03}",
            text=vocabulary.text(prompt),
            kind=kinds[number % len(kinds)],
            answer=vocabulary.label(topic[0]).strip(),
        )
        asked.append(question)
        for sample in range(study.samples):
            random = stream("synthetic trace", study.seed, number, sample)
            length = random.integers(thought_tokens[0], thought_tokens[1] + 1)
            thought = _draw_text(random, length, topic)
            thought[20:20] = quote
            answer = int(topic[random.choice(2, p=[0.7, 0.3])]) if random.random() < 0.9 else None
            traces.append(_trace(question, sample, prompt, thought, answer, reasoning))

    read = (*lenses, "output", *["text"] * ("future" in lenses))
    planted = {name: _planted(name, signal.get(name, 0), layers) for name in read}
    return write_run(
        path,
        asked,
        traces,
        vocabulary,
        planted | (readouts or {}),
        study=study,
        layers=layers,
        reasoning=reasoning,
    )


def scorecard_of(folder, study=None):
    return scored_in_memory(folder, study or folder.read_manifest().study).scorecard


def best_layer(layers):
    return 2 * layers // 3


def write_run(path, questions, traces, vocabulary, readouts, *, study, layers, reasoning="native"):
    """Write a run whose readings come from `readouts`, which must include "output".

    Each is `read(trace, positions, layers)`, giving ids that broadcast to [position, layer, rank].
    The first 10 are the top tokens. The word list is the content words among them all, and then
    a filler that is no target. A lens named "future" needs a readout named "text".
    """
    study, words = study.with_positions(reasoning), Words(vocabulary)
    names = [name for name in readouts if name not in ("output", "text")]
    stored_layers = {name: np.arange(layers) for name in names}
    stored_layers |= {"output": np.array([layers]), "text": np.array([-1])}
    model = ModelRecord(
        study.model, None, "0" * 16, "1" * 16, layers + 1, "float32", "cpu", reasoning
    )
    lenses = [
        LensRecord(
            name=name,
            kind=name if name in ("logit", "jacobian", "tuned", "future") else "custom",
            source=name,
            layers=list(range(layers)),
            signature=[0.0],
            verified="weights",
        )
        for name in names
    ]
    resolved = replace(study, lenses=names, max_new_tokens=256, temperature=0.6, top_p=1, top_k=20)
    folder = RunFolder(path)
    folder.write_manifest(Manifest(resolved, model, lenses, {"forelens": "0.1.0"}))
    folder.write_questions(questions)
    folder.write_vocabulary(vocabulary)
    with folder.traces.appending() as appender:
        appender.append(tables.to_table(traces, tables.TRACES))
    for start in range(0, len(traces), TRACES_PER_SHARD):
        with folder.readings.appending() as appender:
            parts = [
                _readings(trace, np.array(positions), name, stored_layers[name], read, words)
                for trace in traces[start : start + TRACES_PER_SHARD]
                if (positions := read_positions(trace, study))
                for name, read in readouts.items()
            ]
            appender.append(pa.concat_tables(parts).combine_chunks() if parts else None)
    return folder


def _split(text):
    if isinstance(text, bytes):
        return [bytes([byte]) for byte in text]
    return [piece.encode() for piece in re.findall(r"(?s)[\u3400-\u9fff]| ?\w+| ?\S+|.", text)]


def _draw_content(random, size):
    """Word ids, roughly by Zipf's law."""
    rank = 20 * (1 + len(_CONTENT) / 20) ** random.random(size) - 20
    return _FIRST_CONTENT + rank.astype(int)


def _draw_tokens(random, size):
    common = _FIRST_COMMON + (len(_COMMON) * random.random(size) ** 2).astype(int)
    return np.where(random.random(size) < 0.6, common, _draw_content(random, size))


def _draw_text(random, length, topic):
    on_topic = random.random(length) < 0.2
    return np.where(on_topic, random.choice(topic, length), _draw_tokens(random, length)).tolist()


def _trace(question, sample, prompt, thought, answer, reasoning):
    opening, closing = ([_OPEN], [_CLOSE]) if reasoning == "native" else ([], [])
    start = len(prompt) + len(opening)
    end = start + len(thought)
    ending = [] if answer is None else [*closing, answer, _END]
    return Trace(
        question_id=question.id,
        sample=sample,
        kind=question.kind,
        prompt_ids=tuple(prompt),
        output_ids=(*opening, *thought, *ending),
        thought_start=start,
        thought_end=end,
        answer_start=None if answer is None else end + len(closing),
        ending="length" if answer is None else "stop",
    )


def _planted(name, strength, depth):
    """Noise, with the next token on top in late layers and later words around the best layer."""

    def read(trace, positions, layers):
        random = stream("synthetic readout", name, *trace.key)
        ids = np.array(trace.ids)
        shape = (len(positions), len(layers))
        top = _draw_tokens(random, (*shape, TOP_K))
        knows_next = random.random(shape) < 0.8 * ((layers + 1) / (depth + 1)) ** 2
        top[..., 0] = np.where(knows_next, ids[positions + 1, None], top[..., 0])
        distance = 0 if name in ("output", "text") else np.abs(layers - best_layer(depth))
        chance = strength / (1 + 6 * distance / depth)
        for rank in range(1, TOP_K, 2):
            later = ids[positions[:, None] + random.integers(4, 25, shape)]
            top[..., rank] = np.where(random.random(shape) < chance, later, top[..., rank])
        return np.concatenate([top, _draw_content(random, (*shape, TOP_WORDS - TOP_K))], axis=2)

    return read


def _readings(trace, positions, lens, layers, read, words):
    ranked = np.atleast_1d(read(trace, positions, layers))
    shape = len(positions), len(layers), max(ranked.shape[-1], TOP_K)
    ranked, rows = np.broadcast_to(ranked, shape), len(positions) * len(layers)
    top, lists = ranked[:, :, :TOP_K], words.among(ranked.reshape(rows, -1))
    lists = np.pad(lists, ((0, 0), (0, TOP_WORDS - lists.shape[1])), constant_values=-1)
    lists[lists < 0] = np.flatnonzero(~words.has_content)[0]
    offsets = np.arange(rows + 1, dtype=np.int32) * TOP_K
    logits = np.tile(np.linspace(18, 9, TOP_K, dtype=np.float32), rows)
    columns = {
        "question_id": pa.repeat(trace.question_id, rows),
        "sample": np.full(rows, trace.sample),
        "position": np.repeat(positions, len(layers)),
        "lens": pa.repeat(lens, rows),
        "layer": np.tile(layers, len(positions)),
        "top_ids": pa.ListArray.from_arrays(offsets, top.astype(np.int32).ravel()),
        "top_logits": pa.ListArray.from_arrays(offsets, logits),
        "top_words": pa.ListArray.from_arrays(offsets // TOP_K * TOP_WORDS, lists.ravel()),
    }
    return pa.table(columns, tables.READINGS)
