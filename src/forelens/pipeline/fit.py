"""`forelens fit`: the one driver of every kind of fitted lens, and its checkpoint."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import BadZipFile, ZipFile

from forelens.console import notify
from forelens.errors import (
    InputError,
    LensError,
    RunError,
    check_version,
)
from forelens.lenses.corpus import WIKITEXT, corpus_pieces
from forelens.lenses.files import (
    FORMAT_VERSION,
    TUNED_CONFIG,
    TUNED_PARAMETERS,
    check_file_name,
    read_lens,
    read_torch_file,
    save_lens,
    write_torch_file,
)
from forelens.lenses.lens import FittedLens, lens_kind
from forelens.model.loading import ModelSource, Tokenizer, model_name
from forelens.pipeline.thoughts import store_thoughts
from forelens.pipeline.training_thoughts import TrainingThoughts, imported, to_think
from forelens.records import Trace
from forelens.seeds import digest
from forelens.settings import FIRST_POSITION, QuestionSource, Study
from forelens.store.folder import RunFolder
from forelens.store.manifest import OTHER_BEHAVIOUR, same_behaviour
from forelens.store.resume import refuse_changes, stored_trace_keys, would_mix
from forelens.store.tables import exclusively, set_aside
from forelens.traces.generating import with_defaults
from forelens.workers.pool import chat_for, describe, library_versions, start_workers

# A prompt needs a state to fit on, and a later one for it to move.
SHORTEST_PROMPT = FIRST_POSITION + 2

SAVE_SECONDS = 20
# A large checkpoint is written less often: for this share of the time, within the longest wait.
SAVE_SHARE, LONGEST_WAIT_SECONDS = 0.05, 50

_ZIP_START = b"PK\3\4"


def fit_lens(
    kind: str,
    options: Mapping[str, Any],
    model: ModelSource,
    tokenizer: "Tokenizer | None",
    out: str | Path | None,
    settings: Mapping[str, Any],
) -> FittedLens:
    """Fit a lens of this `kind` with its own `options`, and save it at `out` if that is given."""
    lens_class, path = lens_kind(kind), None if out is None else Path(out).expanduser().absolute()
    assert lens_class is not None
    if path is not None:
        check_file_name(lens_class, path)
    with ExitStack() as held:
        study = Study(model=model_name(model), **settings)
        lens = lens_class.fit(Fit(kind, study, model, tokenizer, path, held), **options)
        if path is not None:
            save_lens(lens, path)
            lens.source = str(path)
    return lens


class Fit:
    """What a kind of lens is fitted with: prompts, and after `start`, workers and a checkpoint."""

    def __init__(
        self,
        kind: str,
        study: Study,
        model: ModelSource,
        tokenizer: "Tokenizer | None",
        out: Path | None,
        held: ExitStack,
    ) -> None:
        self._kind, self._study, self._model, self._out, self._held = kind, study, model, out, held
        self.chat = chat_for(study, model, tokenizer)
        self.provenance: dict[str, Any] = library_versions()
        """Where the lens came from. Lenses get shared, so local files go by their last name."""

    def texts(self, corpus: str | Path | Iterable[str] | None, tokens: int) -> Iterator[list[int]]:
        """The first `tokens` ids of each prompt that is long enough. None is WikiText."""
        name, found = "given prompts", False
        if corpus is None or isinstance(corpus, str | Path):
            name, corpus = _shareable(corpus or WIKITEXT), corpus_pieces(corpus)
        self.provenance |= {"corpus": name, "skipped_prompts": 0}
        for piece in corpus:
            ids = self.chat.encode_document(piece)[: min(tokens, self.chat.context or tokens)]
            if len(ids) < SHORTEST_PROMPT:
                self.provenance["skipped_prompts"] += 1
            else:
                found = True
                yield ids
        if not found:
            raise InputError(
                f"The corpus has no prompt of {SHORTEST_PROMPT} tokens. Use more text."
            )

    def plan_thoughts(
        self,
        questions: QuestionSource | None,
        traces: Sequence[str],
        tokens: int,
        max_new_tokens: int,
    ) -> TrainingThoughts:
        """What `thoughts` is to give, within a budget of `tokens`."""
        self._study = with_defaults(replace(self._study, max_new_tokens=max_new_tokens), self.chat)
        sources = traces or [Study(questions=questions).question_file or "made-up questions"]
        self.provenance["corpus"] = ", ".join(map(_shareable, sources))
        if traces:
            return imported(self.chat, traces, questions, tokens)
        return to_think(self.chat, questions, -(-tokens // max_new_tokens), self._study.seed)

    def thoughts(self, wanted: TrainingThoughts) -> list[Trace]:
        """The workers think what `work_folder` lacks. Only alike thoughts share a folder there."""
        study, stored = self._study, self.checkpoint.stored
        self.checkpoint.save(stored, self.provenance, now=True)  # It holds the dtype from now on.
        how = digest(study.seed, study.max_new_tokens, self.chat.fingerprint, self._model_identity)
        folder = RunFolder(self.work_folder / f"thoughts-{how}")
        folder.traces.set_aside_torn()
        # With its prompt in its id, a thought is never taken for another question's.
        ids = {q.id: f"{q.id}-{digest(q.history, q.text)}" for q in wanted.questions}
        keys = [(replace(question, id=ids[question.id]), n) for question, n in wanted.to_think]
        done = stored_trace_keys(folder)
        missing = [(question, n) for question, n in keys if (question.id, n) not in done]
        store_thoughts(folder, self.pool, study, missing, len(keys) - len(missing))
        found = {trace.key: trace for trace in folder.read_traces()}
        return wanted.imported + [
            replace(found[ids[question.id], n], question_id=question.id)
            for question, n in wanted.to_think
        ]

    @cached_property
    def work_folder(self) -> Path:
        """For what is too large for the checkpoint. It is beside `out`, or else temporary."""
        if self._out is None:
            return Path(self._held.enter_context(TemporaryDirectory(prefix="forelens-")))
        return self._out.with_name(f"{self._out.name}.work")

    def start(self) -> None:
        """Open the checkpoint and load the model, which gives `checkpoint`, `pool` and `blocks`."""
        if skipped := self.provenance.get("skipped_prompts"):
            notify(f"Skipped {skipped} prompts of fewer than {SHORTEST_PROMPT} tokens.")
        self.checkpoint = self._held.enter_context(checkpoint_for(self._out))
        study, stored = self._study, self.checkpoint.stored
        if stored and "dtype" not in study.stated():
            study = replace(study, dtype=stored["settings"]["dtype"])
        self.pool = self._held.enter_context(start_workers(study, self._model, self.chat))
        model, _ = describe(self.pool)
        self.checkpoint.require({"the kind of lens": self._kind} | model.identity)
        begun_with = json.loads(stored.get("provenance", {}).get("model_behaviour", "[]"))
        if not same_behaviour(begun_with, model.behaviour):
            raise would_mix(OTHER_BEHAVIOUR, "Restore it, or use another --out.")
        self.blocks, self._model_identity = model.blocks, model.identity
        self.provenance |= {
            "model_id": _shareable(model.name),
            "model_revision": model.revision,
            "model_fingerprint": model.fingerprint,
            "model_behaviour": json.dumps(model.behaviour),  # A .pt file keeps only plain values.
            "blocks": model.blocks,
            "dtype": model.dtype,
        }


def _shareable(source: str | Path) -> str:
    return Path(source).name if Path(source).exists() else str(source)


class Checkpoint:
    """A fit's progress on disk, so that it can resume. A fit with no `out` has no path for it."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.stored = _read(path) if path and path.exists() else {}
        self._settings: dict[str, Any] = {}
        self._due = time.monotonic() + SAVE_SECONDS

    def require(self, settings: dict[str, Any]) -> None:
        """Refuse to go on from a fit whose `settings` were different."""
        self._settings = settings
        if self.stored:
            remedy = f"Restore that, or use another --out, or delete {self.path} and its lens."
            refuse_changes(self.stored["settings"], settings, remedy)

    def require_prompts(self, digests: list[str]) -> None:
        """Refuse prompts that don't begin with those that the fit already holds."""
        done = self.stored.get("prompts", [])
        if done[: len(digests)] != digests[: len(done)]:
            raise would_mix(
                "the corpus is not the one that this fit began with, or the fit is from forelens "
                "0.1, which took neighbouring passages as prompts",
                "Restore the corpus, or use another --out.",
            )
        if len(done) > len(digests):
            raise RunError(
                f"This fit already holds {len(done)} prompts. Ask for as many, or use another "
                "--out."
            )

    def save(self, contents: dict[str, Any], provenance: dict[str, Any], *, now: bool) -> None:
        """Write `contents`, if that is wanted `now` or enough time has passed."""
        started = time.monotonic()
        if self.path and (now or started >= self._due):
            provenance = provenance | {"format_version": FORMAT_VERSION}
            write_torch_file(
                self.path, contents | {"settings": self._settings, "provenance": provenance}
            )
            took = time.monotonic() - started
            self._due = time.monotonic() + min(
                LONGEST_WAIT_SECONDS, max(SAVE_SECONDS, took / SAVE_SHARE)
            )


