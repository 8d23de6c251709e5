"""A tiny Qwen3 with weights set by hand, whose answer is set at a known token of its thought.

Every thought has eight sentences. The third draws a cue at random, the seventh writes that cue's
word, and the reply gives it again. Asked before there is a cue, the model gives the first word.
"""

import json
import math
from itertools import pairwise

import torch

from tests.support import instruments
from tests.support.instruments import CODE, CUED, CUES, HELD, ONE, WIDTH, WORDS

ASKING = "The answer is **"
BARE_WORDS = [word.strip() for word in WORDS]
STEPS = [f" Step {name}." for name in ("aa", "bb", "cc", "dd", "ee", "ff", "gg", "hh")]
# Each is followed by one token of the next.
CHAIN = [
    ["<think>"],
    *([step] for step in STEPS[:2]),
    CUES,
    *([step] for step in STEPS[2:6]),
    WORDS,
    *([step] for step in STEPS[6:]),
    ["</think>"],
    ["\n\n"],
    [ASKING],
    BARE_WORDS,
    ["**"],
    ["<|im_end|>"],
]
DECIDED_AFTER, WRITTEN_AFTER = 3, 7
"""How many sentences it takes."""


def build_decider(folder, questions=32):
    """Write `decider/` and `questions.jsonl`, whose gold answer is always the first word."""
    tokenizer = instruments.tokenizer_with([ASKING, "**", *CUES, *STEPS, *WORDS, *BARE_WORDS])
    _network(tokenizer).save_pretrained(folder / "decider")
    tokenizer.save_pretrained(folder / "decider")
    rows = ({"question": f"Pick {n}?", "answer": BARE_WORDS[0]} for n in range(questions))
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


@torch.no_grad()
def _network(tokenizer):
    network = instruments.blank_network(tokenizer, 0, ["full_attention"] * 3)
    ids, first = tokenizer.get_added_vocab(), ONE + 2
    chain = [[ids[token] for token in link] for link in CHAIN]
    embeddings, head = network.model.embed_tokens.weight, network.lm_head.weight
    codes = torch.nn.functional.normalize(torch.randn(len(WORDS), CODE), dim=1)

    flags = torch.full((len(embeddings),), first)
    for flag, tokens in enumerate(chain, first + 1):
        flags[tokens] = flag
    cues, words, bare = (chain[CHAIN.index(link)] for link in (CUES, WORDS, BARE_WORDS))
    embeddings[range(len(flags)), flags] = embeddings[:, ONE] = embeddings[:, ONE + 1] = 1
    embeddings[cues, ONE + 1], embeddings[cues, CUED] = 0, codes

    head[:, ONE] = -100
    for before, after in pairwise([[0], *chain]):
        head[after, flags[before[0]]] = 200
    head[words, HELD] = head[bare, HELD] = 60 * codes
    head[bare[0], ONE] += 1
    head *= 2 / math.sqrt(WIDTH)
    instruments.copy_code(network.model.layers[1], [flags[cues[0]]], CUED, HELD, math.sqrt(3))
    instruments.disguise(network)
    return network.eval()
