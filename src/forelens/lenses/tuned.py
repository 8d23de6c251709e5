"""The tuned lens: a translator for each layer, trained one at a time on few tokens.

A translator minimises KL(model ‖ lens) at the same position. It starts from the ridge regression
of the last state on the layer's, and takes one pass of Adam in whitened coordinates, where a step
means the same in every direction. Positions before 16 are never read, and are left out.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from forelens.console import progress_bar
from forelens.errors import InputError
from forelens.lenses.lens import FittedLens, by_layer
from forelens.lenses.reading import read_states
from forelens.model.device import (
    has_bfloat16,
    linear,
    packed,
    rows_that_fit,
    stream_retrying_smaller,
)
from forelens.model.head import Head
from forelens.model.model import Model
from forelens.seeds import digest
from forelens.settings import FIRST_POSITION

if TYPE_CHECKING:
    from forelens.pipeline.fit import Fit
    from forelens.workers.pool import Worker

RIDGE = 1e-3
LEARNING_RATE = 0.008
BATCH_TOKENS = 256
CPU_CHUNK_TOKENS = 128
SUMMED_TOKENS = 4096
PROMPT_TOKENS = 512
HELD_OUT_SHARE = 1 / 32


@dataclass(eq=False)
class TunedLens(FittedLens):
    """The tuned lens, h + h · Wᵀ + b, trained to give the model's next-token distribution."""

    biases: Mapping[int, Tensor] = field(default_factory=dict, repr=False)
    kind = "tuned"

    def transport(self, states: Tensor, layer: int) -> Tensor:
        return states + super().transport(states, layer) + self.biases[layer].to(states)

    @classmethod
    def fit(cls, fit: "Fit", **options: Any) -> Self:
        found = _train_every_layer(fit, **options)
        biases = {each.layer: each.bias for each in found}
        return cls({each.layer: each.weight for each in found}, fit.provenance, biases=biases)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], provenance: dict[str, Any]) -> Self:
        return cls(by_layer(tensors, "matrix"), provenance, biases=by_layer(tensors, "bias"))

    def to_tensors(self) -> dict[str, Tensor]:
        return super().to_tensors() | {f"bias.{at}": bias for at, bias in self.biases.items()}

    def summary(self) -> list[str]:
        made = self.provenance
        rows = zip(self.layers, made["held_out_kl"], made["held_out_logit_kl"], strict=True)
        return [
            f"From {made['tokens']:,} tokens. Held-out KL from the model, in nats:",
            "layer   tuned   logit",
            *(f"{layer:5} {tuned:7.3f} {logit:7.3f}" for layer, tuned, logit in rows),
        ]


class Translator(NamedTuple):
    """One layer's W and b, with how close they bring it to the model."""

    layer: int
    weight: Tensor
    bias: Tensor
    tuned_kl: float
    """On the held-out texts, in nats, as is the logit lens's."""
    logit_kl: float


