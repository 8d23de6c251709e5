"""`forelens fit`: corpus, workers, checkpoints, the lens file."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor

from forelens.errors import InputError, RunError
from forelens.lenses.fitting.jacobian import SHORTEST_PROMPT
from forelens.lenses.fitting.running_mean import RunningMean
from forelens.lenses.fitting.tuned import Translator, fit_translators
from forelens.lenses.interface import JacobianLens, TunedLens
from forelens.pipeline.fit_setup import Corpus, Fit
from forelens.pipeline.workers import Worker
from forelens.progress import notify, progress_bar
from forelens.runs.continuing import would_mix
from forelens.seeds import digest
from forelens.study import DEFAULT_MODEL, require_whole

JACOBIAN_PROMPTS, JACOBIAN_PROMPT_TOKENS = 100, 128
TUNED_TOKENS, TUNED_PROMPT_TOKENS = 65_536, 512
HELD_OUT_SHARE = 1 / 32


def fit_jacobian(
    model: Any = DEFAULT_MODEL,
    corpus: Corpus = None,
    *,
    prompts: int = JACOBIAN_PROMPTS,
    out: str | Path | None = None,
    tokenizer: Any = None,
    **settings: Any,
) -> JacobianLens:
    """Fit the released estimator on the first `prompts` pieces of `corpus`.

    `corpus` is a file, a list of prompts, or by default WikiText. With `out`, the lens is saved
    there and the fit resumes, or extends to more prompts. `settings` are `Study`'s `device`,
    `dtype`, `revision`, `trust_remote_code`, `ray` and `gpus_per_worker`.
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

        def save(*, now: bool) -> None:
            contents = mean.to_checkpoint() | {"prompts": digests[: mean.count]}
            checkpoint.save(contents, provenance, now=now)

        early: dict[int, Tensor] = {}
        with progress_bar("Fitting", len(texts), mean.count) as advance:
            for index, jacobians in pool.map(_jacobians, list(enumerate(texts))[mean.count :]):
                early[index] = jacobians
                # Summing in the prompts' order gives the same bits on any number of workers.
                while mean.count in early:
                    mean.add(early.pop(mean.count))
                    save(now=mean.count == len(texts))
                    advance(1, f"δ = {mean.convergence:.4f}")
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
            "the corpus is not the one that this fit began with",
            "Restore it, or use another --out.",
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


def _jacobians(worker: Worker, prompt: tuple[int, list[int]]) -> Iterator[tuple[int, Tensor]]:
    index, ids = prompt
    yield index, worker.jacobian_of(ids)


def _translators(
    texts: list[list[int]], held_out: list[list[int]], worker: Worker, layers: list[int]
) -> Iterator[Translator]:
    return fit_translators(worker.model, layers, texts, held_out)
