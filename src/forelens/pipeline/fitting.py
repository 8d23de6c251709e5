"""`forelens fit`: corpus, workers, checkpoints, the lens file."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from forelens.errors import InputError, RunError
from forelens.lenses.fitting.jacobian import SHORTEST_PROMPT
from forelens.lenses.fitting.running_mean import RunningMean
from forelens.lenses.fitting.tuned import Translator, fit_translators
from forelens.lenses.interface import JacobianLens, TunedLens
from forelens.pipeline.fit_setup import Corpus, Fit
from forelens.pipeline.workers import Worker
from forelens.progress import notify, progress_bar
from forelens.runs.continuing import refuse_changes, would_mix
from forelens.seeds import digest
from forelens.study import DEFAULT_MODEL, Layers, layers_among, require_whole

JACOBIAN_PROMPTS, JACOBIAN_PROMPT_TOKENS = 100, 128
TUNED_TOKENS, TUNED_PROMPT_TOKENS = 65_536, 512
HELD_OUT_SHARE = 1 / 32


def fit_jacobian(
    model: Any = DEFAULT_MODEL,
    corpus: Corpus = None,
    *,
    prompts: int = JACOBIAN_PROMPTS,
    layers: Layers | None = None,
    out: str | Path | None = None,
    tokenizer: Any = None,
    **settings: Any,
) -> JacobianLens:
    """Fit the released estimator on the first `prompts` pieces of `corpus`.

    `corpus` is a file, a list of prompts, or by default WikiText. `layers` is a list or a slice,
    such as "12:35"; a fit costs the blocks above the lowest. With `out`, the lens is saved there
    and the fit resumes, or extends to more prompts. `settings` are `Study`'s `device`, `dtype`,
    `revision`, `trust_remote_code`, `ray` and `gpus_per_worker`.
    """
    require_whole("prompts", prompts)
    fit = Fit(model, tokenizer, corpus, out, settings)
    texts = list(islice(fit.texts(JACOBIAN_PROMPT_TOKENS), prompts))
    if len(texts) < prompts and isinstance(corpus, str | Path):
        notify(f"The corpus gives {len(texts)} of the {prompts} prompts asked for.")
    with fit.started(JacobianLens.kind) as (pool, checkpoint, record):
        mean, digests = RunningMean.from_checkpoint(checkpoint.stored), list(map(digest, texts))
        _check_prompts(checkpoint.stored.get("prompts", []), digests)
        provenance = fit.provenance(record) | {"target_layer": record.blocks - 1}

        chosen = layers_among(
            range(record.blocks - 1), (sorted(mean.totals) or None) if layers is None else layers
        )
        if mean.count:
            remedy = "Restore that, or use another --out."
            refuse_changes({"layers": sorted(mean.totals)}, {"layers": chosen}, remedy)

        missing = list(enumerate(texts))[mean.count :]
        with progress_bar("Fitting", len(texts), mean.count) as advance:
            found = pool.map(partial(_jacobians, chosen), missing)
            for jacobians in _in_order(found, mean.count, advance):
                mean.add(chosen, jacobians)
                contents = mean.to_checkpoint() | {"prompts": digests[: mean.count]}
                checkpoint.save(contents, provenance, now=mean.count == len(texts))
                advance(0, f"δ = {mean.convergence:.4f}")
        provenance |= {"n_prompts": mean.count, "convergence": mean.convergence}
        return fit.finished(JacobianLens(mean.means(), provenance))


def fit_tuned(
    model: Any = DEFAULT_MODEL,
    corpus: Corpus = None,
    *,
    tokens: int = TUNED_TOKENS,
    prompts: int | None = None,
    out: str | Path | None = None,
    tokenizer: Any = None,
    **settings: Any,
) -> TunedLens:
    """Train a tuned lens on at most `tokens` tokens, and `prompts` pieces, of `corpus`.

    The last few pieces are held out, and the provenance gives each layer's KL on them beside the
    logit lens's. More of the same corpus trains every layer again. The other arguments are as for
    `fit_jacobian`.
    """
    require_whole("tokens", tokens, least=2 * SHORTEST_PROMPT)
    if prompts is not None:
        require_whole("prompts", prompts, least=2)
    fit = Fit(model, tokenizer, corpus, out, settings)
    pieces = islice(fit.texts(min(TUNED_PROMPT_TOKENS, tokens // 2)), prompts)
    texts = list(_within(pieces, tokens))
    if len(texts) < 2:
        raise InputError("A tuned lens needs two prompts, as one is held out. Use a longer corpus.")
    kept = len(texts) - max(1, round(HELD_OUT_SHARE * len(texts)))
    with fit.started(TunedLens.kind) as (pool, checkpoint, record):
        trained_on, digests = checkpoint.stored.get("prompts", []), list(map(digest, texts))
        _check_prompts(trained_on, digests)
        stored = checkpoint.stored["translators"] if trained_on == digests else []
        done = {row[0]: Translator(*row) for row in stored}
        layers, provenance = range(record.blocks - 1), fit.provenance(record)
        missing = [layer for layer in layers if layer not in done]
        shards = [missing[first :: pool.size] for first in range(min(pool.size, len(missing)))]
        with progress_bar("Fitting", len(layers), len(done)) as advance:
            for found in pool.map(partial(_translators, texts[:kept], texts[kept:]), shards):
                advance(found.layer not in done, f"KL {found.logit_kl:.2f} → {found.tuned_kl:.2f}")
                done[found.layer] = found
                contents = {"translators": list(map(list, done.values())), "prompts": digests}
                checkpoint.save(contents, provenance, now=len(done) == len(layers))
        provenance |= {
            "n_prompts": kept,
            "tokens": sum(map(len, texts[:kept])),
            "held_out_kl": [done[layer].tuned_kl for layer in layers],
            "held_out_logit_kl": [done[layer].logit_kl for layer in layers],
        }
        weights, biases = {n: done[n].weight for n in layers}, {n: done[n].bias for n in layers}
        return fit.finished(TunedLens(weights, provenance, biases=biases))


def _check_prompts(done: list[str], wanted: list[str]) -> None:
    if done[: len(wanted)] != wanted[: len(done)]:
        raise would_mix(
            "the corpus is not the one that this fit began with, or the fit is from forelens 0.1, "
            "which took neighbouring passages as prompts",
            "Restore the corpus, or use another --out.",
        )
    if len(done) > len(wanted):
        raise RunError(
            f"This fit already holds {len(done)} prompts. Ask for as many, or use another --out."
        )


def _within(texts: Iterable[list[int]], tokens: int) -> Iterator[list[int]]:
    for text in texts:
        tokens -= len(text)
        if tokens < 0:
            return
        yield text


def _jacobians(
    layers: list[int], worker: Worker, prompt: tuple[int, list[int]]
) -> Iterator[tuple[int, float | Tensor]]:
    index, ids = prompt
    return ((index, update) for update in worker.jacobian_of.stepwise(ids, layers))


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


def _translators(
    texts: list[list[int]], held_out: list[list[int]], worker: Worker, layers: list[int]
) -> Iterator[Translator]:
    return fit_translators(worker.model, layers, texts, held_out)
