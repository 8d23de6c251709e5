"""Forcing the answer at each cut of a thought, and going on from a cut, beside `generate`."""

import numpy as np

import forelens as fl
from benchmarks.measuring import Row, require, timed
from forelens.decoding.engine import decode_all
from forelens.decoding.jobs import Job
from forelens.experiments.answer_cuts import PARTS
from forelens.experiments.resampling import (
    ANSWER_TOKENS,
    WORD_CONTINUATIONS,
    WORD_POSITIONS,
    answer_ends,
    forced_answers,
    forcing_ids,
)
from forelens.settings import FORESIGHT_LAGS, Sampling

SAMPLING = Sampling(0.6, 0.95, 20)


def forced(subject):
    model, (count, tokens) = subject.model, (24, 512) if subject.on_gpu else (8, 160)
    jobs = [Job(prompt, tokens, seed) for seed, prompt in enumerate(subject.prompts(count))]
    traces = [
        fl.Trace(
            "",
            0,
            "",
            tuple(job.prompt_ids),
            tuple(done.output_ids),
            start,
            start + tokens,
            0,
            "stop",
        )
        for job, (done,) in zip(
            jobs, decode_all(model, jobs, SAMPLING, stop_ids=set()), strict=True
        )
        for start in [len(job.prompt_ids)]
    ]
    places = _places(traces, PARTS + 1)
    ours = timed(lambda: forced_answers(model, places))
    early = _places(traces, WORD_POSITIONS)
    length, rows = FORESIGHT_LAGS[-1], WORD_CONTINUATIONS
    jobs = [Job(t.ids[:cut], length, cut, [None] * rows, independent=True) for t, cut in early]
    our_words = timed(lambda: decode_all(model, jobs, SAMPLING, stop_ids=set()))

    def generate(ids, **options):
        return model.network.generate(model.padded([ids]), pad_token_id=0, **options)[:, len(ids) :]

    greedy = {"do_sample": False, "max_new_tokens": ANSWER_TOKENS}
    greedy["eos_token_id"] = sorted(answer_ends(model.chat))
    peer = timed(
        lambda: [generate(forcing_ids(model.chat, *p), **greedy)[0].tolist() for p in places]
    )
    share = np.mean([a == b for a, b in zip(ours.result, peer.result, strict=True)])
    check = require(subject.on_gpu or share > 0.98, f"same answer at {share:.0%} of cuts")
    yield Row(
        f"Force answers, {count} thoughts × {PARTS + 1} cuts",
        ours,
        "`generate` for each cut",
        peer,
        check=check,
    )

    sampled = {"do_sample": True, "max_new_tokens": length, "num_return_sequences": rows}
    sampled |= vars(SAMPLING) | {"eos_token_id": model.head.tokens}
    peer = timed(lambda: [generate(trace.ids[:cut], **sampled) for trace, cut in early])
    stage = f"Resample words, {count} thoughts × {WORD_POSITIONS} cuts × {rows}"
    yield Row(stage, our_words, "`generate` for each cut", peer)


def _places(traces, cuts):
    return [
        (trace, int(cut))
        for trace in traces
        for cut in np.linspace(trace.thought_start, trace.thought_end, cuts)
    ]
