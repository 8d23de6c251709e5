"""The resume guard: join a request to what a folder holds, or refuse one that would mix results.

`with_kept_settings` first fills in what a request leaves open. Then `joined_study` and
`joined_questions` check it before any weights are loaded, and `joined_manifest` after.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from forelens.errors import RunError
from forelens.records import Question, TraceKey
from forelens.settings import PRESETS, Study, settings_of
from forelens.store.folder import RunFolder
from forelens.store.manifest import OTHER_BEHAVIOUR, LensRecord, Manifest, same_behaviour
from forelens.store.tables import TRACE_KEY, Shards

_QUESTION_SOURCES = ("questions", "columns", "sheet", "encoding", "traces")


def would_mix(cause: str, remedy: str) -> RunError:
    return RunError(f"Going on would mix results: {cause}. {remedy}")


def refuse_changes(stored: Mapping[str, Any], requested: Mapping[str, Any], remedy: str) -> None:
    """Raise an error that names each value of `requested` that is not as it was `stored`."""
    changes = [
        f"{name} was {stored.get(name)} and is now {value}"
        for name, value in requested.items()
        if stored.get(name) != value
    ]
    if changes:
        raise would_mix("; ".join(changes), remedy)


def with_kept_settings(stored: Study, requested: Study) -> Study:
    """`requested`, with the settings that the run was begun with wherever it states none."""
    anew = _settings_that_are("anew")
    if requested.questions not in (None, stored.questions) or requested.traces not in (
        (),
        stored.traces,
    ):
        anew += _QUESTION_SOURCES
    if requested.preset not in (None, stored.preset):
        anew += PRESETS[requested.preset or ""]
    kept = {name: value for name, value in stored.to_dict().items() if name not in anew}
    return Study(**kept | requested.stated())


def joined_study(stored: Study, requested: Study, has_readings: bool) -> Study:
    """The study to go on with. It is refused if a setting that decides a result has changed."""

    def fixed(study: Study) -> dict[str, Any]:
        source = {"the source of traces": "imported" if study.traces else "generated"}
        reading = {"the largest horizon": study.reach, "positions": study.positions}
        settings = {name: getattr(study, name) for name in _settings_that_are("fixed")}
        return source | (reading if has_readings else {}) | settings

    refuse_changes(fixed(stored), fixed(requested), "Restore that, or use another --out.")
    return replace(requested, samples=max(stored.samples, requested.samples))


def _settings_that_are(rule: str) -> list[str]:
    return [name for name, (each, _) in settings_of(Study).items() if each.on_resume == rule]


def joined_questions(
    stored: Sequence[Question], requested: Sequence[Question], has_swaps: bool
) -> list[Question]:
    """The stored questions, then the new ones. What the model never sees may be corrected."""
    by_id = {question.id: question for question in stored}
    free = ["answer", "aliases", "swap_answer", "extras"]
    free += [] if has_swaps else ["middle", "swap_to"]
    for question in requested:
        corrected = {name: getattr(question, name) for name in free}
        earlier = by_id[question.id] = replace(by_id.get(question.id, question), **corrected)
        if earlier != question:
            part = next(name for name, was in vars(earlier).items() if was != vars(question)[name])
            was, now = vars(earlier)[part], vars(question)[part]
            raise would_mix(
                f"the {part} of question {question.id} was {was!r:.80} and is now {now!r:.80}",
                "Restore it and add new questions at the end, or use another --out.",
            )
    return list(by_id.values())


def joined_manifest(stored: Manifest, requested: Manifest) -> Manifest:
    """The manifest to go on with. It is refused if the model, or a lens of one name, differs."""

    def fixed(manifest: Manifest) -> dict[str, Any]:
        prompts = manifest.model.prompt_fingerprint
        return manifest.model.identity | {"the tokenizer and chat template's fingerprint": prompts}

    remedy = f"Use {stored.model.name} as it was, or another --out."
    refuse_changes(fixed(stored), fixed(requested), remedy)
    if not same_behaviour(stored.model.behaviour, requested.model.behaviour):
        raise would_mix(OTHER_BEHAVIOUR, remedy)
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


def stored_keys(shards: Shards, columns: Sequence[str]) -> set[tuple]:
    """The distinct values that these columns hold together."""
    keys: set[tuple] = set()
    for table in shards.tables(columns):
        distinct = table.group_by(columns).aggregate([])
        keys.update(zip(*(distinct[name].to_pylist() for name in columns), strict=True))
    return keys


def stored_trace_keys(folder: RunFolder) -> set[TraceKey]:
    return stored_keys(folder.traces, TRACE_KEY)


def drop_orphans(folder: RunFolder, readouts: Collection[str]) -> None:
    """Forget the readings of lost traces, and of lenses that are no longer among `readouts`.

    Either may come out otherwise when it is redone.
    """
    traces, columns = stored_trace_keys(folder), [*TRACE_KEY, "lens"]
    read = stored_keys(folder.readings, columns)
    if orphans := {key for key in read if key[:2] not in traces or key[2] not in readouts}:
        folder.readings.drop(columns, orphans)
