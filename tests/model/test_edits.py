"""Edits in the decoding loop, against plain hooks on the user's own model."""

from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from forelens.decoding.engine import decode_all
from forelens.decoding.jobs import Job
from forelens.experiments.design import random_direction
from forelens.experiments.thinking import LiveAblation, projection
from forelens.lenses.jacobian import JacobianLens
from forelens.lenses.lens import LogitLens
from forelens.lenses.reading import all_states
from forelens.model.edits import Edit, Editor, RowEdit
from forelens.scoring.words import Words
from forelens.settings import Sampling
from tests.support.tiny_models import tiny_model

GREEDY = Sampling(0)
LAYERS, AT = (1, 2), range(5, 9)
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def vectors(seed, width=32):
    drawn = torch.randn(len(LAYERS), width, generator=torch.Generator().manual_seed(seed))
    return dict(zip(LAYERS, drawn, strict=True))


def every_edit(at=AT):
    first, second = vectors(0), vectors(1)
    return [
        None,
        Edit.add(first, at),
        Edit.remove(first, at, dose=0.7),
        Edit.swap(first, second, at),
        Edit.matching(2, second, at),
    ]


@contextmanager
def plainly_hooked(network, layers, change):
    """`change(layer, states)` is given the one row's states, and edits them in place."""
    blocks = network.transformer.h if hasattr(network, "transformer") else network.model.layers

    def hook(layer):
        return lambda _, __, out: change(layer, (out if torch.is_tensor(out) else out[0])[0])

    with ExitStack() as hooks, torch.no_grad():
        for layer in layers:
            hooks.enter_context(blocks[layer].register_forward_hook(hook(layer)))
        yield


def plain_logits(model, ids, change, layers=LAYERS):
    with plainly_hooked(model.network, layers, change):
        return model.network(torch.tensor([ids], device=model.device)).logits[0]


def plain_log_probs(model, ids, at=AT):
    """What `every_edit` should give, each written out by hand."""
    first, second = ({k: v.to(model.device) for k, v in vectors(n).items()} for n in (0, 1))
    clean, removed = {}, {}

    def keep(layer, states):
        clean[layer] = states[at].clone()

    def add(layer, states):
        states[at] += first[layer]

    def remove(layer, states):
        unit = first[layer] / first[layer].norm()
        removed[layer] = 0.7 * (states[at] @ unit)[:, None] * unit
        states[at] -= removed[layer]

    def swap(layer, states):
        pair = torch.stack([first[layer], second[layer]])
        now, unedited = (each @ torch.linalg.pinv(pair) for each in (states[at], clean[layer]))
        states[at] += (unedited.flip(1) - now) @ pair

    def match(layer, states):
        states[at] += removed[layer].norm(dim=1)[:, None] * second[layer] / second[layer].norm()

    logits = torch.stack([plain_logits(model, ids, f) for f in (keep, add, remove, swap, match)])
    return logits.log_softmax(-1)[:, range(len(ids) - 1), ids[1:]].cpu()


def cached_log_probs(model, ids, edits):
    (branches,) = decode_all(model, [Job(ids, edits=edits, score_from=1)], GREEDY)
    return torch.tensor([branch.log_probs for branch in branches])


@pytest.mark.parametrize("architecture", ["qwen3", "llama", "gemma2", "gpt2", "granite"])
def test_edits_agree_with_plain_hooks(architecture, device):
    model = tiny_model(architecture, device)
    ids = model.probe_ids(20)
    expected = plain_log_probs(model, ids)
    assert ((expected[1:] - expected[0])[:, AT.stop :].abs().amax(1) > 0.005).all()
    assert_close(cached_log_probs(model, ids, every_edit()), expected, **CLOSE)


def test_a_job_gives_the_same_whatever_shares_its_batch(device):
    model = tiny_model(device=device)
    ids = model.probe_ids(90)
    ends = range(12, 90, 7)
    jobs = [Job(ids[:end], 6, end, every_edit(range(end - 6, end - 2)), end - 3) for end in ends]
    together = decode_all(model, jobs, Sampling(1.0), rows=12)
    for job, branches in zip(jobs, together, strict=True):
        (alone,) = decode_all(model, [job], Sampling(1.0))
        assert [b.output_ids for b in branches] == [b.output_ids for b in alone]
        uncached = plain_log_probs(model, job.prompt_ids, job.edits[1].positions)[:, -3:]
        assert_close(torch.tensor([b.log_probs for b in branches]), uncached, **CLOSE)


def test_an_edit_follows_absolute_positions_into_the_generated_text(device):
    model = tiny_model(device=device)
    prompt, at = model.probe_ids(8), range(7, 12)
    pushes = {layer: 3 * vector for layer, vector in vectors(0).items()}

    def add(layer, states):
        states[at.start : at.stop] += pushes[layer].to(device)

    ids = list(prompt)
    for _ in range(10):
        ids.append(int(plain_logits(model, ids, add)[-1].argmax()))
    job = Job(prompt, 10, edits=[None, Edit.add(pushes, at)])
    ((unedited, edited),) = decode_all(model, [job], GREEDY, stop_ids=set())
    assert edited.output_ids == ids[8:]
    # The prompt's last position decides the first new token.
    assert edited.output_ids[0] != unedited.output_ids[0]


