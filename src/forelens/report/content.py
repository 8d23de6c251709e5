"""What the page, the charts and the terminal all show: the same figures, facts and colours."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import cycle

import pandas as pd

from forelens.experiments.base import UNFINISHED
from forelens.experiments.effects import TOO_WEAK
from forelens.records import ALL_KINDS, LOGIT, REPORT, Verdict
from forelens.scoring.conclusions import NOT_TESTED
from forelens.scoring.intervals import LEAST_QUESTIONS, TOO_FEW
from forelens.scoring.metrics import RAW_AT_24, Measure
from forelens.scoring.readouts import BASELINES, Depth
from forelens.scoring.scorecard import SIZES, Findings, Scorecard, Totals
from forelens.scoring.verdicts import ONE_KIND
from forelens.settings import Study
from forelens.store.locations import without_folders, without_paths
from forelens.store.manifest import LensRecord, Manifest
from forelens.wording import MISSING, REASONING, capitalised, claim_and_evidence, counted, figure

SLIDER_METRICS = ("raw", "skip_next")

_LENSES = ("jacobian", LOGIT)

_VERIFIED = {
    "weights": "checked against this model’s weights",
    "name": "matched to this model by name only",
    "unverified": "unverified: nothing shows that it belongs to this model",
}

# After Okabe and Ito.
_HUES = ("#2f83c5", "#e08e00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#b5a818", "#8f6bd1")
_USUAL = dict(zip(("jacobian", "logit", "future", "tuned"), _HUES, strict=False))
_CONTROLS = {name: baseline.shade for name, baseline in BASELINES.items()} | {
    # `random` is drawn beside each of the other two, which never meet.
    "unrelated": "#68707b",
    "random": "#a6acb4",
    "none": "#68707b",
    "held: output": "#68707b",
    "held: floor": "#a6acb4",
}

Palette = dict[str, str]


PLAIN_WORDS = {
    ("holds words", "yes"): "A lens finds words in the state well before the model writes them.",
    ("holds words", "no"): "No lens finds the coming words more often than chance.",
    ("beyond the text", "yes"): "The lens follows the thought, and beats a guess from its text.",
    ("beyond the text", "no"): "The topic or the recent words account for what the lens finds.",
    ("special lens", "yes"): "The Jacobian lens finds more than the plain readouts do.",
    ("special lens", "no"): "A plain readout finds about as much as the Jacobian lens, or more.",
    ("kinds", "yes"): "Every kind shows it.",
    ("kinds", "no"): "At least one kind does not show it.",
    ("used", "yes"): "A word that is removed from the state becomes less likely.",
    ("used", "no"): "Removing a word from the state does no more than a control does.",
}
"""What each of the study's answers means, by its topic."""
NO_VERDICT = (NOT_TESTED, TOO_FEW, TOO_WEAK, UNFINISHED, ONE_KIND)
"""The answers that leave nothing to show."""


def headline_scores(scorecard: Scorecard) -> pd.DataFrame:
    """The scores that lead a report: all kinds together, on the reported half, at chosen layers."""
    scores = scorecard.scores
    return scores[scores["chosen"] & (scores["split"] == REPORT) & (scores["kind"] == ALL_KINDS)]


def conclusions(scorecard: Scorecard) -> list[Verdict]:
    """The study's four answers, and then whether the model uses the words."""
    steering = scorecard.experiments.get("steering")
    found = steering.verdicts if steering else []
    if removal := next((each for each in found if each.topic == "remove"), None):
        return [*scorecard.conclusions, replace(removal, topic="used")]
    untested = Verdict("used", NOT_TESTED, "That was not tested: `forelens steer` tests it.")
    return [*scorecard.conclusions, untested]


def all_verdicts(scorecard: Scorecard) -> list[Verdict]:
    """The study's verdicts, and then each experiment's."""
    parts = [scorecard.verdicts, *(each.verdicts for each in scorecard.experiments.values())]
    return list(dict.fromkeys(verdict for part in parts for verdict in part))


def by_topic(verdicts: Sequence[Verdict]) -> dict[str, list[Verdict]]:
    topics: dict[str, list[Verdict]] = {}
    for verdict in verdicts:
        topics.setdefault(verdict.topic, []).append(verdict)
    return topics


def in_brief(verdict: Verdict) -> str:
    """What a verdict adds to its question and its one-word answer, without the controls."""
    if verdict.answer == TOO_FEW and verdict.topic == "kinds":
        return f"It takes {LEAST_QUESTIONS} of each kind."
    if verdict.answer == TOO_FEW:
        return f"It takes {LEAST_QUESTIONS} that can be scored."
    claim, evidence = claim_and_evidence(verdict.sentence)
    return capitalised(re.sub(r"; beyond [^;]*?\]", "", evidence or claim))


def published_table(scorecard: Scorecard) -> pd.DataFrame:
    """The published Qwen3-8B figures, beside those of a run of the same design."""
    scores = headline_scores(scorecard)
    raw, skip_next = RAW_AT_24.rows(scores), Measure("skip_next", 48).rows(scores)
    kinds = RAW_AT_24.rows(scorecard.scores)
    kinds = kinds[kinds["chosen"] & (kinds["split"] == REPORT)]
    rows = [
        ("Raw recall (ours at horizon 24)", "about 0.88: Jacobian 0.87, logit 0.86", *_ours(raw)),
        ("Its floor", "0.15", *_ours(raw, "floor")),
        ("Next token excluded, horizon 48", "0.41", *_ours(skip_next)),
        ("Its floor", "not measured", *_ours(skip_next, "floor")),
        ("Jacobian’s lead on that, from horizon 8", "0 to 0.025", _lead(scores), ""),
        ("Arithmetic, horizon 24", "0.83", *_ours(kinds[kinds["kind"] == "arithmetic"])),
        ("Multi-hop, horizon 24", "0.93", *_ours(kinds[kinds["kind"] == "multi-hop"])),
    ]
    return pd.DataFrame(rows, columns=["figure", "published, Qwen3-8B", *_LENSES])


