"""Reading the top 10 of two lenses at every layer, beside TransformerLens and a plain readout."""

import copy

import numpy as np
import torch

from benchmarks.measuring import Row, operations_per_second, require, timed
from forelens.decoding.engine import decode_all
from forelens.decoding.jobs import Job
from forelens.lenses.lens import LogitLens
from forelens.lenses.reading import all_states, read_traces, top_tokens
from forelens.model.device import has_bfloat16
from forelens.records import Trace
from forelens.settings import TOP_K, Sampling

POSITIONS = 16


def positions(subject):
    model, (rows, tokens) = subject.model, (200, 512) if subject.on_gpu else (24, 160)
    lenses = [LogitLens(range(model.blocks - 1)), subject.lens]
    traces = _traces(subject, rows, tokens)
    places = [np.linspace(16, len(t.ids) - 1, POSITIONS).astype(int).tolist() for t in traces]
    whole = timed(lambda: read_traces(model, lenses, traces, places))

    states = all_states(model, [trace.ids for trace in traces], places, lenses[0].layers)
    ours = timed(lambda: top_tokens(model, lenses, states)[1])
    plain = timed(lambda: _plain(model, lenses, states, model.dtype))
    exact = _plain(model, lenses, states, torch.float32) if subject.on_gpu else plain.result
    count, half = rows * POSITIONS, has_bfloat16(model.device)
    rate = operations_per_second(model.device, torch.bfloat16 if half else torch.float32)
    limit = 2 * len(exact) * model.head.weight.numel() / rate
    stage = f"States to tokens, {count:,} positions ({count / ours.seconds:,.0f}/s)"
    yield Row(stage, ours, "matmul and `topk`", plain, limit, _same_ranks(ours.result, exact))

    stage = f"Read {rows} traces, with the forward pass"
    if subject.peer_python is None:
        yield Row(stage, whole)
        return
    peer = subject.transformer_lens("read", ids=[list(t.ids) for t in traces], positions=places)
    # In half precision the peer's own ranking is rounded, so only its best token is compared.
    depth, least = (1, 0.8) if subject.on_gpu else (TOP_K, 0.995)
    check = _same_ranks(ours.result[:, :depth], peer.result.numpy()[:, :depth], least)
    yield Row(stage, whole, "TransformerLens", peer, check=check)


def _traces(subject, rows, tokens):
    prompts = subject.prompts(rows)
    jobs = [Job(prompt, tokens, seed) for seed, prompt in enumerate(prompts)]
    written = decode_all(subject.model, jobs, Sampling(0.6, 0.95, 20), stop_ids=set())
    return [
        Trace(str(at), 0, "", tuple(prompts[at]), tuple(branch.output_ids), 0, 0, None, "length")
        for at, (branch,) in enumerate(written)
    ]


@torch.no_grad()
def _plain(model, lenses, states, dtype):
    norm, head = copy.deepcopy(model.anatomy.norm).to(dtype), model.head.weight.to(dtype)
    tops = [
        (rows @ head.T).topk(TOP_K).indices
        for lens in lenses
        for layer in lens.layers
        for rows in norm(lens.transport(states[layer].float(), layer).to(dtype)).split(1024)
    ]
    return torch.cat(tops).cpu().numpy()


def _same_ranks(ours, theirs, least=0.995):
    """Two fp32 sums in different orders may still part on a near tie."""
    share = (ours == theirs).all(1).mean()
    return require(share >= least, f"same top {ours.shape[1]} in {share:.2%} of rows")
