"""Every read position of a run, in flat arrays beside the text around it.

A **site** is one read position of one trace. Sites are ordered by question, sample and position.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from forelens.records import Question, Trace, TraceKey
from forelens.scoring.arrays import find, paired_keys
from forelens.scoring.words import Words

# Enough to spread the cost of each array operation, and few enough to stay in the cache.
BLOCK_SITES = 1024


class Span(NamedTuple):
    """Consecutive questions, and their sites."""

    questions: range
    sites: np.ndarray


class Targets(NamedTuple):
    """One entry for each target word of each site."""

    row: np.ndarray
    """Its site, as an index into those that were asked about."""
    word: np.ndarray


class Sites:
    def __init__(
        self,
        questions: Sequence[Question],
        traces: Sequence[Trace],
        positions: Mapping[TraceKey, Sequence[int]],
        words: Words,
    ) -> None:
        """Each of `questions` has a trace in `traces`, and each trace has some `positions`."""
        number = {question.id: index for index, question in enumerate(questions)}
        self.words = words
        self.questions = questions
        self.traces = sorted(traces, key=lambda trace: (number[trace.question_id], trace.sample))
        texts = [np.array(trace.ids, np.int32) for trace in self.traces]
        starts = np.cumsum([0, *map(len, texts)])
        self.tokens = np.concatenate([np.empty(0, np.int32), *texts])

        # These are indexed by site.
        read = [positions[trace.key] for trace in self.traces]
        self.trace = np.repeat(np.arange(len(read)), [len(each) for each in read])
        self.position = np.fromiter(chain.from_iterable(read), int)
        self.question = np.array([number[t.question_id] for t in self.traces], int)[self.trace]
        thought_start = np.array([trace.thought_start for trace in self.traces], int)
        self.offset = self.position - thought_start[self.trace]
        self._index = starts[self.trace] + self.position

        self._first_site = np.searchsorted(self.question, np.arange(len(questions) + 1))
        self._index_debuts(texts, starts)

    def __len__(self) -> int:
        return len(self.position)

    def span(self, questions: range) -> Span:
        first, stop = self._first_site[[questions.start, questions.stop]]
        return Span(questions, np.arange(first, stop))

    def blocks(self, span: Span) -> Iterator[Span]:
        """`span` in parts of whole questions. An empty span is one empty part."""
        cuts = np.unique(self.question[span.sites[::BLOCK_SITES]])[1:].tolist()
        for start, stop in pairwise([span.questions.start, *cuts, span.questions.stop]):
            yield self.span(range(start, stop))

    def future(self, sites: np.ndarray, lags: range) -> np.ndarray:
        """[site, lag]: the token x[t + lag]."""
        return self.tokens[self._ahead(sites, lags)]

    def targets(self, sites: np.ndarray, lags: range) -> Targets:
        """`Words.targets`, for many sites at once."""
        ahead = self._ahead(sites, lags)
        row, lag = np.nonzero(self._debut_seen_at[ahead] >= self.position[sites, None] + lags.start)
        return Targets(row, self.words.of_token[self.tokens[ahead[row, lag]]])

    def has_seen(self, sites: np.ndarray, words: np.ndarray, before_lag: int) -> np.ndarray:
        """Whether each word occurs in its site's x[0..t + before_lag - 1]."""
        found = find(self._trace_words, paired_keys(self.trace[sites], words))
        return (found >= 0) & (self._seen_at[found] < self.position[sites] + before_lag)

    def _ahead(self, sites: np.ndarray, lags: range) -> np.ndarray:
        return self._index[sites, None] + np.arange(lags.start, lags.stop)

    def _index_debuts(self, texts: Sequence[np.ndarray], starts: np.ndarray) -> None:
        # At the token that first writes a content word, where that word was first seen; else -1.
        self._debut_seen_at = np.full(len(self.tokens), -1, np.int32)
        keys, seen = [np.empty(0, np.int64)], [np.empty(0, np.int32)]
        for trace, text in enumerate(texts):
            word, seen_at, written_at = self.words.debuts(text)
            written = written_at < len(text)
            self._debut_seen_at[starts[trace] + written_at[written]] = seen_at[written]
            keys.append(paired_keys(np.array(trace), word))
            seen.append(seen_at.astype(np.int32))
        self._trace_words, self._seen_at = np.concatenate(keys), np.concatenate(seen)
