"""Decoding on a CPU, beside llama.cpp's `llama-batched-bench` on the same weights.

That program does no sampling. Both sides are timed after their prompts, at the better of two runs.
"""

import json
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import transformers

import forelens as fl
from benchmarks.measuring import Row, Timed, timed
from forelens.decoding import sampling
from forelens.decoding.engine import decode
from forelens.decoding.jobs import Job
from forelens.questions.question_set import take_evenly
from forelens.settings import DEFAULT_MODEL

PROGRAM = "llama-batched-bench"


def smollm2(subject):
    if not subject.on_gpu:
        yield from _compared(DEFAULT_MODEL, "float32", [(48, 160), (1, 160)])
        yield from _compared(DEFAULT_MODEL, "bfloat16", [(48, 160)])


def smollm3(subject):
    if not subject.on_gpu:
        yield from _compared("HuggingFaceTB/SmolLM3-3B", "bfloat16", [(1, 160), (16, 32), (48, 16)])


def _compared(name, dtype, sizes):
    model = fl.load_model(name, device="cpu", dtype=dtype)
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint, installed = Path(scratch, "model.gguf"), shutil.which(PROGRAM)
        if installed:
            _write_checkpoint(
                transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype), checkpoint
            )
        for rows, tokens in sizes:
            questions = take_evenly(fl.load_questions().questions, rows)
            jobs = [Job(model.chat.prompt_ids(q), tokens, seed) for seed, q in enumerate(questions)]
            ours = min((_ours(model, jobs) for _ in range(2)), key=lambda each: each.seconds)
            check = f"{1000 * ours.seconds / tokens:.0f} ms a token"
            if rows == 1:
                with mock.patch.object(sampling, "MOST_GUESSES", 0):
                    check += f"; {1000 * _ours(model, jobs).seconds / tokens:.0f} with no guesses"
            prompt = sum(len(job.prompt_ids) for job in jobs) // rows
            peer = Timed(_theirs(checkpoint, rows, prompt, tokens), 0) if installed else None
            stage = f"{Path(name).name}, {dtype}, {rows} × {tokens}"
            yield Row(stage, ours, "llama.cpp" if installed else f"no {PROGRAM}", peer, check=check)


def _ours(model, jobs):
    steps = decode(model, jobs, model.chat.convention.sampling, stop_ids=set())
    started = time.perf_counter()
    while not next(steps):  # A pass over the prompts advances no job.
        started = time.perf_counter()
    peak_bytes = timed(lambda: list(steps)).peak_bytes
    return Timed(time.perf_counter() - started, peak_bytes)


def _write_checkpoint(network, path):
    """A GGUF file with no vocabulary, which serves for timing alone."""
    import gguf

    config, half = network.config, network.dtype == torch.bfloat16
    architecture = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[config.model_type]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    head_width = network.model.layers[0].self_attn.head_dim
    writer.add_key_length(head_width)
    writer.add_value_length(head_width)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    for name, weight in network.named_parameters():
        name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if half and weight.ndim == 2:
            raw = weight.detach().view(torch.uint8).numpy()
            writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, weight.detach().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _theirs(checkpoint, rows, prompt_tokens, new_tokens):
    """With the quicker of its attention kernels. A shared prompt is computed once, and copied."""
    times = []
    for flash_attention in ("on", "off"):
        flags = {
            "-m": checkpoint,
            "-c": rows * (prompt_tokens + new_tokens + 256),
            "-npp": prompt_tokens,
            "-ntg": new_tokens,
            "-npl": rows,
            "-t": torch.get_num_threads(),
            "-fa": flash_attention,
            "--output-format": "jsonl",
        }
        command = [PROGRAM, "-pps", *(str(part) for flag in flags.items() for part in flag)]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        row = json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))
        times.append(row["t_tg"])
    return min(times)