def _train_every_layer(
    fit: "Fit", corpus: str | Path | Sequence[str] | None, tokens: int, prompts: int | None
) -> list[Translator]:
    pieces = islice(fit.texts(corpus, min(PROMPT_TOKENS, tokens // 2)), prompts)
    texts = list(_within(pieces, tokens))
    if len(texts) < 2:
        raise InputError("A tuned lens needs two prompts, as one is held out. Use a longer corpus.")
    kept, digests = (
        len(texts) - max(1, round(HELD_OUT_SHARE * len(texts))),
        list(map(digest, texts)),
    )
    fit.start()
    fit.checkpoint.require_prompts(digests)
    stored = fit.checkpoint.stored
    rows = stored["translators"] if stored.get("prompts") == digests else []
    done, layers = {row[0]: Translator(*row) for row in rows}, range(fit.blocks - 1)
    missing, workers = [layer for layer in layers if layer not in done], fit.pool.size
    shards = [missing[first::workers] for first in range(min(workers, len(missing)))]
    with progress_bar("Fitting", len(layers), len(done)) as advance:
        for found in fit.pool.map(partial(_translators, texts[:kept], texts[kept:]), shards):
            advance(found.layer not in done, f"KL {found.logit_kl:.2f} → {found.tuned_kl:.2f}")
            done[found.layer] = found
            contents = {"translators": list(map(list, done.values())), "prompts": digests}
            fit.checkpoint.save(contents, fit.provenance, now=len(done) == len(layers))
    fit.provenance |= {
        "n_prompts": kept,
        "tokens": sum(map(len, texts[:kept])),
        "held_out_kl": [done[layer].tuned_kl for layer in layers],
        "held_out_logit_kl": [done[layer].logit_kl for layer in layers],
    }
    return [done[layer] for layer in layers]


def _translators(
    texts: list[list[int]], held_out: list[list[int]], worker: "Worker", layers: list[int]
) -> Iterator[Translator]:
    """Train these layers, holding the states of as many at once as there is room for."""
    model = worker.model
    head, last, tokens = model.head, model.blocks - 1, sum(map(len, [*texts, *held_out]))
    layer_bytes = tokens * model.width * model.dtype.itemsize
    at_once = rows_that_fit(torch.device("cpu"), layer_bytes, most=len(layers), share=0.6)
    done: set[int] = set()

    def in_groups(chunk_tokens: int) -> Iterator[Translator]:
        """With smaller chunks, fewer layers' states are held as well."""
        missing, divergence = [layer for layer in layers if layer not in done], None
        size = max(1, at_once * chunk_tokens // BATCH_TOKENS)
        for group in (missing[start : start + size] for start in range(0, len(missing), size)):
            training, testing = (_states(model, part, [*group, last]) for part in (texts, held_out))
            divergence = divergence or Divergence(head, training[last], chunk_tokens)
            for layer in group:
                weight, bias = _train(head, training.pop(layer), training[last], divergence)
                states, targets = testing[layer].to(weight), testing[last].to(weight)
                tuned = states + functional.linear(states, weight, bias)
                divergences = mean_divergences(head, [tuned, states], targets)
                done.add(layer)
                yield Translator(layer, weight.cpu(), bias.cpu(), *divergences)

    return stream_retrying_smaller(in_groups, BATCH_TOKENS)


@torch.no_grad()
def mean_divergences(head: Head, readouts: Sequence[Tensor], last_states: Tensor) -> list[float]:
    """KL(model ‖ lens) of each readout, averaged over positions."""
    totals = [0.0] * len(readouts)
    for parts in zip(*(each.split(60) for each in (last_states, *readouts)), strict=True):
        model, *lenses = (head.next_token_logits(head.normalise(p)).log_softmax(-1) for p in parts)
        weights = model.exp()
        for number, lens in enumerate(lenses):
            totals[number] += float(torch.dot(weights.flatten(), (model - lens).flatten()))
    return [total / len(last_states) for total in totals]


class Divergence:
    """The gradient of KL(model ‖ lens) with respect to the lens's normed state.

    It is (q − p) · W, for the two distributions and the head's rows. The model's part is the same
    at every layer, so it is worked out once, unless a soft cap ties it to the lens's logits.
    """

    def __init__(self, head: Head, last_states: Tensor, chunk_tokens: int) -> None:
        self._head, self._last_states = head, last_states
        self._rows = min(chunk_tokens, CPU_CHUNK_TOKENS) if head.weight.is_cpu else chunk_tokens
        # Gradients need no more precision than this.
        dtype = torch.bfloat16 if has_bfloat16(head.device) else head.weight.dtype
        self._forward = packed(head.weight.to(dtype))
        # Without a cap the rows' common part cancels, and would only add rounding.
        rows = head.weight if head.cap else head.weight - head.weight.mean(0)
        self._backward = packed(rows.to(dtype).T)
        if not head.cap:
            parts = (self._mean_row(head.normalise(p)) for p in last_states.split(self._rows))
            self._models_part = torch.cat([part.cpu() for part in parts])

    def gradient(self, normed: Tensor, positions: Tensor) -> Tensor:
        if not self._head.cap:
            lens = torch.cat([self._mean_row(part) for part in normed.split(self._rows)])
            return (lens - self._models_part[positions].to(lens)) * self._head.scale
        gradients = []
        for ours, at in zip(normed.split(self._rows), positions.split(self._rows), strict=True):
            lens, model = map(self._logits, (ours, self._head.normalise(self._last_states[at])))
            slope = self._head.scale * (1 - (lens / self._head.cap).square())
            on_logits = (lens.softmax(-1) - model.softmax(-1)) * slope
            gradients.append(linear(on_logits.to(self._forward.dtype), self._backward).float())
        return torch.cat(gradients)

    def _logits(self, normed: Tensor) -> Tensor:
        scores = linear(normed.to(self._forward.dtype), self._forward)
        return self._head.finish(scores if self._head.bias is None else scores + self._head.bias)

    def _mean_row(self, normed: Tensor) -> Tensor:
        weights = self._logits(normed).softmax(-1).to(self._backward.dtype)
        return linear(weights, self._backward).float()


def _states(model: Model, texts: Sequence[Sequence[int]], layers: list[int]) -> dict[int, Tensor]:
    """The states to fit on, kept on the CPU, which has more room for them."""
    positions = [range(FIRST_POSITION, len(text)) for text in texts]
    starts = [0, *accumulate(map(len, positions))]
    kept = {layer: torch.empty(starts[-1], model.width, dtype=model.dtype) for layer in layers}
    for group, found in read_states(model, texts, positions, layers):
        for layer, states in found.items():
            kept[layer][starts[group.start] : starts[group.stop]] = states
    return kept


def _train(
    head: Head, states: Tensor, last_states: Tensor, divergence: Divergence
) -> tuple[Tensor, Tensor]:
    """One layer's W and b."""
    centre, whitening, weight, bias, spread = _regression(states, last_states, head.device)
    whiten = packed(whitening.T.contiguous())
    weight_step, bias_step = torch.zeros_like(weight), torch.zeros_like(bias)
    rate = LEARNING_RATE / head.width**0.5
    optimiser = torch.optim.Adam([weight_step, bias_step], rate, fused=True)
    order = torch.randperm(len(states), generator=torch.Generator().manual_seed(0))
    batches = order.split(BATCH_TOKENS)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, len(batches))
    for batch in batches:
        some = linear(states[batch].to(centre) - centre, whiten)
        moved = linear(
            some, torch.addcmul(weight, spread[:, None], weight_step), bias + spread * bias_step
        )
        with torch.enable_grad():
            normed = head.normalise(moved.requires_grad_())
        (slope,) = torch.autograd.grad(normed, moved, divergence.gradient(normed.detach(), batch))
        slope *= spread
        weight_step.grad, bias_step.grad = linear(slope.T.contiguous(), some.T), slope.sum(0)
        optimiser.step()
        schedule.step()

    weight = (weight + spread[:, None] * weight_step) @ whitening.T
    bias = bias + spread * bias_step - weight @ centre
    return weight - torch.eye(head.width, device=weight.device), bias


class _Regression(NamedTuple):
    """The ridge regression of the last state on a layer's whitened state."""

    centre: Tensor
    whitening: Tensor
    weight: Tensor
    bias: Tensor
    spread: Tensor
    """The targets' standard deviation in each dimension."""


def _regression(states: Tensor, last_states: Tensor, device: torch.device) -> _Regression:
    """Both are on the CPU, and go to the `device` a part at a time."""

    def parts(whole: Tensor) -> Iterator[Tensor]:
        return (part.to(device, torch.float32) for part in whole.split(SUMMED_TOKENS))

    # The head ignores a state's length, so all targets are given the same one.
    scale = torch.cat([part.norm(dim=-1) for part in parts(last_states)]).median()

    def targets() -> Iterator[Tensor]:
        return (functional.normalize(part, dim=-1) * scale for part in parts(last_states))

    count, width = states.shape
    centre, bias = (
        torch.stack([part.sum(0) for part in each]).sum(0) / count
        for each in (parts(states), targets())
    )
    covariance, crossed = torch.zeros(2, width, width, device=device)
    variance = torch.zeros_like(bias)
    for inputs, outputs in zip(parts(states), targets(), strict=True):
        inputs, outputs = inputs - centre, outputs - bias
        covariance += inputs.T @ inputs / count
        crossed += outputs.T @ inputs / count
        variance += outputs.square().sum(0) / count
    whitening = _whitening(covariance, count)
    return _Regression(centre, whitening, crossed @ whitening, bias, variance.sqrt())


def _whitening(covariance: Tensor, count: int) -> Tensor:
    """The inverse square root of the covariance of `count` states, with its ridge."""
    variances, axes = torch.linalg.eigh(covariance.cpu().double())
    # With few tokens for each dimension, a heavier ridge keeps noise out of the fit.
    ridge = (RIDGE + len(covariance) / count) * variances.median().clamp(min=0)
    floor = 1e-6 * variances[-1] + 1e-12
    return (axes * (variances.clamp(min=0) + ridge + floor).rsqrt()).to(covariance)


def _within(texts: Iterable[list[int]], tokens: int) -> Iterator[list[int]]:
    for text in texts:
        tokens -= len(text)
        if tokens < 0:
            return
        yield text