@contextmanager
def checkpoint_for(out: Path | None) -> Iterator[Checkpoint]:
    """The checkpoint beside `out`, locked against other processes.

    An existing `out` is refused unless it is a lens of ours with its checkpoint.
    """
    if out is None:
        yield Checkpoint(None)
        return
    path = out.with_name(f"{out.name}.checkpoint.pt")
    config = [out.with_name(TUNED_CONFIG)] if out.name == TUNED_PARAMETERS else []
    with exclusively(out.with_name(f".{out.name}.lock"), out):
        if _is_torn(path):
            set_aside(path)
        checkpoint = Checkpoint(path)
        for file in (out, *config):
            if file.exists() and not checkpoint.stored:
                raise _foreign(file)
        if out.exists() and not _is_our_lens(out):
            raise _foreign(out)
        yield checkpoint


def _read(path: Path) -> dict[str, Any]:
    try:
        stored = read_torch_file(path)
        check_version(path, stored["provenance"]["format_version"], FORMAT_VERSION, RunError)
        if "settings" in stored:
            return stored
    except (LensError, LookupError, TypeError):
        pass
    raise _foreign(path)


def _is_torn(path: Path) -> bool:
    """Whether a checkpoint is damaged. torch writes checksums, but never checks them."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        if not _ZIP_START.startswith(file.read(len(_ZIP_START))):
            return False
        try:
            return ZipFile(file).testzip() is not None
        except BadZipFile:
            return True


def _is_our_lens(path: Path) -> bool:
    try:
        return "forelens" in read_lens(path).provenance
    except LensError:
        return False


def _foreign(path: Path) -> RunError:
    return RunError(
        f"{path} exists, and is not part of a fit that can go on, so it was left alone. "
        "Choose another --out, or remove it."
    )
