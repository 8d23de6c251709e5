"""A finished run, loaded and ready to be measured."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from forelens.errors import RunError
from forelens.names import REPORT, SELECT
from forelens.questions import split_halves
from forelens.runs.folder import RunFolder
from forelens.runs.manifest import Manifest
from forelens.runs.positions import read_positions
from forelens.scoring.material.donors import Pools, earlier_in_trace, other_questions
from forelens.scoring.material.kinds import kind_labels
from forelens.scoring.material.readouts import Readouts, load_readouts
from forelens.scoring.material.sites import Sites, Span
from forelens.scoring.measures import FORESIGHT, TIMING, Measure
from forelens.scoring.metrics.foresight import foresight_outcomes
from forelens.scoring.metrics.outcomes import Outcomes
from forelens.scoring.metrics.published import published_outcomes
from forelens.scoring.words import Words


class Survey:
    def __init__(self, folder: RunFolder, manifest: Manifest) -> None:
        study = manifest.study
        self.manifest = manifest
        self.questions = folder.read_questions()
        self.split = dict(sorted(split_halves(self.questions, study.seed).items()))
        self.kind_labels = kind_labels(self.questions)
        self.vocabulary = folder.read_vocabulary()
        stored = folder.read_traces()
        self.traces = list({t.key: t for t in stored if t.question_id in self.split}.values())
        self.unused_traces = len(stored) - len(self.traces)
        self._require_every_trace(folder)

        positions = {trace.key: read_positions(trace, study) for trace in self.traces}
        self.unread_traces = [key for key, read in positions.items() if not read]
        read = [trace for trace in self.traces if positions[trace.key]]
        read_ids = {trace.question_id for trace in read}
        self.pools = Pools([q for q in self.questions if q.id in read_ids], self.split, study)
        self.sites = Sites(self.pools.questions, read, positions, Words(self.vocabulary))
        self.halves = {half: self._span_of(half) for half in (SELECT, REPORT)}
        self.readouts, self.unused_readings = load_readouts(
            folder, manifest, self.sites, self.halves[SELECT]
        )
        self._other_questions = other_questions(self.sites, self.pools)
        self._earlier_in_trace = earlier_in_trace(self.sites)

    def every_layer(self, half: str, horizons: Sequence[int]) -> dict[Measure, Outcomes]:
        """Every measure of every readout. Donors are dropped block by block, to bound memory."""
        blocks = self._measure(half, horizons, self.readouts, self.readouts)
        return _joined((measure, outcomes.without_donors()) for measure, outcomes in blocks)

    def chosen_layers(
        self, chosen: Mapping[str, Readouts], horizons: Sequence[int]
    ) -> dict[Measure, Outcomes]:
        """Every measure of its family's readouts on the `report` half, ready to be paired."""
        return _joined(self._measure(REPORT, horizons, **chosen))

    def lag_window(self, readouts: Readouts, lags: range) -> Outcomes:
        """`foresight` over other lags, on the `report` half."""
        return Outcomes.concatenate(
            [
                foresight_outcomes(self.sites, readouts, self._other_questions, block, lags)
                for block in self.sites.blocks(self.halves[REPORT])
            ]
        )

    def kinds_in(self, half: str) -> np.ndarray:
        """[question]: the label of its kind."""
        questions = (self.sites.questions[number] for number in self.halves[half].questions)
        return np.array([self.kind_labels[question.kind] for question in questions], object)

    def ids_in(self, half: str) -> list[str]:
        return [self.sites.questions[number].id for number in self.halves[half].questions]

    def _measure(
        self, half: str, horizons: Sequence[int], published: Readouts, foresight: Readouts
    ) -> Iterator[tuple[Measure, Outcomes]]:
        sites, donors = self.sites, self._other_questions
        for block in sites.blocks(self.halves[half]):
            yield from published_outcomes(sites, published, donors, block, horizons).items()
            yield FORESIGHT, foresight_outcomes(sites, foresight, donors, block)
            yield TIMING, foresight_outcomes(sites, foresight, self._earlier_in_trace, block)

    def _span_of(self, half: str) -> Span:
        numbers = [n for n, q in enumerate(self.sites.questions) if self.split[q.id] == half]
        return self.sites.span(range(numbers[0], numbers[-1] + 1) if numbers else range(0))

    def _require_every_trace(self, folder: RunFolder) -> None:
        study = self.manifest.study
        if study.traces:
            # Imported traces come with whatever samples they have.
            missing = len(self.split.keys() - {trace.question_id for trace in self.traces})
        else:
            found = sum(trace.sample < study.samples for trace in self.traces)
            missing = len(self.split) * study.samples - found
        if missing or not self.traces:
            raise RunError(
                f"{folder.path} is unfinished: some of its traces are missing. "
                "Repeat its `forelens run` command to finish it."
            )


def _joined(blocks: Iterator[tuple[Measure, Outcomes]]) -> dict[Measure, Outcomes]:
    parts = defaultdict(list)
    for measure, outcomes in blocks:
        parts[measure].append(outcomes)
    return {measure: Outcomes.concatenate(parts.pop(measure)) for measure in list(parts)}
