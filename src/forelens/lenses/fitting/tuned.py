"""Train a tuned lens's translators, one layer at a time, on few tokens.

A translator minimises KL(model ‖ lens) at the same position. It starts from the ridge regression
of the last state on the layer's, and takes one pass of Adam in whitened coordinates, where a step
means the same in every direction. Positions before 16 are never read, and are left out.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from forelens.models.head import Head
from forelens.models.kernels import has_bfloat16
from forelens.models.memory import fitting_count, shrinking
from forelens.models.model import Model, batches_by_length
from forelens.runs.positions import FIRST_POSITION

RIDGE = 1e-3
LEARNING_RATE = 0.008
BATCH_TOKENS = 256
CPU_CHUNK_TOKENS = 64


class Translator(NamedTuple):
    layer: int
    weight: Tensor
    bias: Tensor
    tuned_kl: float
    """On the held-out texts, in nats, as is the logit lens's."""
    logit_kl: float


def fit_translators(
    model: Model,
    layers: Sequence[int],
    texts: Sequence[Sequence[int]],
    held_out: Sequence[Sequence[int]],
) -> Iterator[Translator]:
    last, tokens = model.blocks - 1, sum(map(len, [*texts, *held_out]))
    layer_bytes = tokens * model.width * model.dtype.itemsize
    at_once = fitting_count(torch.device("cpu"), layer_bytes, most=len(layers), share=0.3)
    for start in range(0, len(layers), at_once):
        group = layers[start : start + at_once]
        training, testing = (_states(model, part, [*group, last]) for part in (texts, held_out))
        for layer in group:
            states = training.pop(layer).to(model.head.device, torch.float32)
            weight, bias = _train(model.head, states, training[last].to(states))
            states, targets = testing[layer].to(states), testing[last].to(states)
            tuned = states + functional.linear(states, weight, bias)
            divergences = (mean_divergence(model.head, s, targets) for s in (tuned, states))
            yield Translator(layer, weight.cpu(), bias.cpu(), *divergences)


@torch.no_grad()
def mean_divergence(head: Head, states: Tensor, last_states: Tensor) -> float:
    """KL(model ‖ lens), averaged over positions."""
    total = 0.0
    for ours, theirs in zip(states.split(128), last_states.split(128), strict=True):
        lens, model = (head.logits(part).log_softmax(-1) for part in (ours, theirs))
        total += float(functional.kl_div(lens, model, reduction="sum", log_target=True))
    return total / len(states)


def _states(model: Model, texts: Sequence[Sequence[int]], layers: list[int]) -> dict[int, Tensor]:
    def in_batches(tokens: int) -> dict[int, Tensor]:
        count = sum(len(text) - FIRST_POSITION for text in texts)
        kept = {layer: torch.empty(count, model.width, dtype=model.dtype) for layer in layers}
        filled = 0
        for batch in batches_by_length([len(text) for text in texts], tokens):
            positions = [range(FIRST_POSITION, len(texts[index])) for index in batch]
            for layer, states in model.states([texts[i] for i in batch], positions, layers).items():
                kept[layer][filled : filled + len(states)] = states
            filled += sum(map(len, positions))
        return kept

    return shrinking(in_batches, model.batch_tokens())


def _train(head: Head, states: Tensor, last_states: Tensor) -> tuple[Tensor, Tensor]:
    """W and b of h + h · Wᵀ + b."""
    # The head ignores a state's length, so all targets are given the same one.
    scale = last_states.norm(dim=-1).median()
    targets = functional.normalize(last_states, dim=-1) * scale
    centre, whitening = _whitening(states)
    inputs = (states - centre) @ whitening
    weight = (targets - targets.mean(0)).T @ inputs / len(inputs)
    bias = targets.mean(0)

    spread = targets.std(0, correction=0)
    weight_step, bias_step = (torch.zeros_like(p, requires_grad=True) for p in (weight, bias))
    rate = LEARNING_RATE / head.width**0.5
    optimiser = torch.optim.Adam([weight_step, bias_step], rate)
    order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))
    batches = order.to(inputs.device).split(BATCH_TOKENS)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, len(batches))
    # Gradients need no more precision than this.
    rough_head = head.weight.bfloat16() if has_bfloat16(head.device) else head.weight
    with torch.enable_grad():
        for batch in batches:
            learned = spread * functional.linear(inputs[batch], weight_step, bias_step)
            normed = head.normalise(functional.linear(inputs[batch], weight, bias) + learned)
            teacher = head.normalise(last_states[batch])
            normed.backward(_divergence_gradient(head, rough_head, normed.detach(), teacher))
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()

    weight = (weight + spread[:, None] * weight_step.detach()) @ whitening.T
    bias = bias + spread * bias_step.detach() - weight @ centre
    return weight - torch.eye(head.width, device=weight.device), bias


def _whitening(states: Tensor) -> tuple[Tensor, Tensor]:
    """The mean, and the inverse square root of the covariance with its ridge."""
    centre = states.mean(0)
    covariance = ((states - centre).T @ (states - centre) / len(states)).cpu().double()
    variances, axes = torch.linalg.eigh(covariance)
    # With few tokens for each dimension, a heavier ridge keeps noise out of the fit.
    ridge = (RIDGE + len(covariance) / len(states)) * variances.median().clamp(min=0)
    floor = 1e-6 * variances[-1] + 1e-12
    return centre, (axes * (variances.clamp(min=0) + ridge + floor).rsqrt()).to(states)


def _divergence_gradient(head: Head, weight: Tensor, normed: Tensor, teacher: Tensor) -> Tensor:
    """The gradient of KL with respect to `normed`. On the logits it is q − p, with no log taken."""

    def logits(states: Tensor) -> Tensor:
        scores = functional.linear(states.to(weight.dtype), weight).float()
        return head.finish(scores if head.bias is None else scores + head.bias)

    rows = CPU_CHUNK_TOKENS if normed.is_cpu else len(normed)
    gradients = []
    for ours, theirs in zip(normed.split(rows), teacher.split(rows), strict=True):
        lens = logits(ours.requires_grad_())
        difference = lens.detach().softmax(-1).sub_(logits(theirs).softmax(-1))
        gradients.append(torch.autograd.grad(lens, ours, difference)[0])
    return torch.cat(gradients)
