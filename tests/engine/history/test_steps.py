import random
from datetime import timedelta

import pytest

from gate.engine.history.status import CodeVersion
from gate.engine.history.steps import lines_of, steps_in
from gate.engine.history.trends import Trend, TrendPoint
from tests.support.records import START


def point(rank, value, driver="old", **fields):
    at = START + timedelta(days=rank)
    code = CodeVersion(label=str(rank), commit=None, line="", made_at=at, rank=rank, depth=rank)
    return TrendPoint(code=code, run_at=at, driver=driver, value=value, **fields)


def steps(points, better="lower"):
    return [(step.after.code.rank, step.is_slower, step.cause) for step in steps_in(points, better)]


def noisy(values, *, seed=0, noise=0.005):
    rng = random.Random(seed)
    return [point(rank, value * rng.gauss(1, noise)) for rank, value in enumerate(values)]


def test_each_step_is_marked_once_at_its_commit():
    points = noisy([100] * 8 + [106] * 8 + [90] * 2)

    assert steps(points) == [(8, True, "commit"), (16, False, "commit")]
    assert steps(points, "higher") == [(8, False, "commit"), (16, True, "commit")]


@pytest.mark.parametrize("values", [[100] * 5 + [130] + [100] * 5, [100 * 1.008**n for n in range(30)]])
def test_a_spike_and_a_slope_are_no_steps(values):
    assert steps(noisy(values, noise=0.001)) == []


@pytest.mark.parametrize("noise", [0.003, 0.03])
def test_noise_is_rarely_taken_for_a_step(noise):
    assert sum(bool(steps(noisy([100] * 60, seed=seed, noise=noise))) for seed in range(100)) <= 1


@pytest.mark.parametrize(
    ("first", "verdict", "cause"),
    [(3, None, "stack"), (4, None, "both"), (4, "same", "stack"), (6, "same", "both")],
)
def test_a_driver_is_blamed_alone_only_if_the_commits_are_cleared(first, verdict, cause):
    before = [point(rank, 100) for rank in range(4)]
    after = [point(rank, 110, "new", verdict=verdict) for rank in range(first, first + 3)]

    assert steps(before + after) == [(first, True, cause)]


def test_a_new_driver_continues_a_line_and_one_beside_it_has_its_own():
    readings = [point(0, 1), point(0, 1, "beside"), point(1, 1), point(2, 1, "new"), point(3, 1, "beside")]
    scope = {"bundled": False, "project": "", "backend": "cuda", "source": "measured"}
    trend = Trend(**scope, name="a", unit="s", better="lower", readings=readings)

    assert [[one.driver for one in line] for line in lines_of(trend)] == [
        ["old", "old", "new"],
        ["beside"] * 2,
    ]
