"""What every fit needs: token ids from a corpus, workers, a checkpoint, and provenance."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from forelens.errors import InputError
from forelens.lenses.fitting.corpus import WIKITEXT, corpus_pieces
from forelens.lenses.fitting.jacobian import SHORTEST_PROMPT
from forelens.lenses.interface import FittedLens
from forelens.lenses.saving import save_lens
from forelens.models.loading import model_name
from forelens.pipeline.checkpoints import Checkpoint, checkpoint_for
from forelens.pipeline.workers import Worker, chat_for, describe, library_versions, start_workers
from forelens.progress import notify
from forelens.runs.manifest import ModelRecord
from forelens.runs.pools import Pool
from forelens.study import Study

Corpus = str | Path | Sequence[str] | None
Fitted = TypeVar("Fitted", bound=FittedLens)


class Fit:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        corpus: Corpus,
        out: str | Path | None,
        settings: dict[str, Any],
    ) -> None:
        self._model, self._corpus = model, corpus
        self._out = None if out is None else Path(out).expanduser().absolute()
        self._study = Study(model=model_name(model), **settings)
        self._chat = chat_for(self._study, model, tokenizer)
        self._skipped = 0

    def texts(self, tokens: int) -> Iterator[list[int]]:
        """The first `tokens` ids of each piece that is long enough to fit on."""
        corpus, found = self._corpus, False
        is_file = corpus is None or isinstance(corpus, str | Path)
        for piece in corpus_pieces(corpus) if is_file else corpus:  # type: ignore[arg-type,union-attr]
            ids = self._chat.encode_document(piece)[: min(tokens, self._chat.context or tokens)]
            if len(ids) < SHORTEST_PROMPT:
                self._skipped += 1
            else:
                found = True
                yield ids
        if not found:
            raise InputError(
                f"The corpus has no prompt of {SHORTEST_PROMPT} tokens. Use more text."
            )

    @contextmanager
    def started(self, kind: str) -> Iterator[tuple[Pool[Worker], Checkpoint, ModelRecord]]:
        if self._skipped:
            notify(f"Skipped {self._skipped} prompts of fewer than {SHORTEST_PROMPT} tokens.")
        with checkpoint_for(self._out) as checkpoint:
            study = self._study
            if checkpoint.stored and not study.states("dtype"):
                study = replace(study, dtype=checkpoint.stored["settings"]["dtype"])
            with start_workers(study, self._model, self._chat) as pool:
                model, _ = describe(pool)
                checkpoint.require({"the kind of lens": kind} | model.identity)
                yield pool, checkpoint, model

    def provenance(self, model: ModelRecord) -> dict[str, Any]:
        """Lenses get shared, so local files are known by their last name only."""
        corpus = self._corpus or WIKITEXT
        return library_versions() | {
            "model_id": _shareable(model.name),
            "model_revision": model.revision,
            "model_fingerprint": model.fingerprint,
            "blocks": model.blocks,
            "dtype": model.dtype,
            "corpus": _shareable(corpus) if isinstance(corpus, str | Path) else "given prompts",
            "skipped_prompts": self._skipped,
        }

    def finished(self, lens: Fitted) -> Fitted:
        if self._out is not None:
            save_lens(lens, self._out)
            lens.source = str(self._out)
        return lens


def _shareable(source: str | Path) -> str:
    return Path(source).name if Path(source).exists() else str(source)
