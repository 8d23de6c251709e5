"""The Jacobian lens: the mean, over prompts, of how a layer's state moves the last block's.

For one prompt of T tokens, with V = {16, ..., T - 2},

    J_l[i, j] = (1 / |V|) Σ_{s in V} Σ_{t in V, t ≥ s} ∂h_last[t, i] / ∂h_l[s, j]

where h_last is the last block's output, before the final norm. Row i is one backward pass, seeded
with the unit vector i at every position of V.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from forelens.console import notify, progress_bar
from forelens.lenses.jacobian_fast import fast_route
from forelens.lenses.lens import FittedLens
from forelens.model.anatomy import Anatomy
from forelens.model.device import is_out_of_memory, rows_that_fit, stream_retrying_smaller
from forelens.model.head import require_finite
from forelens.model.model import Model
from forelens.seeds import digest
from forelens.settings import FIRST_POSITION, Layers, layers_among
from forelens.store.resume import refuse_changes

if TYPE_CHECKING:
    from forelens.pipeline.fit import Fit
    from forelens.workers.pool import Worker

PROBED_BLOCKS = 8

Route = Callable[[Anatomy, Tensor, Tensor, int], Iterator[tuple[int, Tensor]]]
"""From ids [1, T - 1], cotangents [row, width] and the lowest layer wanted, to each layer from the
top down with its `cotangents @ J_l`."""

CONVERGENCE_WINDOW = 10

PROMPT_TOKENS = 128


class JacobianLens(FittedLens):
    """The Jacobian lens, h · Jᵀ. J is a layer's mean effect on the last block, now and later."""

    kind = "jacobian"
    stored_dtype = torch.float16  # As released.

    @classmethod
    def fit(cls, fit: "Fit", **options: Any) -> Self:
        return cls(_mean_jacobians(fit, **options), fit.provenance)

    def summary(self) -> list[str]:
        prompts, change = self.provenance["n_prompts"], self.provenance["convergence"]
        return [f"From {prompts} prompts, δ = {change:.4f}. The released fits stop below 0.002."]


def _mean_jacobians(
    fit: "Fit", corpus: str | Path | Sequence[str] | None, prompts: int, layers: Layers | None
) -> dict[int, Tensor]:
    texts = list(islice(fit.texts(corpus, PROMPT_TOKENS), prompts))
    if len(texts) < prompts and isinstance(corpus, str | Path):
        notify(f"The corpus gives {len(texts)} of the {prompts} prompts asked for.")
    fit.start()
    mean, digests = RunningMean.from_checkpoint(fit.checkpoint.stored), list(map(digest, texts))
    fit.checkpoint.require_prompts(digests)
    begun = sorted(mean.totals) or None
    chosen = layers_among(range(fit.blocks - 1), begun if layers is None else layers)
    if begun:
        refuse_changes({"layers": begun}, {"layers": chosen}, "Restore that, or use another --out.")
    fit.provenance["target_layer"] = fit.blocks - 1

    with progress_bar("Fitting", len(texts), mean.count) as advance:
        found = fit.pool.map(partial(_jacobians, chosen), list(enumerate(texts))[mean.count :])
        for jacobians in _in_order(found, mean.count, advance):
            mean.add(chosen, jacobians)
            contents = mean.to_checkpoint() | {"prompts": digests[: mean.count]}
            fit.checkpoint.save(contents, fit.provenance, now=mean.count == len(texts))
            advance(0, f"δ = {mean.convergence:.4f}")
    fit.provenance |= {"n_prompts": mean.count, "convergence": mean.convergence}
    return mean.means()


