"""Tiny random models of the real architectures, with real chat templates."""

from functools import cache
from importlib.metadata import PackageNotFoundError, distribution

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from forelens.models.loading import load_model
from forelens.questions import load_questions

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
}
WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}
ARCHITECTURES = {
    "qwen3": {},
    "llama": {"tie_word_embeddings": True},
    "gemma2": WINDOWED | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gpt2": {"head_dim": None, "num_key_value_heads": None, "intermediate_size": None},
}


def real_template(name):
    """A chat template as its model ships it, from the copies in the trl package."""
    try:
        file = distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    except PackageNotFoundError:
        pytest.skip("needs real chat templates: pip install --no-deps trl")
    return file.read_text(encoding="utf-8")


@cache
def _trained_bpe():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=700, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    bpe.train_from_iterator([question.text for question in load_questions().questions], trainer)
    return bpe.to_str()


def tiny_tokenizer(
    template=CHATML,
    *,
    special=("<|im_start|>", "<|endoftext|>"),
    added=("<think>", "</think>"),
    eos="<|im_end|>",
    bos=None,
):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained_bpe()), eos_token=eos, bos_token=bos
    )
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens(list(added))
    tokenizer.chat_template = template
    return tokenizer


def tiny_network(architecture="qwen3", tokenizer=None, seed=0, **overrides):
    """Norm gains are random, as gains of 1 would hide a doubled or missing norm."""
    tokenizer = tokenizer or tiny_tokenizer()
    settings = SHAPE | ARCHITECTURES.get(architecture, {}) | overrides
    config = transformers.AutoConfig.for_model(
        architecture,
        **{"vocab_size": len(tokenizer)} | {k: v for k, v in settings.items() if v is not None},
        eos_token_id=tokenizer.eos_token_id,
        bos_token_id=tokenizer.bos_token_id,
        pad_token_id=None,
    )
    torch.manual_seed(seed)
    network = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for weight in network.parameters():
            if weight.ndim == 1:
                weight += 0.3 * torch.randn_like(weight)
    return network.eval()


def tiny_model(architecture="qwen3", device="cpu", **overrides):
    tokenizer = tiny_tokenizer()
    return load_model(tiny_network(architecture, tokenizer, **overrides).to(device), tokenizer)


def save_tiny_model(folder, architecture="qwen3", tokenizer=None, **overrides):
    tokenizer = tokenizer or tiny_tokenizer()
    tiny_network(architecture, tokenizer, **overrides).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
