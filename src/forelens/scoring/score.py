"""Score a finished run: measure every layer, choose layers, judge, and count what was left out."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from zlib import crc32

import numpy as np
import pandas as pd

from forelens.errors import SettingsError
from forelens.questions.grading import grade_trace
from forelens.records import ALL_KINDS, OUTPUT, REPORT, SELECT
from forelens.scoring.conclusions import study_conclusions
from forelens.scoring.metrics import (
    FAMILIES,
    FORESIGHT,
    RAW_AT_24,
    RECALL_METRICS,
    TIMING,
    Measure,
    margins,
)
from forelens.scoring.scorecard import Scorecard
from forelens.scoring.scored_run import MOST_KINDS, ScoredRun
from forelens.scoring.summary import (
    ChosenLayers,
    agreement_table,
    choose_layers,
    chosen_readouts,
    comparison_table,
    is_chosen,
    lag_table,
    question_table,
    score_table,
)
from forelens.scoring.verdicts import Evidence
from forelens.seeds import digest
from forelens.settings import FORESIGHT_LAGS, TOP_WORDS, ScoringSettings, Study
from forelens.wording import counted, listed, shortened

LAG_WINDOWS = (range(1, 2), range(2, 4), range(4, 9), range(9, 17), range(17, 25), range(25, 49))


def score_run(run: ScoredRun, study: Study | None = None) -> Scorecard:
    """A run's scorecard, without its experiments. `study` may give other horizons and margins."""
    manifest = run.manifest
    study = _rescored(manifest.study, study or manifest.study)
    scores, layers = _score_every_layer(run, study)

    chosen = {
        family: run.readouts.only(chosen_readouts(run.readouts.names, layers, family))
        for family in FAMILIES
    }
    reported = run.at_chosen_layers(chosen, study.horizons)
    comparisons = comparison_table(reported, chosen, manifest)
    agreement = agreement_table(
        run.positions, run.halves[REPORT], chosen["published"], chosen["foresight"]
    )
    windows = [lags for lags in LAG_WINDOWS if lags[-1] <= manifest.study.reach]
    lags, timing = (
        lag_table(chosen[m].names, {each: run.lag_window(m, chosen[m], each) for each in windows})
        for m in (FORESIGHT.metric, TIMING.metric)
    )

    counts = run_counts(run, scores)
    evidence = Evidence(manifest, study, scores, comparisons, agreement)
    return Scorecard(
        scores=scores,
        comparisons=comparisons,
        lags=lags.join(timing[["layer", "lift", "low", "high"]].add_prefix("timing_")),
        agreement=agreement,
        by_question=question_table(run, reported, chosen),
        split=run.split,
        chosen_layers=layers,
        verdicts=evidence.verdicts(),
        conclusions=study_conclusions(evidence),
        counts=counts,
        unread_traces=run.unread_traces,
        notes=run_notes(run, scores, counts),
        question_digests={q.id: digest(q.history, q.text) for q in run.questions},
        margins=margins(study),
        depth=run.depth,
        reading_digests=_reading_digests(run),
    )


def _reading_digests(run: ScoredRun) -> dict[str, str]:
    manifest = run.manifest
    thoughts = sorted(crc32(np.array(trace.ids, np.int32).tobytes()) for trace in run.traces)
    shared = digest(manifest.model.fingerprint, thoughts)
    # Devices round a signature differently.
    lenses = {lens.name: np.round(lens.signature, 1).tolist() for lens in manifest.lenses}
    texts = {text: lenses[lens] for lens, text in manifest.text_baselines.items()}
    return {name: digest(shared, each) for name, each in (lenses | texts | {OUTPUT: None}).items()}


def _rescored(stored: Study, wanted: Study) -> Study:
    """The stored study, with the settings that can change without reading again."""
    if wanted.reach > stored.reach:
        raise SettingsError(
            f"This run's positions have {stored.reach} tokens of thought after them, too few for "
            f"a horizon of {wanted.reach}. Use horizons up to {stored.reach}, or start a new run."
        )
    return replace(
        stored, **{name: getattr(wanted, name) for name in ScoringSettings.__annotations__}
    )


def _score_every_layer(run: ScoredRun, study: Study) -> tuple[pd.DataFrame, ChosenLayers]:
    # Layers are chosen at one horizon, whether or not the study shows it.
    horizons = sorted({*study.horizons, RAW_AT_24.horizon})
    scores = pd.concat(
        score_table(run, half, run.every_layer(half, horizons)) for half in run.halves
    )
    layers = choose_layers(run.manifest, scores)
    shown = scores["horizon"].isin(study.horizons) | ~scores["metric"].isin(RECALL_METRICS)
    scores = scores[shown].reset_index(drop=True)
    return scores.assign(chosen=is_chosen(scores, layers)), layers


