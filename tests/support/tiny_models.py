"""Tiny random models of the real architectures, with real chat templates."""

import json
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from forelens.model.loading import load_model
from forelens.questions.question_set import load_questions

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
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
PER_LAYER_INPUTS = {"vocab_size_per_layer_input": 768, "hidden_size_per_layer_input": 8}
# A setting of None is one that the architecture doesn't have.
ARCHITECTURES = {
    "qwen3": {},
    "llama": {"tie_word_embeddings": True},
    "gemma2": WINDOWED | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gpt2": {"head_dim": None, "num_key_value_heads": None, "intermediate_size": None},
    "mistral": {"sliding_window": 6},
    "qwen2": {},
    "smollm3": {"no_rope_layer_interval": 2},
    "gemma3_text": WINDOWED | {"query_pre_attn_scalar": 8},
    "gpt_neox": {"head_dim": None, "num_key_value_heads": None},
    "olmo3": WINDOWED,
    "gpt_oss": WINDOWED | EXPERTS | {"rope_parameters": {"rope_type": "default"}},
    "mixtral": EXPERTS,
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "head_dim": 32,
    },
    "gemma4_text": WINDOWED
    | PER_LAYER_INPUTS
    | {"global_head_dim": 16, "num_kv_shared_layers": 2, "final_logit_softcapping": 5.0},
    "cohere": {"logit_scale": 0.25, "head_dim": None},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.5},
}
_VISION = {"hidden_size": 16, "intermediate_size": 16}
_TOWER = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2}
# What the checkpoints of these families hold: a text model beside a vision tower.
MULTIMODAL = {
    "gemma3": _TOWER | {"image_size": 32, "patch_size": 2},
    "gemma4": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    "qwen3_5": _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2},
}
CONTROL_TOKENS = {
    "deepseek": {
        "special": ("<｜User｜>", "<｜Assistant｜>"),
        "bos": "<｜begin▁of▁sentence｜>",
        "eos": "<｜end▁of▁sentence｜>",
    },
    "gptoss": {
        "special": ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>"),
        "added": (),
        "bos": "<|startoftext|>",
        "eos": "<|return|>",
    },
    "gemma3": {
        "special": ("<start_of_turn>", "<end_of_turn>"),
        "added": (),
        "bos": "<bos>",
        "eos": "<eos>",
    },
    "gemma4": {
        "special": ("<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>"),
        "added": (),
        "bos": "<bos>",
        "eos": "<eos>",
    },
}


def real_template(name):
    """A chat template as its model ships it, from the copies in the trl package."""
    try:
        file = distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    except PackageNotFoundError:
        pytest.skip("needs real chat templates: pip install --no-deps trl")
    return file.read_text(encoding="utf-8")


def family_tokenizer(template):
    """A tiny tokenizer with a real template, and that family's control tokens."""
    family = next((name for name in CONTROL_TOKENS if template.startswith(name)), None)
    return tiny_tokenizer(real_template(template), **CONTROL_TOKENS.get(family, {}))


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


def sentencepiece_tokenizer(template=CHATML):
    """As Llama 2's and Gemma's: ▁ for a space, a token for each byte, and a BOS of its own."""
    bpe = Tokenizer(models.BPE(byte_fallback=True))
    bpe.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=bytes_, show_progress=False)
    bpe.train_from_iterator([question.text for question in load_questions().questions], trainer)
    bpe = Tokenizer.from_str(json.dumps(json.loads(bpe.to_str()) | {"added_tokens": []}))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    bpe.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<s>", eos_token="</s>", add_bos_token=True
    )
    tokenizer.chat_template = template
    return tokenizer


def tiny_config(architecture, tokenizer, **overrides):
    if architecture in MULTIMODAL:
        text = tiny_config(f"{architecture}_text", tokenizer, **overrides)
        return transformers.AutoConfig.for_model(
            architecture,
            text_config=text.to_dict() | {"pad_token_id": 0},
            vision_config=dict(MULTIMODAL[architecture]),
        )
    settings = SHAPE | ARCHITECTURES.get(architecture, {}) | overrides
    return transformers.AutoConfig.for_model(
        architecture,
        **{"vocab_size": len(tokenizer)} | {k: v for k, v in settings.items() if v is not None},
        eos_token_id=tokenizer.eos_token_id,
        bos_token_id=tokenizer.bos_token_id,
        pad_token_id=None,
    )


def tiny_network(architecture="qwen3", tokenizer=None, seed=0, **overrides):
    """Norm gains are random, as gains of 1 would hide a doubled or missing norm."""
    config = tiny_config(architecture, tokenizer or tiny_tokenizer(), **overrides)
    task = "ImageTextToText" if architecture in MULTIMODAL else "CausalLM"
    torch.manual_seed(seed)
    auto = getattr(transformers, f"AutoModelFor{task}")
    network = auto.from_config(config, attn_implementation="eager")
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
