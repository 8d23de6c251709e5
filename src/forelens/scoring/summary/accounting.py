"""What a run held, what was left out of its scores, and what a reader should know."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from forelens.names import ALL_KINDS, OUTPUT, REPORT, SELECT
from forelens.questions import is_correct
from forelens.scoring.material.kinds import MOST_KINDS
from forelens.scoring.measures import FORESIGHT, TIMING, Measure
from forelens.scoring.summary.layers import shared_layers
from forelens.scoring.survey import Survey
from forelens.scoring.verdicts.wording import counted, listed, shortened
from forelens.study import FORESIGHT_LAGS


def count(survey: Survey, scores: pd.DataFrame) -> dict[str, int]:
    """Plain phrases, each to its number, over both halves."""
    sites, traces = survey.sites, survey.traces
    questions = {question.id: question for question in survey.questions}
    grades = [
        is_correct(survey.vocabulary.text(t.ids[t.answer_start :], keep_special=False), question)
        for t in traces
        if t.answer_start is not None and (question := questions[t.question_id]).answer is not None
    ]
    with_target = len(np.unique(sites.targets(np.arange(len(sites)), FORESIGHT_LAGS).row))
    return {
        "questions": len(questions),
        "questions reported": len(survey.halves[REPORT].questions),
        "questions with no eligible position": len(questions) - len(sites.questions),
        "questions that borrowed donors": len(survey.pools.borrowers),
        "traces": len(traces),
        "traces graded": len(grades),
        "traces correct": sum(map(bool, grades)),
        "traces cut off": sum(trace.cut_off for trace in traces),
        "traces re-tokenised": sum(trace.retokenised for trace in traces),
        "traces with no eligible position": len(survey.unread_traces),
        "positions": len(sites),
        "positions with no target": len(sites) - with_target,
        "positions with no usable donor": with_target - _positions(scores, FORESIGHT),
        "positions too early for timing": with_target - _positions(scores, TIMING),
        "stored traces not used": survey.unused_traces,
        "stored readings not used": survey.unused_readings,
    }


def notes(survey: Survey, scores: pd.DataFrame, counts: Mapping[str, int]) -> list[str]:
    return [
        *_on_traces(survey, counts),
        *_on_kinds(survey),
        *_on_layers(survey, scores),
        "Digits are not foresight targets, since most tokenizers spell numbers digit by digit. "
        "The thinking experiment follows numeric answers.",
    ]


def _positions(scores: pd.DataFrame, measure: Measure) -> int:
    """How many positions a measure scored, which is the same for every readout."""
    rows = measure.rows(scores[(scores["lens"] == OUTPUT) & (scores["kind"] == ALL_KINDS)])
    return int(rows["positions"].sum())


def _on_traces(survey: Survey, counts: Mapping[str, int]) -> Iterator[str]:
    traces = counted(counts["traces"], "trace")
    if survey.manifest.model.reasoning != "native":
        yield (
            "This is prompted reasoning: the model has no thinking mode, so it was asked to work "
            "step by step, and its reply was read as the thought."
        )
    cut_off = counts["traces cut off"]
    yield (
        f"The token budget cut off {cut_off:,} of {traces} ({cut_off / counts['traces']:.0%})."
        + (" Those were read, but not graded." if cut_off else "")
    )
    if unread := survey.unread_traces:
        several = any(trace.sample for trace in survey.traces)
        names = [shortened(id_) + (f" (sample {n})" if several else "") for id_, n in unread]
        yield (
            f"In {len(unread):,} of {traces} the thought is too short to read, as a position "
            f"needs {survey.manifest.study.reach} tokens of it to follow. "
            f"By question id: {listed(names)}."
        )
    if retokenised := counts["traces re-tokenised"]:
        yield (
            f"{retokenised:,} of {traces} came as text and were re-tokenised, so their ids may "
            "not be those that the model wrote."
        )


def _on_kinds(survey: Survey) -> Iterator[str]:
    labels = survey.kind_labels
    if len(labels) > 1 and (borrowing := sorted({q.kind for q in survey.pools.borrowers})):
        yield (
            "These kinds have too few questions in a half, and borrowed donors from all kinds: "
            f"{listed([shortened(kind) for kind in borrowing])}."
        )
    if len(labels) > MOST_KINDS:
        label, pooled = Counter(labels.values()).most_common(1)[0]
        yield f'The {pooled:,} smallest of {len(labels):,} kinds are shown together as "{label}".'
    if ALL_KINDS in labels:
        yield f'The kind named "{ALL_KINDS}" is shown as "{labels[ALL_KINDS]}".'


def _on_layers(survey: Survey, scores: pd.DataFrame) -> Iterator[str]:
    manifest = survey.manifest
    shared, inner = shared_layers(manifest), set(range(manifest.model.blocks - 1))
    if not shared:
        yield "The lenses share no layer below the last block, so each chose among its own."
    elif any(len(inner.intersection(lens.layers)) > len(shared) for lens in manifest.lenses):
        partial = [shortened(lens.name) for lens in manifest.lenses if inner - set(lens.layers)]
        yield (
            f"Some layers are missing from {listed(partial)}, so every lens is judged at one of "
            f"those that all share: {listed(list(map(str, shared)))}. The others may do better at "
            "another layer; the chart by layer shows them all."
        )
    if not _positions(scores[scores["split"] == SELECT], FORESIGHT):
        yield (
            "The select half is too small to choose layers on. Where it gave no figure, the "
            "deepest competing layer stands in."
        )
