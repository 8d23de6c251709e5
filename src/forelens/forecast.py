"""The rate of thinking and the time left, when nobody knows how long a thought will be.

Lengths are taken to be log-normal, and fitted to the thoughts that have ended and to those still
running. A batch's last few thoughts cost more for each token, so the time left is a range: from
today's cost of a token to today's cost of a step.
"""

import math
import time
from collections import deque
from collections.abc import Mapping

import numpy as np
from scipy.special import log_ndtr

from forelens.console import duration
from forelens.records import Written

RATE_SECONDS = 20
# Fewer ended thoughts than this say little about the length of the others.
LEAST_ENDED = 4
LEAST_SPREAD = 0.3
# The chance that the longest thought ends within the upper time.
SURE = 0.9


class ThinkingForecast:
    """Follows a batch of thoughts as they grow, to say how long they will take."""

    def __init__(self, thoughts: int, budget: int, begun: Mapping[str, tuple[int, ...]]) -> None:
        """`begun` has the thoughts that an earlier command left unfinished."""
        self._unended, self._budget = thoughts, budget
        self._begun = {key: len(ids) for key, ids in begun.items()}
        self._running: dict[str, int] = {}
        self._ended: set[str] = set()
        self._tokens = self._cut_off = 0
        self._moments = np.zeros(3)  # Of the log lengths of those that stopped by themselves.
        self._mean, self._spread = math.log(budget), 1.0
        self._started = time.monotonic()
        self._recent: deque[tuple[float, int]] = deque()

    def update(self, written: Mapping[str, Written]) -> tuple[str, str]:
        """Take in the thoughts that have grown, and give the rate and the time left in words."""
        for key, (ids, ended) in written.items():
            if key in self._ended:  # It was redone, after a worker's death.
                continue
            if ended:
                self._ended.add(key)
            self._tokens += max(0, len(ids) - self._running.pop(key, self._begun.get(key, 0)))
            self._unended -= ended
            if not ended:
                self._running[key] = len(ids)
            elif len(ids) < self._budget:
                self._moments += math.log(max(1, len(ids))) ** np.arange(3)
            else:
                self._cut_off += 1
        now = time.monotonic()
        if self._unended <= 0:
            return self._rate_note(self._tokens / max(now - self._started, 1e-3)), ""
        if written:
            self._recent.append((now, self._tokens))
        while len(self._recent) > 2 and now - self._recent[1][0] > RATE_SECONDS:
            self._recent.popleft()
        if len(self._recent) < 2 or self._tokens == self._recent[0][1]:
            return "", "reading the prompts"
        rate = (self._tokens - self._recent[0][1]) / max(now - self._recent[0][0], 1e-3)
        return self._rate_note(rate), self._time_left(rate)

    def _rate_note(self, rate: float) -> str:
        return f"{self._tokens:,} tokens, {rate:,.{int(rate < 20)}f} tokens/s"

    def _time_left(self, rate: float) -> str:
        lengths = np.array([*self._running.values()] or [0]).clip(min=1)
        waiting = max(0, self._unended - len(lengths))
        if self._moments[0] < LEAST_ENDED:
            allowed = (self._budget - lengths).sum() + waiting * self._budget
            return f"{duration(allowed / rate)} left if none ends early"
        self._fit(lengths)
        # [thought, step]: the chance that it is still running. The last row is one yet to begin.
        steps, starts = np.geomspace(1, self._budget, 48), np.append(lengths, 1)[:, None]
        alive = np.exp(self._log_survival(starts + steps) - self._log_survival(starts))
        alive *= starts + steps <= self._budget
        tokens = np.trapezoid(alive, steps)
        all_ended = (1 - alive[:-1]).prod(0) >= SURE
        last_steps = min(steps[all_ended.argmax()], self._budget - lengths.min())
        least = (waiting * tokens[-1] + tokens[:-1].sum()) / rate
        most = (waiting * tokens[-1] + len(lengths) * last_steps) / rate
        low, high = duration(least), duration(max(least, most))
        return f"about {low} left" if low == high else f"{low} to {high} left"

    def _log_survival(self, lengths: np.ndarray) -> np.ndarray:
        return log_ndtr((self._mean - np.log(lengths)) / self._spread)

    def _fit(self, running: np.ndarray) -> None:
        """Rounds of expectation-maximisation, which go on from the last fit."""
        lengths = np.append(running, self._budget)
        weights = np.append(np.ones(len(running)), self._cut_off)
        count = self._moments[0] + weights.sum()
        for _ in range(20):
            mean, spread, logs = self._mean, self._spread, np.log(lengths)
            density = -(((logs - mean) / spread) ** 2) / 2 - math.log(2 * math.pi) / 2
            beyond = spread * np.exp(density - self._log_survival(lengths))
            self._mean = (self._moments[1] + weights @ (mean + beyond)) / count
            squares = self._moments[2] + weights @ (mean**2 + spread**2 + beyond * (logs + mean))
            self._spread = math.sqrt(max(squares / count - self._mean**2, LEAST_SPREAD**2))
