"""The models that are timed. Random weights take as long as real ones, and never stop."""

import itertools
import string
import subprocess
import tempfile
from functools import cached_property
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import forelens as fl
from benchmarks.measuring import Timed
from forelens.lenses.catalog import resolve_lenses
from forelens.lenses.jacobian import JacobianLens
from forelens.questions.question_set import take_evenly
from forelens.settings import DEFAULT_MODEL


def _qwen3(width, mlp, blocks, heads, **rest):
    sizes = {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936} | rest
    return transformers.Qwen3Config(
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=blocks,
        num_attention_heads=heads,
        max_position_embeddings=40960,
        **sizes,
    )


SHAPES = {
    "smollm2": None,
    "qwen3-8b": lambda: _qwen3(4096, 12288, 36, 32),
    "qwen3-1.7b": lambda: _qwen3(2048, 6144, 28, 16, tie_word_embeddings=True),
    "tiny": lambda: _qwen3(64, 128, 4, 4, num_key_value_heads=2, head_dim=16, vocab_size=4096),
}


class Subject:
    def __init__(self, shape=None, peer_python=None, memory_cap=None):
        self.on_gpu = torch.cuda.is_available()
        self.shape = shape or ("qwen3-8b" if self.on_gpu else "smollm2")
        self.peer_python = peer_python
        if memory_cap and self.on_gpu:
            total = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, memory_cap * 1e9 / total))

    @cached_property
    def model(self):
        if SHAPES[self.shape] is None:
            return fl.load_model(DEFAULT_MODEL, device="cuda:0" if self.on_gpu else "cpu")
        config = SHAPES[self.shape]()
        torch.manual_seed(0)
        with torch.device("cuda" if self.on_gpu else "cpu"):
            dtype = torch.bfloat16 if self.on_gpu else torch.float32
            network = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        return fl.load_model(network, word_tokenizer(config.vocab_size))

    @cached_property
    def lens(self):
        if SHAPES[self.shape] is None:
            return resolve_lenses(["jacobian"], DEFAULT_MODEL)[0]
        width, device = self.model.width, self.model.device
        return JacobianLens(
            {
                layer: (torch.randn(width, width, device=device) / width**0.5).half()
                for layer in range(self.model.blocks - 1)
            }
        )

    @property
    def block_weights(self):
        """How many a block multiplies by. Once packed, they are no longer its parameters."""
        config = self.model.anatomy.config
        heads = config.num_attention_heads + config.num_key_value_heads
        return self.model.width * (3 * config.intermediate_size + 2 * heads * config.head_dim)

    def prompts(self, count):
        """The bank's, which come round again if it runs out."""
        questions = take_evenly(fl.load_questions().questions, count)
        prompts = [self.model.chat.prompt_ids(question) for question in questions]
        return list(itertools.islice(itertools.cycle(prompts), count))

    def transformer_lens(self, task, **inputs):
        """Run a task of `transformer_lens_peer.py` in the peer's environment."""
        with tempfile.TemporaryDirectory() as scratch:
            folder, source = Path(scratch), DEFAULT_MODEL
            if SHAPES[self.shape] is not None:
                source = str(folder / "model")
                self.model.network.save_pretrained(source)
                self.model.chat.tokenizer.save_pretrained(source)
            if task != "fit":
                fl.save_lens(self.lens, folder / "lens.pt")
            setting = {"model": source, "device": self.model.device.type, "dtype": self.model.dtype}
            torch.save(setting | inputs, folder / "inputs.pt")
            script = Path(__file__).with_name("transformer_lens_peer.py")
            torch.cuda.empty_cache()
            done = subprocess.run(
                [self.peer_python, script, task, folder], capture_output=True, text=True
            )
            if done.returncode:
                raise SystemExit(done.stderr)
            return Timed(**torch.load(folder / "outputs.pt"))


def word_tokenizer(size):
    """The bank's words, and made-up ones to fill the vocabulary."""
    splitter = pre_tokenizers.Whitespace()
    text = " ".join(question.text for question in fl.load_questions().questions)
    real = ["<unknown>", *(word for word, _ in splitter.pre_tokenize_str(text))]
    made_up = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
    words = list(dict.fromkeys([*real, *itertools.islice(made_up, size)]))[:size]
    backend = Tokenizer(models.WordLevel(dict(zip(words, itertools.count())), "<unknown>"))
    backend.pre_tokenizer = splitter
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unknown>")
