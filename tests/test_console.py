import re
from types import SimpleNamespace

import numpy as np
import pytest

from forelens.console import progress_bar
from forelens.forecast import ThinkingForecast
from forelens.records import Written

SECONDS = {"s": 1, "min": 60, "h": 3600}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in ("console", "forecast"):
        monkeypatch.setattr(f"forelens.{module}.time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_a_log_starts_at_once_and_soon_says_how_long_it_will_take(clock, capsys):
    with progress_bar("Fitting", 6) as advance:
        assert capsys.readouterr().err == "Fitting 0/6\n"
        clock.now = 22
        advance(1 / 23)
        assert capsys.readouterr().err == "Fitting 0/6, about 50 min left\n"
        clock.now = 3000
        advance(6 - 1 / 23, "δ = 0.1")
    assert capsys.readouterr().err == "Fitting 6/6, δ = 0.1, took 50 min\n"


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("budget", [900, 4096])
def test_the_time_left_of_thinking_is_honest(clock, seed, budget):
    """A step costs the weights and a little for each row, as SmolLM3's does on two cores."""
    lengths = np.random.default_rng(seed).lognormal(6.2, 0.5, 48).astype(int).clip(max=budget)
    forecast, said = ThinkingForecast(48, budget, {}), []
    for step in range(1, lengths.max() + 1):
        running = np.flatnonzero(lengths >= step)
        clock.now += 0.09 + 0.007 * len(running)
        written = {str(n): Written((0,) * step, step == lengths[n]) for n in running}
        said.append((clock.now, 48 - len(running), *forecast.update(written)))
    assert said[1][2] == "96 tokens, 113 tokens/s"
    for moment, ended, _, left in said[1:-1]:
        times = [float(n) * SECONDS[unit] for n, unit in re.findall(r"([\d.]+) (s|min|h)\b", left)]
        if "if none ends early" in left:
            assert times[0] > clock.now - moment
        elif 8 <= ended <= 36:
            assert times[0] / 2 < clock.now - moment < 2 * times[-1]


def test_thoughts_that_were_taken_up_dont_count_towards_the_rate(clock):
    forecast = ThinkingForecast(1, 1000, {"a": (0,) * 900})
    for step in (1, 2, 3):
        clock.now += 1
        said = forecast.update({"a": Written((0,) * (900 + step), False)})
    assert said == ("3 tokens, 1.0 tokens/s", "2 min left if none ends early")
