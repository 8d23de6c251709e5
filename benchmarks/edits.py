"""What edits cost: beside plain decoding, and beside a loop that hooks one prompt at a time."""

import torch

from benchmarks.measuring import Row, require, timed
from forelens.decoding.engine import decode_all
from forelens.decoding.jobs import Job
from forelens.model.anatomy import Anatomy
from forelens.model.edits import Edit
from forelens.settings import Sampling

SAMPLING = Sampling(0.6, 0.95, 20)
BRANCHES, EDITED, SCORED, WRITTEN = 5, 4, 24, 48


def fixed_vectors(subject):
    """Every row has its own vectors, added at every step across a third of the layers."""
    model, (rows, tokens) = subject.model, (200, 512) if subject.on_gpu else (48, 160)

    def decoding(edited):
        jobs = []
        for seed, prompt in enumerate(subject.prompts(rows)):
            edit = Edit.add(_vectors(model, seed), range(len(prompt) - 1, len(prompt) + tokens))
            jobs.append(Job(prompt, tokens, seed, [edit if edited else None]))
        return timed(lambda: decode_all(model, jobs, SAMPLING, stop_ids=set()))

    decoding(False)
    yield Row(f"Think {rows} × {tokens}, edited", decoding(True), "unedited", decoding(False))


def experiments(subject):
    """Trials shaped like those of `remove` and `plant`: five edits at four places of a thought."""
    model = subject.model
    jobs = [Job(prompt, 140, seed) for seed, prompt in enumerate(subject.prompts(12))]
    written = decode_all(model, jobs, SAMPLING, stop_ids=set())
    texts = [
        [*job.prompt_ids, *done.output_ids] for job, (done,) in zip(jobs, written, strict=True)
    ]
    vectors = [_vectors(model, seed) for seed in range(BRANCHES)]
    hooks = Anatomy(model.network)

    trials = [text[: len(text) - cut] for text in texts for cut in (0, 30)]
    starts = [len(text) - SCORED for text in trials]
    jobs = [
        Job(text, edits=[Edit.remove(v, range(at - EDITED, at)) for v in vectors], score_from=at)
        for text, at in zip(trials, starts, strict=True)
    ]
    ours = timed(lambda: decode_all(model, jobs, SAMPLING))
    peer = timed(lambda: [[_removing(hooks, text, v) for v in vectors] for text in trials])
    log_probs = torch.tensor([[branch.log_probs for branch in job] for job in ours.result])
    gap = float((log_probs - torch.tensor(peer.result)).abs().mean())
    check = require(gap < (0.2 if subject.on_gpu else 1e-4), f"log p within {gap:.0e}")
    yield Row(f"Remove, {len(trials)} × {BRANCHES}", ours, "a hook per prompt", peer, check=check)

    trials = texts[:4]
    jobs = [
        Job(text, WRITTEN, edits=[Edit.add(v, range(len(text))[-EDITED:]) for v in vectors])
        for text in trials
    ]
    ours = timed(lambda: decode_all(model, jobs, Sampling(0), stop_ids=set()))
    peer = timed(lambda: [[_planting(hooks, text, v) for v in vectors] for text in trials])
    same = [[branch.output_ids for branch in job] for job in ours.result] == peer.result
    check = "" if subject.on_gpu else require(same, "same greedy text")
    yield Row(f"Plant, {len(trials)} × {BRANCHES}", ours, "a hook per prompt", peer, check=check)


def _vectors(model, seed):
    generator = torch.Generator().manual_seed(seed)
    band = range(model.blocks // 3, 2 * model.blocks // 3 + 1)
    return {layer: torch.randn(model.width, generator=generator) for layer in band}


@torch.no_grad()
def _removing(anatomy, text, vectors):
    def hook(layer, states):
        unit = (vectors[layer] / vectors[layer].norm()).to(states)
        edited = states[0, -SCORED - EDITED : -SCORED]
        edited -= (edited @ unit)[:, None] * unit

    ids = torch.tensor([text], device=anatomy.device)
    with anatomy.hooked(vectors, hook):
        logits = anatomy.network(ids, logits_to_keep=SCORED + 1, use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(-1)[range(SCORED), ids[0, -SCORED:]].tolist()


def _planting(anatomy, text, vectors):
    def hook(layer, states):
        if states.shape[1] > 1:
            states[0, -EDITED:] += vectors[layer].to(states)

    ids, never = torch.tensor([text], device=anatomy.device), anatomy.head.out_features
    with anatomy.hooked(vectors, hook):
        written = anatomy.network.generate(
            ids, max_new_tokens=WRITTEN, do_sample=False, eos_token_id=never, pad_token_id=never
        )
    return written[0, len(text) :].tolist()
