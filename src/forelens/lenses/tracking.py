"""Rank chosen words through lenses, over the whole vocabulary."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from forelens.lenses.lens import Lens
from forelens.lenses.reading import gathered, read_states
from forelens.model.model import Model
from forelens.scoring.following import FollowedWord

RANKS = pa.schema(
    {
        "text": pa.int64(),
        "position": pa.int64(),
        "lens": pa.string(),
        "layer": pa.int64(),
        "word": pa.string(),
        "rank": pa.int64(),
        "log_prob": pa.float32(),
        "first_token_only": pa.bool_(),
    }
)


def track_words(
    model: Model,
    lenses: Sequence[Lens],
    texts: Sequence[Sequence[int]],
    positions: Sequence[Sequence[int]],
    words: Sequence[Sequence[FollowedWord]],
) -> pd.DataFrame:
    """A row of `RANKS` for each text's positions and words, each lens and each of its layers."""
    numbers = [n for n in range(len(texts)) if len(positions[n]) and words[n]]
    layers = sorted({layer for lens in lenses for layer in lens.layers})
    ids, places = ([column[n] for n in numbers] for column in (texts, positions))
    tables = [
        rank_table(model, lenses, states, [(n, positions[n], words[n]) for n in some])
        for group, states in read_states(model, ids, places, layers)
        for some in [numbers[group.start : group.stop]]
    ]
    return pa.concat_tables([RANKS.empty_table(), *tables]).to_pandas()


@torch.no_grad()
def rank_table(
    model: Model,
    lenses: Sequence[Lens],
    states: Mapping[int, Tensor],
    texts: Sequence[tuple[int, Sequence[int], Sequence[FollowedWord]]],
) -> pa.Table:
    """`RANKS` from the `states` of these texts, each given as its number, positions and words."""
    numbers, positions, words = zip(*texts, strict=True)
    text_of = np.repeat(np.arange(len(texts)), [len(each) for each in positions])
    tokens, head = _padded(words), model.head
    parts, done = [], 0
    for rows in gathered(model, lenses, states):
        own = tokens[text_of[np.arange(done, done := done + len(rows)) % len(text_of)]]
        parts.append(head.ranks(head.normalise(rows), own))
    names, layers = zip(*((lens.name, at) for lens in lenses for at in lens.layers), strict=True)
    shape = len(names), len(text_of), tokens.shape[1]
    ranks, log_probs = (torch.cat(p).view(shape).cpu().numpy() for p in zip(*parts, strict=True))

    counts = np.array([len(each) for each in words])
    is_asked = np.arange(shape[2]) < counts[text_of, None, None]
    at, readout, slot = np.broadcast_to(is_asked, (shape[1], shape[0], shape[2])).nonzero()
    word, flat = (counts.cumsum() - counts)[text_of[at]] + slot, [w for ws in words for w in ws]
    columns = {
        "text": np.array(numbers)[text_of[at]],
        "position": np.concatenate(positions)[at],
        "lens": pa.array(names).take(readout),
        "layer": np.array(layers)[readout],
        "word": pa.array([each.text for each in flat]).take(word),
        "rank": ranks[readout, at, slot],
        "log_prob": log_probs[readout, at, slot],
        "first_token_only": np.array([each.first_token_only for each in flat])[word],
    }
    return pa.table(columns, RANKS)


def _padded(words: Sequence[Sequence[FollowedWord]]) -> Tensor:
    """[text, word, spelling]. A short list goes round again."""
    slots, spellings = max(map(len, words)), max(len(w.tokens) for each in words for w in each)
    rows = [
        np.resize([np.resize(w.tokens, spellings) for w in each], (slots, spellings))
        for each in words
    ]
    return torch.from_numpy(np.stack(rows))
