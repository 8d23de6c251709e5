"""What was run and what was left out, in words that can be shared."""

import re
from collections.abc import Mapping
from pathlib import PureWindowsPath

from forelens.report.content.wording import REASONING
from forelens.runs.manifest import LensRecord, Manifest
from forelens.scoring.scorecard import Findings, Scorecard
from forelens.scoring.verdicts.wording import capitalised, counted
from forelens.study import Study

_TOTALS = {
    "questions",
    "questions reported",
    "traces",
    "traces graded",
    "traces correct",
    "positions",
}
_VERIFIED = {
    "weights": "checked against this model’s weights",
    "name": "matched to this model by name only",
    "unverified": "unverified: nothing shows that it belongs to this model",
}
# The folders of an absolute path within a sentence.
_FOLDERS = re.compile(r"""(?<![^\s("'=])(?:~?/|[A-Za-z]:[\\/])(?:[^\s/\\]+[/\\])+""")


def run_facts(manifest: Manifest, scorecard: Scorecard) -> dict[str, list[str]]:
    study, model, counts = manifest.study, manifest.model, scorecard.counts
    revision = f", revision {model.revision[:10]}" if model.revision else ""
    return {
        "Model": [
            f"{without_folders(model.name)}{revision}: {counted(model.blocks, 'block')}, "
            f"{model.dtype} on {model.device}"
        ],
        "Lenses": [_lens(lens, scorecard.chosen_layers[lens.name]) for lens in manifest.lenses],
        "Questions": [
            f"{counts['questions']:,} from {_source(study)}. {counts['questions reported']:,} are "
            "reported here; the other half chose each lens’s layer."
        ],
        "Thoughts": [
            f"{counted(counts['traces'], 'trace')} of {REASONING[model.reasoning]}, read at "
            f"{counted(counts['positions'], 'position')}. {accuracy(counts)}",
            _sampling(study),
        ],
        "Left out or flagged": left_out(counts) or ["Nothing"],
        "Notes": [_scrubbed(note, study) for note in (*manifest.notes, *scorecard.notes)],
    }


def experiment_facts(findings: Findings, study: Study) -> dict[str, list[str]]:
    notes = [_scrubbed(note, study) for note in findings.notes]
    return {"Left out": left_out(findings.counts), "Notes": notes}


def left_out(counts: Mapping[str, int]) -> list[str]:
    return [
        f"{capitalised(phrase)}: {count:,}"
        for phrase, count in counts.items()
        if count and phrase not in _TOTALS
    ]


def accuracy(counts: Mapping[str, int]) -> str:
    correct, graded = counts["traces correct"], counts["traces graded"]
    if not graded:
        return "Accuracy: n/a, as no answer could be graded."
    return f"Right answers: {correct:,} of {graded:,} graded ({correct / graded:.0%})."


def unverified_lenses(manifest: Manifest) -> list[str]:
    return [lens.name for lens in manifest.lenses if lens.verified == "unverified"]


def unverified_notes(manifest: Manifest) -> list[str]:
    return [f"The lens {name} is unverified." for name in unverified_lenses(manifest)]


def without_folders(source: str) -> str:
    """A hub id or relative path as it is, and only the last part of an absolute path."""
    path = PureWindowsPath(source)  # It splits at either slash.
    return path.name if path.root or source.startswith("~") else source


def _scrubbed(note: str, study: Study) -> str:
    # The run's own paths are known whole, even where they hold spaces.
    for source in filter(None, (study.model, study.questions, *study.traces)):
        note = note.replace(source, without_folders(source))
    return _FOLDERS.sub("", note)


def _lens(lens: LensRecord, layers: Mapping[str, int]) -> str:
    parts = [f"layer {layers['foresight']} for foresight and {layers['published']} for recall"]
    if lens.source and lens.source != lens.kind:
        parts.append(f"from {without_folders(lens.source)}")
    if isinstance(prompts := lens.provenance.get("n_prompts"), int):
        parts.append(f"fitted on {counted(prompts, 'prompt')}")
    if lens.kind != "logit":
        parts.append(_VERIFIED[lens.verified])
    return f"{lens.name}: {'; '.join(parts)}."


def _source(study: Study) -> str:
    sources = [study.questions] if study.questions else study.traces
    return ", ".join(map(without_folders, sources)) or "the built-in bank"


def _sampling(study: Study) -> str:
    if study.traces:
        return f"Imported from {', '.join(map(without_folders, study.traces))}."
    names = ("temperature", "top_p", "top_k", "max_new_tokens", "seed")
    return "Sampled with " + ", ".join(f"{name} {getattr(study, name)}" for name in names) + "."
