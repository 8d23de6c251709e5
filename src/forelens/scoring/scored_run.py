"""A finished run, loaded into arrays and measured."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from forelens.errors import RunError
from forelens.questions.question_set import originals, split_halves
from forelens.records import ALL_KINDS, REPORT, SELECT, Question, Trace
from forelens.scoring.metrics import (
    METRICS,
    Measure,
    Outcomes,
    outcomes_at_lags,
)
from forelens.scoring.positions import (
    DonorGroups,
    ReadPositions,
    Span,
    read_positions,
)
from forelens.scoring.readouts import Depth, Readouts, load_readouts, stored_depth
from forelens.scoring.words import words_of
from forelens.store.folder import RunFolder
from forelens.store.resume import stored_keys
from forelens.store.tables import TRACE_KEY

MOST_KINDS = 20


class ScoredRun:
    """A run's questions, traces, read positions and readouts. An unfinished run is refused."""

    def __init__(self, folder: RunFolder, depth: Depth | None = None) -> None:
        """`depth` is by default the run's own. It is cut to what every stored reading has."""
        self.folder, self.manifest = folder, folder.read_manifest().finished_part
        manifest, study, asked = self.manifest, self.manifest.study, folder.read_questions()
        unfinished = set(manifest.unfinished.questions if manifest.unfinished else ())
        self.questions = [question for question in asked if question.id not in unfinished]
        halves = split_halves(asked, study.seed)
        self.split = {id_: halves[id_] for id_ in sorted(halves.keys() - unfinished)}
        self.originals = originals(self.questions)
        self.distinct_questions = [q for q in self.questions if self.originals[q.id] == q.id]
        self.kind_labels = kind_labels(self.distinct_questions)
        depth = depth or Depth(study.top_words)
        self.depth = depth if depth.from_tokens else stored_depth(folder, depth.words)
        self.vocabulary = folder.read_vocabulary()
        stored = folder.read_traces()
        self.traces = list({t.key: t for t in self._finished(stored)}.values())
        self.unused_traces = len(stored) - len(self.traces)
        self._require_every_trace()

        positions = {trace.key: read_positions(trace, study) for trace in self.traces}
        self.unread_traces = [key for key, read in positions.items() if not read]
        read = [trace for trace in self.traces if positions[trace.key]]
        read_ids = {self.originals[trace.question_id] for trace in read}
        self.donor_groups = DonorGroups(
            [q for q in self.questions if q.id in read_ids], self.split, study
        )
        self.positions = ReadPositions(
            self.donor_groups.questions, read, positions, words_of(self.vocabulary), self.originals
        )
        self.halves = {half: self._span_of(half) for half in (SELECT, REPORT)}
        self.readouts, self.unused_readings = load_readouts(
            folder, manifest, self.positions, self.halves[SELECT], self.depth
        )
        rules = {metric.donors for metric in METRICS.values()}
        self._donors = {rule: rule(self.positions, self.donor_groups) for rule in rules}

    @property
    def first_traces(self) -> dict[str, Trace]:
        """Each question's first sample, which is the one that experiments use."""
        return {trace.question_id: trace for trace in reversed(self.traces)}

    def every_layer(self, half: str, horizons: Sequence[int]) -> dict[Measure, Outcomes]:
        """Every measure of every readout. Donors are dropped block by block, to bound memory."""
        blocks = self._measure(half, horizons, lambda _: self.readouts)
        return _joined((measure, outcomes.without_donors()) for measure, outcomes in blocks)

    def at_chosen_layers(
        self, chosen: Mapping[str, Readouts], horizons: Sequence[int]
    ) -> dict[Measure, Outcomes]:
        """Every measure of its family's readouts on the `report` half, ready to be paired."""
        return _joined(self._measure(REPORT, horizons, chosen.__getitem__))

    def lag_window(self, metric: str, readouts: Readouts, lags: range) -> Outcomes:
        """`foresight` or `timing` over other lags, on the `report` half."""
        donors = self._donors[METRICS[metric].donors]
        return Outcomes.concatenate(
            [
                outcomes_at_lags(self.positions, readouts, donors, block, lags)
                for block in self.positions.blocks(self.halves[REPORT])
            ]
        )

    def kinds_in(self, half: str) -> np.ndarray:
        """[question]: the label of its kind."""
        questions = (self.positions.questions[number] for number in self.halves[half].questions)
        return np.array([self.kind_labels[question.kind] for question in questions], object)

    def ids_in(self, half: str) -> list[str]:
        return [self.positions.questions[number].id for number in self.halves[half].questions]

    def _measure(
        self, half: str, horizons: Sequence[int], readouts_of: Callable[[str], Readouts]
    ) -> Iterator[tuple[Measure, Outcomes]]:
        """Every metric, block by block. `readouts_of` gives a family's readouts."""
        alike = defaultdict(list)
        for name, metric in METRICS.items():
            alike[metric.outcomes, metric.family, metric.donors].append(name)
        for block in self.positions.blocks(self.halves[half]):
            for (outcomes, family, rule), names in alike.items():
                readouts, donors = readouts_of(family), self._donors[rule]
                yield from outcomes(
                    names, self.positions, readouts, donors, block, horizons
                ).items()

    def _span_of(self, half: str) -> Span:
        numbers = [n for n, q in enumerate(self.positions.questions) if self.split[q.id] == half]
        return self.positions.span(range(numbers[0], numbers[-1] + 1) if numbers else range(0))

    def _finished(self, stored: list[Trace]) -> list[Trace]:
        study, traces = self.manifest.study, [t for t in stored if t.question_id in self.split]
        if not study.traces:
            return [trace for trace in traces if trace.sample < study.samples]
        if self.manifest.unfinished is None:
            return traces
        read = stored_keys(self.folder.readings, TRACE_KEY)
        return [t for t in traces if t.key in read or not read_positions(t, study)]

    def _require_every_trace(self) -> None:
        study = self.manifest.study
        if study.traces:
            # Imported traces come with whatever samples they have.
            missing = len(self.split.keys() - {trace.question_id for trace in self.traces})
        else:
            missing = len(self.split) * study.samples - len(self.traces)
        if missing or not self.traces:
            raise RunError(
                f"{self.folder.path} is unfinished: some of its traces are missing. "
                "Repeat its `forelens run` command to finish it."
            )


def _joined(blocks: Iterator[tuple[Measure, Outcomes]]) -> dict[Measure, Outcomes]:
    parts = defaultdict(list)
    for measure, outcomes in blocks:
        parts[measure].append(outcomes)
    return {measure: Outcomes.concatenate(parts.pop(measure)) for measure in list(parts)}


def kind_labels(questions: Sequence[Question]) -> dict[str, str]:
    """Each kind's label, largest first. Past `MOST_KINDS` labels, the smallest kinds share one."""
    sizes = Counter(question.kind for question in questions)
    kinds = sorted(sizes, key=lambda kind: (-sizes[kind], kind))
    named = kinds if len(kinds) <= MOST_KINDS else kinds[: MOST_KINDS - 1]
    labels = dict.fromkeys(kinds, _unlike("other kinds", sizes))
    labels |= {kind: _unlike(kind, sizes) if kind == ALL_KINDS else kind for kind in named}
    return labels


def _unlike(label: str, taken: Collection[str]) -> str:
    while label in taken:
        label += " (kind)"
    return label
