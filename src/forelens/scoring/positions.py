"""The read positions of a run: which they are, the text around each, and its donors.

A position's **donors** are the positions whose readouts are scored in its place, to make its floor.
Questions stand in a seeded ring, and each takes the next `DONORS` of them, so that every question
gives as often as it takes. A table of donors is [position, donor]: a position's index, or -1.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from forelens.records import Question, Trace, TraceKey
from forelens.scoring.words import Words
from forelens.seeds import digest, stream
from forelens.settings import FIRST_POSITION, FORESIGHT_LAGS, Study

# Enough to spread the cost of each array operation, and few enough to stay in the cache.
BLOCK_POSITIONS = 1024

DONORS = 16
# Fewer would leave a question under three donors, too few to tell their variance.
LEAST_GROUP = 4
# A readout this much earlier looks ahead no further than the present position.
TIMING_GAP = FORESIGHT_LAGS[-1]


def eligible_positions(trace: Trace, reach: int) -> range:
    """The positions in the thought that have `reach` more tokens of it after them."""
    return range(max(trace.thought_start, FIRST_POSITION), trace.thought_end - reach)


def read_positions(trace: Trace, study: Study) -> list[int]:
    """One seeded draw from each of `study.positions` equal stretches of the eligible positions."""
    eligible = eligible_positions(trace, study.reach)
    assert study.positions is not None, "see Study.with_positions"
    if study.positions == "all" or len(eligible) <= study.positions:
        return list(eligible)
    edges = [len(eligible) * stretch // study.positions for stretch in range(study.positions + 1)]
    offsets = stream("positions", study.seed, *trace.key).integers(edges[:-1], edges[1:])
    return [eligible[offset] for offset in offsets]


class Span(NamedTuple):
    """Consecutive questions, and their positions."""

    questions: range
    indices: np.ndarray
    """Into `ReadPositions`."""


class Targets(NamedTuple):
    """One entry for each target word of each position."""

    row: np.ndarray
    """Its position, as an index into those that were asked about."""
    word: np.ndarray


class ReadPositions:
    """Every read position of a run, in flat arrays, ordered by question, sample and position."""

    def __init__(
        self,
        questions: Sequence[Question],
        traces: Sequence[Trace],
        positions: Mapping[TraceKey, Sequence[int]],
        words: Words,
        originals: Mapping[str, str],
    ) -> None:
        """Each of `questions` has a trace in `traces`, and each trace has some `positions`.

        A trace belongs to the question that `originals` gives for its own.
        """
        places = {question.id: index for index, question in enumerate(questions)}
        number = {trace.question_id: places[originals[trace.question_id]] for trace in traces}
        self.words = words
        self.questions = questions
        self.traces = sorted(traces, key=lambda trace: (number[trace.question_id], trace.key))
        texts = [np.array(trace.ids, np.int32) for trace in self.traces]
        starts = np.cumsum([0, *map(len, texts)])
        self.tokens = np.concatenate([np.empty(0, np.int32), *texts])

        # These are indexed by position.
        read = [positions[trace.key] for trace in self.traces]
        self.trace = np.repeat(np.arange(len(read)), [len(each) for each in read])
        self.position = np.fromiter(chain.from_iterable(read), int)
        self.question = np.array([number[t.question_id] for t in self.traces], int)[self.trace]
        thought_start = np.array([trace.thought_start for trace in self.traces], int)
        self.offset = self.position - thought_start[self.trace]
        self._index = starts[self.trace] + self.position

        self._first_index = np.searchsorted(self.question, np.arange(len(questions) + 1))
        self._index_first_occurrences(texts, starts)

    def __len__(self) -> int:
        return len(self.position)

    def span(self, questions: range) -> Span:
        first, stop = self._first_index[[questions.start, questions.stop]]
        return Span(questions, np.arange(first, stop))

    def blocks(self, span: Span) -> Iterator[Span]:
        """`span` in parts of whole questions. An empty span is one empty part."""
        cuts = np.unique(self.question[span.indices[::BLOCK_POSITIONS]])[1:].tolist()
        for start, stop in pairwise([span.questions.start, *cuts, span.questions.stop]):
            yield self.span(range(start, stop))

    def future(self, indices: np.ndarray, lags: range) -> np.ndarray:
        """[position, lag]: the token x[t + lag]."""
        return self.tokens[self._ahead(indices, lags)]

    def targets(self, indices: np.ndarray, lags: range) -> Targets:
        """`Words.targets`, for many positions at once."""
        ahead = self._ahead(indices, lags)
        row, lag = np.nonzero(
            self._first_seen_at[ahead] >= self.position[indices, None] + lags.start
        )
        return Targets(row, self.words.of_token[self.tokens[ahead[row, lag]]])

    def has_seen(self, indices: np.ndarray, words: np.ndarray, before_lag: int) -> np.ndarray:
        """Whether its position's x[0..t + before_lag - 1] has seen each word."""
        found = find(self._trace_words, paired_keys(self.trace[indices], words))
        return (found >= 0) & (self._seen_at[found] < self.position[indices] + before_lag)

    def _ahead(self, indices: np.ndarray, lags: range) -> np.ndarray:
        return self._index[indices, None] + np.arange(lags.start, lags.stop)

    def _index_first_occurrences(self, texts: Sequence[np.ndarray], starts: np.ndarray) -> None:
        # At the token that first writes a content word, where that word was first seen; else -1.
        self._first_seen_at = np.full(len(self.tokens), -1, np.int32)
        keys, seen = [np.empty(0, np.int64)], [np.empty(0, np.int32)]
        for trace, text in enumerate(texts):
            word, seen_at, written_at = self.words.first_occurrences(text)
            written = written_at < len(text)
            self._first_seen_at[starts[trace] + written_at[written]] = seen_at[written]
            keys.append(paired_keys(np.array(trace), word))
            seen.append(seen_at.astype(np.int32))
        self._trace_words, self._seen_at = np.concatenate(keys), np.concatenate(seen)


