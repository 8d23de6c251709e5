"""Where `resample` cuts a thought, and what the answers that are forced there say of it.

A **cut** is a number of the trace's tokens, after which the thought is closed or goes on afresh.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from string import ascii_uppercase

import numpy as np

from forelens.questions.commitment import words
from forelens.questions.grading import Grade, grade, grade_trace
from forelens.records import Question, Trace, Vocabulary
from forelens.scoring.following import TokenText

PARTS = 8
"""A thought is cut at the sentence ends that come nearest to dividing it into this many."""
ASKING = "The answer is **"
ANSWER_END = re.compile(r"\*\*|\n")

_SENTENCE_END = re.compile(
    # A list's "1." ends nothing, nor does an initial.
    r"(?<!^\d)(?<!^\d\d)(?<!\b[A-Z])[.!?][\"'”)*]*(?=\s)|[。！？]|[^\s:](?=[ *]*\n)(?<![:*])",
    re.MULTILINE,
)
# A sentence only repeats the question if more than this share of its words come from there.
COPIED = 0.75
# A thought may use these words without giving them as its answer.
_COMMON_ANSWER = re.compile(r"[A-Za-z]|yes|no|true|false", re.IGNORECASE)


def cuts_of(trace: Trace, vocabulary: Vocabulary) -> list[int]:
    """Before the thought, at some sentence ends, and after it."""
    start, end = trace.thought_start, trace.thought_end
    thought = TokenText(trace.ids[start:end], vocabulary)
    found = _SENTENCE_END.finditer(thought.text.rstrip()[:-1])
    ends = np.array([start + thought.tokens_before(each.end()) for each in found])
    marks = np.linspace(start, end, PARTS + 1)[1:-1] if len(ends) else ()
    return sorted({start, *(int(ends[np.abs(ends - mark).argmin()]) for mark in marks), end})


def why_not_cut(trace: Trace) -> str | None:
    """A phrase to count it by, if the trace has no finished thought."""
    if trace.answer_start is None:
        return "thoughts that never finished"
    return "empty thoughts" if trace.thought_end == trace.thought_start else None


@dataclass(frozen=True)
class CutThought:
    """A finished thought, with the answer that was forced at each of its cuts."""

    trace: Trace
    question: Question
    vocabulary: Vocabulary
    cuts: list[int]
    forced_ids: Sequence[Sequence[int]]

    @cached_property
    def shares(self) -> np.ndarray:
        """How much of the thought comes before each cut."""
        return np.array([self.share_at(cut) for cut in self.cuts])

    def share_at(self, cut: int) -> float:
        return (cut - self.cuts[0]) / (self.cuts[-1] - self.cuts[0])

    @cached_property
    def forced(self) -> list[str]:
        """Empty where the model gave nothing, or ran on past the limit."""
        return list(map(self._answer_in, self.forced_ids))

    @cached_property
    def correct(self) -> bool | None:
        return grade_trace(self.trace, self.question, self.vocabulary).correct

    @cached_property
    def forced_correct(self) -> list[bool | None]:
        return [_graded(text, self.question).correct for text in self.forced]

    @cached_property
    def final(self) -> Question | None:
        """The question, with the trace's own answer as its gold. None if the last cut gave another.

        A reply may put its answer in a long sentence, so a wrong one is taken in the last forced
        answer's words.
        """
        own = self.question
        if not self.correct:
            stated = _graded(self.forced[-1], own).stated if own.answer or own.choices else None
            own = replace(own, answer=stated or self.forced[-1].rstrip("."), aliases=())
        if not own.answer:
            return None
        agree = grade_trace(self.trace, own, self.vocabulary), _graded(self.forced[-1], own)
        return own if all(each.correct for each in agree) else None

    @cached_property
    def is_final(self) -> np.ndarray:
        """[cut]: whether the forced answer is the trace's own."""
        return np.array([bool(_graded(text, self._own).correct) for text in self.forced])

    @cached_property
    def decided_at(self) -> int:
        """The number of the first cut from which every forced answer is the final one."""
        return int(np.flatnonzero(~self.is_final).max(initial=-1)) + 1

    @cached_property
    def is_written(self) -> np.ndarray:
        """[cut]: whether the thought has stated its final answer by then."""
        own, ids, start = self._own, self.trace.ids, self.trace.thought_start
        forms = [each for each in (own.answer, *own.aliases) if each]
        prompt = TokenText(ids[:start], self.vocabulary)
        thought = TokenText(ids[start : self.cuts[-1]], self.vocabulary)
        if any(map(prompt.written_at, forms)) or _COMMON_ANSWER.fullmatch(forms[0]):
            places = _stated_at(own, thought)
        else:
            forms += [
                f.removesuffix("s") if f.endswith("s") else f"{f}s" for f in forms if f.islower()
            ]
            places = [at for form in forms for at in thought.written_at(form)]
        return np.array(self.cuts) - start > min(places, default=np.inf)

    @property
    def answer_text(self) -> str:
        """The final answer in words: for an option, its text."""
        own = self._own
        options = dict(zip(ascii_uppercase, own.choices, strict=False))
        return options.get(own.answer or "", own.answer or "")

    def reply_in(self, cut: int, output_ids: Sequence[int], answer_start: int) -> str | None:
        """A continuation's reply. None if it was cut off before it gave an answer."""
        ids = [*self.trace.ids[:cut], *output_ids][answer_start:]
        reply = self.vocabulary.text(ids, keep_special=False)
        return (
            reply if self._stopped(ids) or grade(reply, self._own, is_whole=False).stated else None
        )

    def reaches(self, reply: str, answer: str | None = None) -> bool:
        """Whether another reply gives the final answer, or else this forced `answer`."""
        stated = None if answer is None else _graded(answer, self._own).stated or answer
        wanted = self._own if stated is None else replace(self._own, answer=stated, aliases=())
        return bool(wanted.answer and grade(reply, wanted).correct)

    def nearest_cuts(self, shares: Iterable[float]) -> list[int]:
        """The numbers of the cuts that are nearest to these shares, the last cut aside."""
        return [int(np.abs(self.shares[:-1] - share).argmin()) for share in shares]

    def _answer_in(self, ids: Sequence[int]) -> str:
        answer, *after = ANSWER_END.split(self.vocabulary.text(ids, keep_special=False))
        return answer.strip() if after or self._stopped(ids) else ""

    def _stopped(self, ids: Sequence[int]) -> bool:
        return not self.vocabulary.special.isdisjoint(ids[-1:])

    @property
    def _own(self) -> Question:
        assert self.final is not None
        return self.final


def _graded(forced: str, question: Question) -> Grade:
    return grade(f"{ASKING}{forced}**", question) if forced else Grade()


def _stated_at(question: Question, thought: TokenText) -> list[int]:
    """The last token of each sentence that gives the answer, and is no copy of the question."""
    asked, places = set(words(question.text)), []
    ends = [each.end() for each in _SENTENCE_END.finditer(thought.text)]
    for start, end in pairwise([0, *ends, len(thought.text)]):
        sentence = thought.text[start:end].strip()
        is_copy = sum(word in asked for word in words(sentence)) > COPIED * len(words(sentence))
        if not is_copy and grade(sentence, question).correct:
            places.append(thought.tokens_before(end) - 1)
    return places
