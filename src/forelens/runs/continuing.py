"""Join a new request to what a run folder holds, or refuse one that would mix results."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from forelens.errors import RunError
from forelens.records import Question
from forelens.runs.manifest import LensRecord, Manifest
from forelens.study import Study

_FIXED_SETTINGS = (
    "seed",
    "positions",
    "max_new_tokens",
    "temperature",
    "top_p",
    "top_k",
    "markers",
)


# These say where to run, or how much to do. Each command decides them anew.
_NOT_KEPT = ("limit", "lenses", "device", "ray", "gpus_per_worker", "trust_remote_code")
_SOURCES = ("questions", "columns", "sheet", "traces")


def would_mix(cause: str, remedy: str) -> RunError:
    return RunError(f"Going on would mix results: {cause}. {remedy}")


def refuse_changes(stored: Mapping[str, Any], requested: Mapping[str, Any], remedy: str) -> None:
    changes = [
        f"{name} was {stored.get(name)} and is now {value}"
        for name, value in requested.items()
        if stored.get(name) != value
    ]
    if changes:
        raise would_mix("; ".join(changes), remedy)


def with_kept_settings(stored: Study, requested: Study) -> Study:
    """`requested`, with the settings that the run was begun with wherever it states none."""
    not_kept = _NOT_KEPT + (_SOURCES if requested.questions or requested.traces else ())
    kept = {name: value for name, value in stored.to_dict().items() if name not in not_kept}
    return Study(**kept | requested.stated())


def joined_study(stored: Study, requested: Study) -> Study:
    """Horizons and margins may change, and samples grow; what decides a reading may not."""

    def fixed(study: Study) -> dict[str, Any]:
        return {
            "the source of traces": "imported" if study.traces else "generated",
            "the largest horizon": study.reach,
        } | {name: getattr(study, name) for name in _FIXED_SETTINGS}

    refuse_changes(fixed(stored), fixed(requested), "Restore that, or use another --out.")
    return replace(requested, samples=max(stored.samples, requested.samples))


def joined_questions(stored: Sequence[Question], requested: Sequence[Question]) -> list[Question]:
    """The stored questions, then the new ones."""
    by_id = {question.id: question for question in stored}
    for question in requested:
        earlier = by_id.setdefault(question.id, question)
        if earlier != question:
            part = next(name for name, was in vars(earlier).items() if was != vars(question)[name])
            was, now = vars(earlier)[part], vars(question)[part]
            raise would_mix(
                f"the {part} of question {question.id} was {was!r:.80} and is now {now!r:.80}",
                "Restore it and add new questions at the end, or use another --out.",
            )
    return list(by_id.values())


def joined_manifest(stored: Manifest, requested: Manifest) -> Manifest:
    def fixed(manifest: Manifest) -> dict[str, Any]:
        prompts = manifest.model.prompt_fingerprint
        return manifest.model.identity | {"the tokenizer and chat template's fingerprint": prompts}

    remedy = f"Use {stored.model.name} as it was, or another --out."
    refuse_changes(fixed(stored), fixed(requested), remedy)
    lenses = {lens.name: lens for lens in stored.lenses}
    for lens in requested.lenses:
        if not _same_lens(lenses.get(lens.name, lens), lens):
            raise would_mix(
                f"the lens {lens.name} is not the one that this run was read with",
                "Give it another name (--lens NAME=SOURCE), or use another --out.",
            )
        lenses[lens.name] = lens
    return replace(
        requested,
        lenses=list(lenses.values()),
        notes=list(dict.fromkeys([*stored.notes, *requested.notes])),
        experiments=stored.experiments,
    )


def _same_lens(first: LensRecord, second: LensRecord) -> bool:
    # Devices round differently.
    tolerance = 2e-5 * np.abs(first.signature).max()
    return first.layers == second.layers and np.allclose(
        first.signature, second.signature, rtol=0, atol=max(tolerance, 1e-4)
    )