def run_counts(run: ScoredRun, scores: pd.DataFrame) -> dict[str, int]:
    """What the run held, and what was left out, over both halves. The keys are stored."""
    positions, traces = run.positions, run.traces
    questions = {question.id: question for question in run.questions}
    answered = [t for t in traces if t.answer_start is not None and questions[t.question_id].answer]
    grades = [grade_trace(t, questions[t.question_id], run.vocabulary).correct for t in answered]
    blocks = positions.blocks(positions.span(range(len(positions.questions))))
    with_target = sum(len(set(positions.targets(b.indices, FORESIGHT_LAGS).row)) for b in blocks)
    return {
        "questions": len(run.distinct_questions),
        "repeated questions, taken as samples": len(questions) - len(run.distinct_questions),
        "questions reported": len(run.halves[REPORT].questions),
        "questions with no eligible position": len(run.distinct_questions)
        - len(positions.questions),
        "questions that borrowed donors": len(run.donor_groups.borrowers),
        "traces": len(traces),
        "traces graded": len(grades) - grades.count(None),
        "traces correct": sum(map(bool, grades)),
        "replies that commit to no single answer, and are not graded": grades.count(None),
        "traces cut off": sum(trace.cut_off for trace in traces),
        "traces re-tokenised": sum(trace.retokenised for trace in traces),
        "traces with no eligible position": len(run.unread_traces),
        "positions": len(positions),
        "positions with no target": len(positions) - with_target,
        "positions with no usable donor": with_target - _positions(scores, FORESIGHT),
        "positions too early for timing": with_target - _positions(scores, TIMING),
        "stored traces not used": run.unused_traces,
        "stored readings not used": run.unused_readings,
    }


def run_notes(run: ScoredRun, scores: pd.DataFrame, counts: Mapping[str, int]) -> list[str]:
    return [
        *_on_storage(run),
        *_on_traces(run, counts),
        *_on_kinds(run),
        *_on_layers(run, scores),
        "Digits are not foresight targets, since most tokenizers spell numbers digit by digit. "
        "The thinking experiment follows numeric answers.",
    ]


def _positions(scores: pd.DataFrame, measure: Measure) -> int:
    """How many positions a measure scored, which is the same for every readout."""
    rows = measure.rows(scores[(scores["lens"] == OUTPUT) & (scores["kind"] == ALL_KINDS)])
    return int(rows["positions"].sum())


def _on_storage(run: ScoredRun) -> Iterator[str]:
    if run.manifest.unfinished is not None:
        yield (
            "More was asked of this run after it had finished, and that is left out. Repeat that "
            "`forelens run` command to finish it."
        )
    if run.depth.from_tokens:
        yield (
            f"This run was read before word lists were stored, so it is scored on the "
            f"{run.depth.phrase}. Repeat its `forelens run` command to add lists of {TOP_WORDS}."
        )


def _on_traces(run: ScoredRun, counts: Mapping[str, int]) -> Iterator[str]:
    traces = counted(counts["traces"], "trace")
    if run.manifest.model.reasoning != "native":
        yield (
            "This is prompted reasoning: the model has no thinking mode, so it was asked to work "
            "step by step, and its reply was read as the thought."
        )
    cut_off = counts["traces cut off"]
    yield (
        f"The token budget cut off {cut_off:,} of {traces} ({cut_off / counts['traces']:.0%})."
        + (" Those were read, but not graded." if cut_off else "")
    )
    if unread := run.unread_traces:
        several = any(trace.sample for trace in run.traces)
        names = [shortened(id_) + (f" (sample {n})" if several else "") for id_, n in unread]
        yield (
            f"In {len(unread):,} of {traces} the thought is too short to read, as a position "
            f"needs {run.manifest.study.reach} tokens of it to follow. "
            f"By question id: {listed(names)}."
        )
    if retokenised := counts["traces re-tokenised"]:
        yield (
            f"{retokenised:,} of {traces} came as text and were re-tokenised, so their ids may "
            "not be those that the model wrote."
        )


def _on_kinds(run: ScoredRun) -> Iterator[str]:
    labels = run.kind_labels
    if len(labels) > 1 and (borrowing := sorted({q.kind for q in run.donor_groups.borrowers})):
        yield (
            "These kinds have too few questions in a half, and borrowed donors from all kinds: "
            f"{listed([shortened(kind) for kind in borrowing])}."
        )
    if len(labels) > MOST_KINDS:
        label, pooled = Counter(labels.values()).most_common(1)[0]
        yield f'The {pooled:,} smallest of {len(labels):,} kinds are shown together as "{label}".'
    if ALL_KINDS in labels:
        yield f'The kind named "{ALL_KINDS}" is shown as "{labels[ALL_KINDS]}".'


def _on_layers(run: ScoredRun, scores: pd.DataFrame) -> Iterator[str]:
    for lens in run.manifest.lenses:
        if lens.held_out_layer is not None:
            yield (
                f"The lens {shortened(lens.name)} was trained on questions of the select half, so "
                "its layer was chosen on thoughts that were held out of its training."
            )
    if not _positions(scores[scores["split"] == SELECT], FORESIGHT):
        yield (
            "The select half is too small to choose layers on. Where it gave no figure, the "
            "deepest competing layer stands in."
        )
