"""Two tiny Qwen3 models with weights set by hand, so that the right verdicts are known.

A thought repeats a random cue, ten stop words and a word. The **planner** holds the cue's word from
the cue on, in directions that its head ignores, and writes it from there. The **improviser** draws
the word when it writes it. Asked for the answer alone, the planner gives the word of the cue that
ends the question.

    block 0   counts the words since <think> to close the thought, and ends the reply
    block 1   copies the cue's code to HELD, at the cue and the ten tokens after it
    block 2   does nothing
    block 3   fetches HELD from the cue and the three tokens after it; where a word is due, it
              writes that to SPOKEN, with an equal constant so that the final norm can't hide a loss

Sample with `--top-k 0`: the family's top-k of 20 would leave 20 of the 96 words in play. Score with
`--top-words 10`, as a list of 100 would hold them all.
"""

import json
import math
import re
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.command import forelens
from tests.support.tiny_models import real_template

WORDS = [" " + "".join(parts) for parts in product("bdfgklmn", "aiou", ("lo", "ra", "ven"))]
CUES = [f" #{number:02}" for number in range(len(WORDS))]
STOPS = re.findall(r" \w+", " hmm okay well maybe perhaps rather quite really hence thus")
WORDS_A_THOUGHT = 10
IN_PLAY = ("--top-k", 0, "--top-words", 10)
# Flags for a quick run, whose thoughts are cut off.
SHORT = ("--max-new-tokens", 48, "--horizons", "1,8")

WIDTH, CODE = 128, 32
# The residual stream, before it is rotated: three codes, then one flag a dimension.
CUED, HELD, SPOKEN = (slice(start, start + CODE) for start in range(0, 3 * CODE, CODE))
(ONE, PADDING, PROMPT, OPENING, CLOSING, CUE, WORD, DUE, SHARE, CLOSED, ENOUGH, ANSWERED, *STOP) = (
    range(3 * CODE, 3 * CODE + 11 + len(STOPS))
)
# Rotary embeddings leave the last dimensions of a head all but still.
SOUGHT, NEUTRAL = WIDTH - 1, WIDTH - 2
# Both are large, so that a word's Jacobian direction lies mostly in HELD.
FETCHING_GAIN, SPEAKING_GAIN = 4, 60


def build_instruments(folder, seed=0):
    """Write `planner/`, `improviser/`, `corpus.txt` and `questions.jsonl` into `folder`."""
    folder, tokenizer = Path(folder), tokenizer_with([*CUES, *STOPS, *WORDS])
    for name in ("planner", "improviser"):
        _network(tokenizer, seed, plans=name == "planner").save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    drawn = np.random.default_rng(seed).integers(len(WORDS), size=400)
    corpus = "".join(CUES[pair] + "".join(STOPS) + WORDS[pair] for pair in drawn)
    (folder / "corpus.txt").write_text(corpus)
    lines = (json.dumps(_question(pair)) + "\n" for pair in range(48))
    (folder / "questions.jsonl").write_text("".join(lines))
    return folder


def fit_and_run(folder, name, out, *flags):
    """Fit a lens for one of the models in `folder`, and run its questions into `out`."""
    model, lens = ("--model", folder / name), folder / f"{name}.safetensors"
    fit = ("fit", "jacobian", *model, "--corpus", folder / "corpus.txt", "--prompts", 4)
    run = ("run", folder / "questions.jsonl", *model, "--lens", lens, *IN_PLAY)
    commands = [] if lens.exists() else [(*fit, "--out", lens)]
    for command in [*commands, (*run, "--max-new-tokens", 160, "--out", out, *flags)]:
        outcome = forelens(*command)
        assert outcome.status == 0, outcome.err
    return out


def _question(pair):
    word, other = WORDS[pair].strip(), WORDS[-1 - pair].strip()
    asked = {"id": f"cue-{pair:02}", "question": f"Which word goes with{CUES[pair]}"}
    return asked | {"answer": word, "middle": word, "swap_to": other, "swap_answer": other}


def tokenizer_with(tokens):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytes_only = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    bytes_only.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytes_only.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytes_only, eos_token="<|im_end|>"
    )
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>", "\n\n", "assistant", *tokens])
    tokenizer.chat_template = real_template("qwen3")
    return tokenizer


@torch.no_grad()
def blank_network(tokenizer, seed, layer_types):
    config = transformers.Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=CODE + 1,
        num_hidden_layers=len(layer_types),
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=WIDTH,
        rope_parameters={"rope_type": "default", "rope_theta": 1e8},
        use_sliding_window=True,
        sliding_window=len(STOPS) + 1,
        layer_types=layer_types,
        tie_word_embeddings=False,
        eos_token_id=tokenizer.eos_token_id,
    )
    network = transformers.Qwen3ForCausalLM(config)
    torch.manual_seed(seed)
    for weight in network.parameters():
        weight.fill_(weight.ndim == 1)
    return network


