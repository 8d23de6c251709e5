"""Thinking, beside transformers' `generate` at its best settings."""

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.measuring import Row, bytes_per_second, operations_per_second, require, timed
from forelens.decoding.engine import decode_all
from forelens.decoding.jobs import Job
from forelens.model.device import retry_smaller
from forelens.settings import Sampling

SAMPLING = Sampling(0.6, 0.95, 20)


def fixed_lengths(subject):
    rows, tokens = (200, 512) if subject.on_gpu else (48, 160)
    cold = _ours(subject, [tokens] * rows)
    yield Row(f"Think {rows} × {tokens}, cold", cold)
    yield _compared(subject, f"Think {rows} × {tokens}", [tokens] * rows)


def long_tail(subject):
    rows, shortest, longest = (400, 50, 4000) if subject.on_gpu else (96, 8, 400)
    # Pareto lengths: most thoughts are short, and a few are very long.
    quantiles = np.random.default_rng(0).permutation(np.linspace(0, 1, rows, endpoint=False))
    lengths = np.minimum(shortest / (1 - quantiles) ** 1.25, longest).astype(int).tolist()
    stage = f"Think {rows} × {min(lengths)}–{max(lengths)}, mean {np.mean(lengths):.0f}"
    yield _compared(subject, stage, lengths, caches=("dynamic",))


def one_question(subject):
    tokens = 512 if subject.on_gpu else 160
    _ours(subject, [4])
    yield _compared(subject, f"Think 1 × {tokens}", [tokens])


def many_questions(subject):
    tokens = 512 if subject.on_gpu else 32
    for rows in (200, 2000):
        lengths = [tokens] * rows
        ours = _ours(subject, lengths)
        yield Row(f"Think {rows} × {tokens}", ours, limit_seconds=_limit(subject, lengths))


def _compared(subject, stage, lengths, caches=("dynamic", "static")):
    ours = _ours(subject, lengths)
    peers = {cache: _generate(subject, lengths, cache) for cache in caches}
    best = min(peers, key=lambda cache: peers[cache].seconds)
    limit = _limit(subject, lengths)
    return Row(stage, ours, f"`generate`, {best} cache", peers[best], limit, _check(subject))


def _ours(subject, lengths):
    prompts = subject.prompts(len(lengths))
    jobs = [Job(*job, seed) for seed, job in enumerate(zip(prompts, lengths, strict=True))]
    return timed(lambda: decode_all(subject.model, jobs, SAMPLING, stop_ids=set()))


def _generate(subject, lengths, cache):
    """In the largest batches that fit, each running until its longest row is done."""
    model, prompts = subject.model, subject.prompts(len(lengths))

    def in_batches(size):
        for start in range(0, len(prompts), size):
            batch, tokens = prompts[start : start + size], max(lengths[start : start + size])
            model.network.generate(
                model.padded(batch, side="left"),
                attention_mask=model.padded([[1] * len(ids) for ids in batch], side="left"),
                max_new_tokens=tokens,
                eos_token_id=model.head.tokens,  # No token has this id.
                pad_token_id=0,
                do_sample=True,
                cache_implementation=cache,
                **vars(SAMPLING),
            )
        return size

    # cuDNN's attention plans again for every length, which makes `generate` slower.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        size = len(prompts)
        if subject.on_gpu:  # Find the batch that fits, and let a static cache compile.
            size = retry_smaller(in_batches, size)
        return timed(lambda: in_batches(size))


def _limit(subject, lengths):
    """The larger of the time for the arithmetic and the time to read weights and cache."""
    model, config = subject.model, subject.model.anatomy.config
    weights = subject.block_weights * model.blocks + model.head.weight.numel()
    prompts = [len(ids) for ids in subject.prompts(len(lengths))]
    cached = sum(n * (p + n / 2) for p, n in zip(prompts, lengths, strict=True))
    per_token = 2 * model.blocks * config.num_key_value_heads * config.head_dim
    traffic = (max(lengths) * weights + cached * per_token) * model.dtype.itemsize
    return max(
        2 * weights * sum(lengths) / operations_per_second(model.device, model.dtype),
        traffic / bytes_per_second(model.device),
    )


@torch.no_grad()
def _check(subject):
    model, (prompt,) = subject.model, subject.prompts(1)
    if model.dtype == torch.float32:
        ((ours,),) = decode_all(model, [Job(prompt, 24)], Sampling(0))
        theirs = model.network.generate(model.padded([prompt]), max_new_tokens=24, do_sample=False)
        return require(theirs[0, len(prompt) :].tolist() == ours.output_ids, "same greedy text")
    ((ours,),) = decode_all(model, [Job(prompt, score_from=1)], SAMPLING)
    log_probs = model.network(model.padded([prompt])).logits[0].float().log_softmax(-1).cpu()
    theirs = log_probs[range(len(prompt) - 1), prompt[1:]]
    gap = float((torch.tensor(ours.log_probs) - theirs).abs().mean())
    return require(gap < 0.2, f"log p within {gap:.3f}")