class JacobianEstimator:
    """Works out one prompt's Jacobians, by the quickest route that suits the model."""

    def __init__(self, model: Model) -> None:
        self._model = model
        # A copy with no packed weights, which pass no gradient, and with attention weights shown.
        self._anatomy = Anatomy(model.network)
        self._anatomy.config._attn_implementation = "eager"

    def __call__(self, ids: Sequence[int]) -> Tensor:
        """J for every layer but the last."""
        *_, jacobians = self.stepwise(ids, range(self._model.blocks - 1))
        return torch.as_tensor(jacobians)

    def stepwise(self, ids: Sequence[int], layers: Sequence[int]) -> Iterator[float | Tensor]:
        """Yield the share that is done as it grows, then J: fp32 [layer, width, width] on the CPU.

        Only the blocks above the lowest of `layers` are gone through.
        """
        model, route, lowest = self._model, self.route, min(layers)
        # The last token is no target, and no earlier state depends on it.
        inputs = model.padded([ids[:-1]])
        identity = torch.eye(model.width, dtype=model.dtype, device=model.device)
        jacobians = torch.empty(len(layers), model.width, model.width)

        def in_chunks(rows: int) -> Iterator[float]:
            done, blocks = 0, model.blocks - 1 - lowest
            for start in range(0, model.width, rows):
                chunk = slice(start, start + rows)
                for layer, found in route(self._anatomy, inputs, identity[chunk], lowest):
                    if layer in layers:
                        jacobians[layers.index(layer), chunk] = found
                    done += len(found)
                    yield done / (blocks * model.width)

        bytes_each = len(ids) * model.width * model.dtype.itemsize
        if route is fast_route:
            rows = rows_that_fit(model.device, bytes_each, most=model.width, share=0.65)
        else:
            rows = rows_that_fit(model.device, bytes_each * (model.blocks + 32), most=64)
        passes = -(-model.width // rows)
        yield from stream_retrying_smaller(in_chunks, -(-model.width // passes))
        require_finite(jacobians.sum(-1))
        yield jacobians

    @cached_property
    def route(self) -> Route:
        """The quickest route on which a few random vectors come out as from plain autograd."""
        model = self._model
        ids = model.padded([model.probe_ids(FIRST_POSITION + 4)])
        cotangents = torch.randn(2, model.width, generator=torch.Generator().manual_seed(0))
        # The top blocks hold every kind of layer, and in a large model each block takes a while.
        lowest = max(0, model.blocks - 1 - PROBED_BLOCKS)
        probe = (self._anatomy, ids, cotangents.to(model.device, model.dtype), lowest)
        plain = dict(unbatched_route(*probe))

        def reproduces(route: Route) -> bool:
            try:
                found = dict(route(*probe))
            except (RuntimeError, AttributeError) as error:
                if is_out_of_memory(error):
                    raise
                return False
            return all(model.agree(found[at], plain[at], half_precision_error=0.25) for at in plain)

        if model.anatomy.routes.gated_pre_norm:
            if reproduces(fast_route):
                return fast_route
            notify("The fast fit did not reproduce this model's gradients; using autograd.")
        if reproduces(autograd_route):
            return autograd_route
        notify("This model's kernels can't batch gradients; taking them one at a time.")
        return unbatched_route


def autograd_route(
    anatomy: Anatomy, ids: Tensor, cotangents: Tensor, lowest: int, batched: bool = True
) -> Iterator[tuple[int, Tensor]]:
    """Backward passes through the whole graph, which suit blocks that share keys or state too."""
    outputs: dict[int, Tensor] = {}

    def keep(layer: int, states: Tensor) -> Tensor:
        outputs[layer] = states.detach().requires_grad_() if layer == lowest else states
        return outputs[layer]

    with torch.enable_grad(), anatomy.hooked(range(lowest, len(anatomy.blocks)), keep):
        anatomy.decoder(input_ids=ids, use_cache=False)
        target = outputs.pop(len(anatomy.blocks) - 1)[0, FIRST_POSITION:].sum(0)
    sources, cotangents = list(outputs.values()), cotangents.to(target.device)
    if batched:
        gradients = torch.autograd.grad(target, sources, cotangents, is_grads_batched=True)
    else:
        by_row = [torch.autograd.grad(target, sources, c, retain_graph=True) for c in cotangents]
        gradients = tuple(map(torch.stack, zip(*by_row, strict=True)))
    for layer, gradient in reversed(list(zip(outputs, gradients, strict=True))):
        yield layer, gradient[:, 0, FIRST_POSITION:].float().mean(1)


# Triton and quantised kernels often have no rule for a batch of gradients.
unbatched_route = partial(autograd_route, batched=False)


@dataclass
class RunningMean:
    """The mean of the prompts' Jacobians so far. Its checkpoint has the released format."""

    totals: dict[int, Tensor] = field(default_factory=dict)
    changes: list[float] = field(default_factory=list)
    """For each prompt, δ: the mean over layers of ‖J_n − J_(n−1)‖ / ‖J_n‖."""

    @property
    def count(self) -> int:
        return len(self.changes)

    @property
    def convergence(self) -> float:
        """The mean of the last ten δ. The released fits stop when it falls below 0.002."""
        recent = self.changes[-CONVERGENCE_WINDOW:]
        return sum(recent) / len(recent)

    def add(self, layers: Sequence[int], jacobians: Tensor) -> None:
        changes = []
        for layer, jacobian in zip(layers, jacobians, strict=True):
            total = self.totals[layer] if self.count else torch.zeros_like(jacobian)
            # J_n − J_(n−1) = (jacobian − J_(n−1)) / n, and J_n = total / n.
            step = jacobian.sub(total, alpha=1 / max(self.count, 1)).norm()
            self.totals[layer] = total.add_(jacobian)
            changes.append(float(step / total.norm().clamp(min=1e-30)))
        self.changes.append(sum(changes) / len(changes))

    def means(self) -> dict[int, Tensor]:
        return {layer: total / self.count for layer, total in self.totals.items()}

    def to_checkpoint(self) -> dict[str, Any]:
        return {
            "jacobian_sum": self.totals,
            "n_done": self.count,
            "next_idx": self.count,
            "source_layers": sorted(self.totals),
            "changes": self.changes,
        }

    @classmethod
    def from_checkpoint(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["jacobian_sum"], stored["changes"]) if stored else cls()


def _jacobians(
    layers: list[int], worker: "Worker", prompt: tuple[int, list[int]]
) -> Iterator[tuple[int, float | Tensor]]:
    index, ids = prompt
    return ((index, update) for update in worker.kept(JacobianEstimator).stepwise(ids, layers))


def _in_order(
    updates: Iterable[tuple[int, float | Tensor]], first: int, advance: Callable[[float], None]
) -> Iterator[Tensor]:
    """The prompts' Jacobians from number `first` on, so that any number of workers sum alike.

    Those that come early wait on disk, as each can take gigabytes.
    """
    shares: dict[int, float] = defaultdict(float)
    with TemporaryDirectory(prefix="forelens-") as waiting:
        for index, update in updates:
            share = update if isinstance(update, float) else 1.0
            advance(share - shares[index])
            shares[index] = share
            if isinstance(update, float):
                continue
            if index > first:
                torch.save(update, Path(waiting, str(index)))
            elif index == first:
                yield update
                while (file := Path(waiting, str(first := first + 1))).exists():
                    yield torch.load(file)
                    file.unlink()