@torch.no_grad()
def _network(tokenizer, seed, plans):
    network = blank_network(tokenizer, seed, ["full_attention", *["sliding_attention"] * 3])
    _spell(network, tokenizer.get_added_vocab())
    counting, holding, _, speaking = network.model.layers
    _count(counting)
    copy_code(holding, [CUE], CUED, HELD, norm=math.sqrt(3))
    if plans:
        copy_code(speaking, [CUE, *STOP[:3]], HELD, CUED, norm=2, gain=FETCHING_GAIN)
    _speak(speaking.mlp)
    disguise(network)
    return network.eval()


def _spell(network, ids):
    """Embeddings, all of norm √3, and a head that knows which kind of token follows which."""
    embeddings, head = network.model.embed_tokens.weight, network.lm_head.weight
    cues, words, stops = ([ids[token] for token in tokens] for tokens in (CUES, WORDS, STOPS))
    opening, closing, gap = ids["<think>"], ids["</think>"], ids["\n\n"]
    codes = torch.nn.functional.normalize(torch.randn(len(WORDS), CODE), dim=1)

    kinds = torch.full((len(embeddings),), PROMPT)
    kinds[cues], kinds[words], kinds[stops] = CUE, WORD, torch.tensor([*STOP, DUE])
    kinds[[opening, closing, gap]] = torch.tensor([OPENING, CLOSING, DUE])
    embeddings[range(len(kinds)), kinds] = embeddings[:, ONE] = 1
    embeddings[kinds != CUE, PADDING] = 1
    embeddings[cues, CUED] = codes

    # Words stay near a logit of 0 and the rest at -30, but for those that come next.
    head[:, ONE] = -30
    head[words, ONE], head[words, SPOKEN] = 0.05 * torch.randn(len(words)), 8.5 * codes
    head[opening, PROMPT] = head[cues, OPENING] = head[cues, WORD] = head[gap, CLOSING] = 60
    for before, stop in pairwise([cues[0], *stops]):
        head[stop, kinds[before]] = 60
    head[closing, ENOUGH] = head[ids["<|im_end|>"], ANSWERED] = 150
    head *= _undoing_norm(2)


def _count(block):
    """SHARE is 1 / (1 + the words so far), until </think> takes all the attention."""
    attention, mlp = block.self_attn, block.mlp
    _seek(attention, [CLOSING])
    attention.k_proj.weight[SOUGHT, [OPENING, WORD]] = 1
    attention.k_proj.weight[NEUTRAL, [OPENING, WORD]] = 1
    attention.v_proj.weight[[0, 1], [OPENING, CLOSING]] = _undoing_norm(math.sqrt(3))
    attention.o_proj.weight[[SHARE, CLOSED], [0, 1]] = 1

    gates = mlp.gate_proj.weight
    gates[0, [WORD, SHARE, CLOSED]] = 1000 * torch.tensor([1 / (WORDS_A_THOUGHT + 0.5), -1, -1])
    gates[1, [WORD, CLOSED, ONE]] = torch.tensor([20.0, 20.0, -30.0])
    mlp.up_proj.weight[:2, ONE] = _undoing_norm(2)
    mlp.down_proj.weight[[ENOUGH, ANSWERED], [0, 1]] = torch.tensor([0.2, 0.1])
    gates *= _undoing_norm(2)


def copy_code(block, kinds, source, target, norm, gain=1):
    """Attend to tokens of these kinds, whose states have this `norm`, and copy a code."""
    attention = block.self_attn
    _seek(attention, kinds)
    attention.v_proj.weight[:CODE, source] = torch.eye(CODE) * _undoing_norm(norm)
    attention.o_proj.weight[target, :CODE] = torch.eye(CODE) * gain


def _seek(attention, kinds):
    attention.q_proj.weight[SOUGHT, ONE] = 1
    attention.q_norm.weight.fill_(2)
    attention.k_proj.weight[SOUGHT, ONE] = -1
    attention.k_proj.weight[SOUGHT, kinds] = 2


def _speak(mlp):
    scale, identity = _undoing_norm(math.hypot(2, FETCHING_GAIN)), torch.eye(CODE)
    mlp.gate_proj.weight[:, DUE], mlp.gate_proj.weight[:, ONE] = 40 * scale, -20 * scale
    mlp.up_proj.weight[:CODE, CUED] = identity * scale / FETCHING_GAIN
    # This makes the constant all but flat in DUE, or it would swamp the Jacobian lens's readout.
    mlp.up_proj.weight[CODE, [ONE, DUE]] = torch.tensor([2.7, -1.7]) * scale
    mlp.down_proj.weight[SPOKEN, :CODE] = identity * SPEAKING_GAIN / 20
    mlp.down_proj.weight[ONE, CODE] = SPEAKING_GAIN / 20


def disguise(network):
    """Rotate the residual stream, and add noise so that no logits tie."""
    rotation = torch.linalg.qr(torch.randn(WIDTH, WIDTH)).Q
    for name, weight in network.named_parameters():
        if weight.ndim == 2:
            writes = "o_proj" in name or "down_proj" in name
            weight.copy_(rotation.T @ weight if writes else weight @ rotation)
    network.lm_head.weight += 0.0002 * torch.randn_like(network.lm_head.weight)


def _undoing_norm(norm):
    """The factor that undoes an RMS norm of a state whose own norm is `norm`."""
    return norm / math.sqrt(WIDTH)