class DonorGroups:
    """Which questions are whose donors: those of its half, and of its kind if there are enough."""

    def __init__(self, questions: Sequence[Question], split: Mapping[str, str], study: Study):
        sizes = Counter((split[question.id], question.kind) for question in questions)
        by_kind = study.donors == "kind"
        rings: dict[tuple[str, ...], list[str]] = defaultdict(list)
        group_of: dict[str, tuple[str, ...]] = {}
        shuffled = sorted(questions, key=lambda question: digest("donors", study.seed, question.id))
        for question in shuffled:
            half = split[question.id]
            rings[half,].append(question.id)
            rings[half, question.kind].append(question.id)
            own_kind = by_kind and sizes[half, question.kind] >= LEAST_GROUP
            group_of[question.id] = (half, question.kind) if own_kind else (half,)

        self.questions = sorted(shuffled, key=lambda question: group_of[question.id])
        """The questions, half by half, with each near its donors."""
        self.borrowers = [q for q in self.questions if by_kind and len(group_of[q.id]) == 1]
        """The questions whose kind is too small to give them donors."""
        self.donors_of: dict[str, list[str]] = {}
        for group, ring in rings.items():
            steps = range(1, min(DONORS + 1, len(ring)))
            for place, question_id in enumerate(ring):
                if group_of[question_id] == group:
                    self.donors_of[question_id] = [ring[(place + s) % len(ring)] for s in steps]


def other_questions(positions: ReadPositions, groups: DonorGroups) -> np.ndarray:
    """Donors from other questions, each as near as it has to the same offset into its thought.

    Ties go to the earlier offset, and then to the earlier sample.
    """
    number = {question.id: index for index, question in enumerate(positions.questions)}
    donor_questions = np.full((len(number), DONORS), -1)
    for question_id, donors in groups.donors_of.items():
        donor_questions[number[question_id], : len(donors)] = [number[donor] for donor in donors]

    keys, index_of_key = np.unique(
        paired_keys(positions.question, positions.offset), return_index=True
    )
    table = np.empty((len(positions), DONORS), np.int32)
    for slot in range(DONORS):
        giver = donor_questions[positions.question, slot]
        wanted = paired_keys(giver, positions.offset)
        # Another question's keys are further away than any of the donor's own.
        after = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        before = (after - 1).clip(min=0)
        earlier = np.abs(keys[before] - wanted) <= np.abs(keys[after] - wanted)
        table[:, slot] = np.where(giver >= 0, index_of_key[np.where(earlier, before, after)], -1)
    return table


def earlier_in_trace(positions: ReadPositions, _: DonorGroups) -> np.ndarray:
    """Donors from the same trace: the latest that are at least `TIMING_GAP` tokens earlier."""
    keys = paired_keys(positions.trace, positions.position)
    stop = np.searchsorted(keys, keys - TIMING_GAP, side="right")
    table = stop[:, None] - np.arange(1, DONORS + 1)
    first_of_trace = np.searchsorted(positions.trace, positions.trace)
    return np.where(table >= first_of_trace[:, None], table, -1).astype(np.int32)


def paired_keys(major: np.ndarray, minor: np.ndarray) -> np.ndarray:
    """One int64 for each pair of non-negative int32s, which sorts as the pairs do."""
    return major.astype(np.int64) << 32 | minor


def find(sorted_keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The index of each wanted key, or -1 if it is absent."""
    if not len(sorted_keys):
        return np.full(wanted.shape, -1)
    index = np.searchsorted(sorted_keys, wanted).clip(max=len(sorted_keys) - 1)
    return np.where(sorted_keys[index] == wanted, index, -1)