def published_line(scorecard: Scorecard) -> str:
    """The first and third rows of `published_table`, in a sentence."""
    rows = published_table(scorecard)[list(_LENSES)].agg(" and ".join, axis=1)
    return (
        f"Jacobian and logit lens: raw recall {rows[0]} (published: 0.87 and 0.86); with the next "
        f"token excluded {rows[2]} (published: 0.41)."
    )


def _ours(rows: pd.DataFrame, column: str = "value") -> list[str]:
    values = rows.set_index("lens")[column]
    return [figure(values.get(lens)) for lens in _LENSES]


def _lead(scores: pd.DataFrame) -> str:
    """The range of the Jacobian lens's lead, in recall as published, and not in lift."""
    rows = scores[(scores["metric"] == "skip_next") & (scores["horizon"] >= 8)]
    values = rows.pivot(index="horizon", columns="lens", values="value").reindex(columns=_LENSES)
    leads = (values[_LENSES[0]] - values[LOGIT]).dropna()
    return MISSING if leads.empty else f"{figure(leads.min())} to {figure(leads.max())}"


def run_facts(manifest: Manifest, scorecard: Scorecard) -> dict[str, list[str]]:
    study, model, totals = manifest.study, manifest.model, scorecard.totals
    revision = f", revision {model.revision[:10]}" if model.revision else ""
    return {
        "Model": [
            f"{without_folders(model.name)}{revision}: {counted(model.blocks, 'block')}, "
            f"{model.dtype} on {model.device}"
        ],
        "Lenses": [_lens(lens, scorecard.chosen_layers[lens.name]) for lens in manifest.lenses],
        "Questions": [f"{totals.questions:,} from {_source(study)}. {halves(scorecard)}"],
        "Thoughts": [
            f"{counted(totals.traces, 'trace')} of {REASONING[model.reasoning]}, read at "
            f"{counted(totals.positions, 'position')}. {accuracy(totals)}",
            _sampling(study),
        ],
        "Left out or flagged": left_out(scorecard.counts) or ["Nothing"],
        "Notes": [without_paths(note, study) for note in (*manifest.notes, *scorecard.notes)],
    }


def experiment_facts(findings: Findings, study: Study) -> dict[str, list[str]]:
    notes = [without_paths(note, study) for note in findings.notes]
    return {"Left out": left_out(findings.counts), "Notes": notes}


def left_out(counts: Mapping[str, int]) -> list[str]:
    return [
        f"{capitalised(phrase)}: {count:,}"
        for phrase, count in counts.items()
        if count and phrase not in SIZES
    ]


def halves(scorecard: Scorecard) -> str:
    totals, unread = scorecard.totals, scorecard.counts["questions with no eligible position"]
    choosing = totals.questions - totals.reported - unread
    rest = f", and {unread:,} had no thought long enough to read" if unread else ""
    return f"{totals.reported:,} are reported, {choosing:,} chose the layers{rest}."


def accuracy(totals: Totals) -> str:
    correct, graded = totals.correct, totals.graded
    if not graded:
        return "Accuracy: n/a, as no answer could be graded."
    return f"Right answers: {correct:,} of {graded:,} graded ({correct / graded:.0%})."


def depth_notes(scorecard: Scorecard) -> list[str]:
    depth = scorecard.depth
    return [] if depth in (None, Depth()) else [f"Lifts are of the {depth and depth.phrase}."]


def unverified_lenses(manifest: Manifest) -> list[str]:
    return [lens.name for lens in manifest.lenses if lens.verified == "unverified"]


def unverified_notes(manifest: Manifest) -> list[str]:
    return [f"The lens {name} is unverified." for name in unverified_lenses(manifest)]


def _lens(lens: LensRecord, layers: Mapping[str, int]) -> str:
    parts = [
        f"layer {layers['foresight']} for foresight, {layers['timing']} for timing and "
        f"{layers['published']} for recall"
    ]
    if lens.source and lens.source != lens.kind:
        parts.append(f"from {without_folders(lens.source)}")
    if isinstance(prompts := lens.provenance.get("n_prompts"), int):
        parts.append(f"fitted on {counted(prompts, 'prompt')}")
    if lens.kind != "logit":
        parts.append(_VERIFIED[lens.verified])
    return f"{lens.name}: {'; '.join(parts)}."


def _source(study: Study) -> str:
    sources = [study.question_file] if study.question_file else study.traces
    return ", ".join(map(without_folders, sources)) or "the built-in bank"


def _sampling(study: Study) -> str:
    if study.traces:
        return f"Imported from {', '.join(map(without_folders, study.traces))}."
    names = ("temperature", "top_p", "top_k", "max_new_tokens", "seed")
    return "Sampled with " + ", ".join(f"{name} {getattr(study, name)}" for name in names) + "."


def palette_for(names: Iterable[str]) -> Palette:
    """A colour for each name: hues for lenses, alike in every report, then greys for controls."""
    distinct = list(dict.fromkeys(names))
    lenses = [name for name in distinct if name not in _CONTROLS]
    taken = {_USUAL.get(name) for name in lenses}
    spare = cycle([hue for hue in _HUES if hue not in taken])
    hues = {name: _USUAL.get(name.removeprefix("held: ")) or next(spare) for name in lenses}
    return hues | {name: grey for name, grey in _CONTROLS.items() if name in distinct}
