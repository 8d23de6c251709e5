"""A thought as compressed JSON, which the page unpacks only when it is picked."""

import base64
import gzip
import json
from typing import Any

import numpy as np
import pandas as pd

from forelens.escaping import printable
from forelens.report.explorer.thought import Thought

# Positions times readouts. This many pack into about 2 MB.
READINGS_PER_THOUGHT = 80_000


def pack(thought: Thought, ranks: pd.DataFrame | None = None) -> str:
    trace, vocabulary = thought.trace, thought.vocabulary
    kept = kept_readouts(thought)
    span = slice(trace.thought_start, trace.thought_end)
    tokens, top = np.unique(thought.top[:, kept], return_inverse=True)
    content = {
        "question": printable(thought.question.text),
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
        # [position, readout, rank], flat: indices into the two lists that follow.
        "top": top.ravel().tolist(),
        "labels": [printable(vocabulary.label(token)) for token in tokens.tolist()],
        "labelWords": thought.words.of_token[tokens].tolist(),
        "rankMaps": [] if ranks is None else _rank_maps(thought, ranks, kept),
    }
    packed = gzip.compress(json.dumps(content, separators=(",", ":")).encode(), 4, mtime=0)
    return base64.b64encode(packed).decode()


def kept_readouts(thought: Thought) -> list[int]:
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


def _about(thought: Thought, layers_left_out: int) -> str:
    question, trace = thought.question, thought.trace
    parts = [
        question.kind,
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


def _rank_maps(thought: Thought, ranks: pd.DataFrame, kept: list[int]) -> list[dict[str, Any]]:
    shown = {thought.readouts[index] for index in kept}
    maps = []
    for word, lens, grid in thought.rank_grids(ranks):
        layers = [layer for layer in grid.index.tolist() if (lens, layer) in shown]
        maps.append(
            {
                "word": printable(word),
                "lens": printable(lens),
                "layers": layers,
                "ranks": grid.loc[layers].fillna(len(thought.vocabulary)).to_numpy(int).tolist(),
                "written": thought.occurrences(word),
            }
        )
    return maps
