"""The foresight lift of one readout on a few thoughts in memory, as a fit needs to choose by."""

import math
from collections.abc import Sequence

import numpy as np

from forelens.records import REPORT, Question, Trace
from forelens.scoring.intervals import question_mean
from forelens.scoring.metrics import outcomes_at_lags
from forelens.scoring.positions import DonorGroups, ReadPositions, other_questions, read_positions
from forelens.scoring.readouts import Readout, Readouts, WordLists
from forelens.scoring.words import Words
from forelens.settings import FORESIGHT_LAGS, Study

_STUDY = Study(positions=8, horizons=[FORESIGHT_LAGS[-1]])


class HeldOutThoughts:
    """Read `texts` at `positions`, and pass the word lists to `lift`."""

    def __init__(self, traces: Sequence[Trace], words: Words) -> None:
        at = {trace.key: read_positions(trace, _STUDY) for trace in traces}
        traces = [trace for trace in traces if at[trace.key]]
        questions = {t.question_id: Question(t.question_id, "", t.kind) for t in traces}
        self._groups = DonorGroups([*questions.values()], dict.fromkeys(questions, REPORT), _STUDY)
        own_ids = {question_id: question_id for question_id in questions}
        self._read = ReadPositions(self._groups.questions, traces, at, words, own_ids)
        self.texts = [trace.ids for trace in self._read.traces]
        self.positions = [at[trace.key] for trace in self._read.traces]

    def lift(self, top_words: np.ndarray) -> float | None:
        """`top_words` is [position, rank]. None if no position has a target and a donor."""
        read, lists = self._read, WordLists(top_words.shape[1], len(self._read.words.of_token))
        numbers = lists.add(top_words)[:, None]
        readouts = Readouts([Readout("", None)], top_words[:, :1], numbers, lists)
        donors, everyone = (
            other_questions(read, self._groups),
            read.span(range(len(read.questions))),
        )
        (lift,) = question_mean(
            outcomes_at_lags(read, readouts, donors, everyone, FORESIGHT_LAGS).lift
        )
        return None if math.isnan(lift) else float(lift)
