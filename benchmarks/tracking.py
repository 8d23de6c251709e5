"""Ranking a word through two lenses at every layer, beside TransformerLens."""

import numpy as np

import forelens as fl
from benchmarks.measuring import Row, operations_per_second, require, timed
from forelens.scoring.following import follow


def words(subject):
    bank = [each for each in fl.load_questions() if each.middle]
    many = [
        (f"{n}. {each.text}", each.middle) for n in range(1000) for each in [bank[n % len(bank)]]
    ]
    yield _compared(subject, "Track 1 text, every position", many[:1], None)
    yield _compared(subject, "Track 1 text, its last position", many[:1], [-1])
    yield _compared(subject, "Track 1,000 texts, their last position", many, [-1])


def _compared(subject, stage, pairs, positions):
    model, layers = subject.model, subject.lens.layers
    texts, followed = zip(*((text, [word]) for text, word in pairs), strict=True)

    def ours():
        lenses = ["logit", subject.lens]
        return fl.track(model, texts, followed, lenses, positions=positions, layers=layers)

    if len(texts) == 1:
        ours()
    own = timed(ours)
    if subject.peer_python is None:
        return Row(stage, own)
    chat = model.chat
    tokens = [follow(word, chat.vocabulary, chat.encode).tokens for (word,) in followed]
    peer = subject.transformer_lens(
        "track",
        ids=[chat.encode_raw(text) for text in texts],
        words=[np.resize(each, 8).tolist() for each in tokens],
        layers=layers,
        last_only=positions is not None,
    )
    # Deep in the ranking, tokens lie closer together than two sums in different orders agree.
    share = np.isclose(
        own.result["rank"], peer.result, rtol=0.1 if subject.on_gpu else 0.002
    ).mean()
    check = require(
        share > (0.8 if subject.on_gpu else 0.995), f"same ranks in {share:.1%} of rows"
    )
    return Row(
        stage, own, "TransformerLens, batched", peer, _limit(subject, texts, own.result), check
    )


def _limit(subject, texts, table):
    """The time for the blocks' and the head's products alone."""
    model, weights = subject.model, subject.block_weights * (subject.model.blocks - 1)
    tokens = sum(len(model.chat.encode_raw(text)) for text in texts)
    operations = 2 * (weights * tokens + model.head.weight.numel() * len(table))
    return operations / operations_per_second(model.device, model.dtype)