def test_dose_0_is_exactly_the_unedited_run(device):
    model = tiny_model(device=device)
    first, second = vectors(0), vectors(1)
    edits = [
        None,
        Edit.add({layer: 0 * vector for layer, vector in first.items()}, AT),
        Edit.remove(first, AT, dose=0),
        Edit.swap(first, second, AT, dose=0),
        Edit.matching(2, second, AT),
        Edit.add(first, AT),
    ]
    ids = model.probe_ids(12)
    ((unedited, *dose_0, dosed),) = decode_all(model, [Job(ids, 12, 3, edits, 4)], Sampling(1.0))
    assert dose_0 == [unedited] * 4
    assert dosed.log_probs != unedited.log_probs
    ((alone,),) = decode_all(model, [Job(ids, 12, 3)], Sampling(1.0))
    assert alone.output_ids == unedited.output_ids


def test_an_edit_after_the_last_block_changes_no_later_position(device):
    model = tiny_model(device=device)
    edits = [None, Edit.add({model.blocks - 1: vectors(0)[1]}, AT)]
    unedited, edited = cached_log_probs(model, model.probe_ids(20), edits)
    assert (unedited != edited).nonzero().flatten().tolist() == list(AT)


def test_every_row_of_a_batch_is_edited_and_hooks_never_linger(device):
    model = tiny_model(device=device)
    push = vectors(0)[1]
    editor = Editor(model, [Edit.add({1: push}, [0])], slots=1)
    editor.load([0], [Edit.add({1: push}, [0])])
    editor.assign([RowEdit(0, True)] * 2, 2)
    texts = [[5], [9]]
    before = all_states(model, texts, [[0], [0]], [1])[1]
    with pytest.raises(KeyboardInterrupt), model.anatomy.hooked([1], editor):
        assert_close(all_states(model, texts, [[0], [0]], [1])[1], before + push.to(device))
        raise KeyboardInterrupt
    assert torch.equal(all_states(model, texts, [[0], [0]], [1])[1], before)


def through_editor(edit, state, layers):
    """`state` [2] after `edit` at each layer, where the blocks between change nothing."""
    model = tiny_model()
    editor = Editor(model, [edit], slots=1)
    editor.load([0], [edit])
    editor.assign([RowEdit(), RowEdit(0, True, clean=0)], 2)
    states = widened(state).expand(2, 1, -1)
    for layer in layers:
        states = editor(layer, states)
    return states[1, 0, :2]


def widened(values):
    return torch.nn.functional.pad(torch.tensor(values, dtype=torch.float32), (0, 30))


def test_a_set_of_directions_is_removed_by_its_span():
    span = widened([[1, 0], [1, 1]])
    assert_close(through_editor(Edit.remove({1: span}, [0]), [3, 4], [1]), torch.zeros(2))
    units = torch.nn.functional.normalize(widened([[1, 0], [1, 1], [1, 1], [0, 0]]), dim=1)
    state = widened([[3, 4]])
    assert_close(projection(state + 7 * torch.eye(32)[5], units[None]), state, atol=1e-3, rtol=0)


def test_a_swap_at_two_layers_does_not_undo_itself():
    first, second = (dict.fromkeys(LAYERS, widened(axis)) for axis in ([1, 0], [0, 1]))
    swapped = through_editor(Edit.swap(first, second, [0]), [1, 0], LAYERS)
    assert_close(swapped, torch.tensor([0.0, 1.0]))


def plainly_silenced(model, matrices, word_of, prompt, start, label, seed, new_tokens):
    """Greedy text, with two whole passes for every token."""
    network, ids = model.network, list(prompt)
    norm, head = network.model.norm, network.lm_head

    def silence(layer, states):
        matrix = torch.eye(model.width) if label == "logit" else matrices[layer]
        matrix = matrix.to(model.device)
        for position in range(start, len(ids)):
            state = states[position]
            spared = word_of[twin[position].topk(10).indices.cpu()]
            top = head(norm(matrix @ state)).topk(10).indices
            top = top[np.isin(word_of[top.cpu()], spared, invert=True)]
            span = (head.weight[top] * norm.weight) @ matrix
            part = state @ torch.linalg.pinv(span) @ span
            if label == "random":
                part = part.norm() * random_direction(seed, model.width).to(part)
            state -= part

    for _ in range(new_tokens):
        twin = plain_logits(model, ids, None, layers=())
        ids.append(int(plain_logits(model, ids, silence)[-1].argmax()))
    return ids[len(prompt) :]


def test_silencing_agrees_with_a_plain_loop(device):
    model = tiny_model(device=device)
    matrices = {layer: torch.eye(32) + 0.1 * torch.randn(32, 32) for layer in LAYERS}
    lenses = {"jacobian": JacobianLens(dict(matrices)), "logit": LogitLens(LAYERS)}
    word_of = Words(model.chat.vocabulary).of_token
    ids, labels, seeds = model.probe_ids(30), ["jacobian", "logit", "random"] * 2, range(6)
    jobs = [Job(ids[n : 6 + 2 * n], 3 + n, live_from=3 + n) for n in seeds]
    ablation = LiveAblation(model, lenses, LAYERS, word_of, labels, seeds)
    silenced = decode_all(model, jobs, GREEDY, stop_ids=set(), live=ablation, rows=4)
    unedited = decode_all(model, jobs, GREEDY, stop_ids=set())
    assert all(one != other for one, other in zip(silenced, unedited, strict=True))
    for job, label, seed, (branch,) in zip(jobs, labels, seeds, silenced, strict=True):
        plain = plainly_silenced(
            model, matrices, word_of, job.prompt_ids, job.live_from, label, seed, job.max_new_tokens
        )
        assert branch.output_ids == plain
