from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from gate.engine.case import Case
from gate.engine.cases.vectors import VectorSeries
from gate.engine.judging.differential import blame
from gate.engine.testing.trial import PinnedFailure, Trial
from tests.support.inprocess import subject_of
from tests.support.numpy_kernels import silu

CASE = Case("silu", "F32", {"rows": 4, "cols": 64})


def adds(amount, columns=8):
    def damage(out):
        out[:, :columns] += amount

    return damage


def scales(factor):
    return lambda out: np.multiply(out, factor, out=out)


def races(seed, amount=1.0):
    random = np.random.default_rng(seed)
    return lambda out: np.add(out, amount * (random.random(out.shape) < 0.1), out=out, casting="unsafe")


def is_imprecise(seed):
    noise = np.random.default_rng(seed).uniform(-1e-3, 1e-3, (4, 64))
    return lambda out: np.add(out, noise, out=out, casting="unsafe")


def overruns(elements, then=lambda out: None):
    def damage(out):
        as_strided(out[-1, -1:], (1 + elements,), (out.itemsize,))[1:] = 0
        then(out)

    return damage


def spoils(where):
    return lambda out: out[where].fill(0)


def wins_at_times(seed):
    rng = np.random.default_rng(seed)

    def damage(out):
        out[1:, :2][rng.random(len(out) - 1) < 0.3] = 77

    return damage


def raises(error):
    def damage(out):
        raise error

    return damage


def subject_with(damage, **keywords):
    def kernel(case, x, out):
        silu(case, x, out)
        damage(out)

    return subject_of(kernel, "silu", **keywords)


def blamed(head, base):
    vectors = [head.vectors.of(CASE)]
    return blame(head, base, vectors, head.attempt_in_order(vectors))


@pytest.mark.parametrize(
    ("base", "head", "expected"),
    [
        pytest.param(adds(1), adds(1), "both", id="unchanged"),
        pytest.param(adds(1), adds(1.0001), "both", id="rounded otherwise"),
        pytest.param(adds(1), adds(1, columns=2), "both", id="fewer elements wrong"),
        pytest.param(adds(np.nan), adds(np.nan), "both", id="the same NaN"),
        pytest.param(is_imprecise(1), is_imprecise(2), "both", id="imprecise in another order"),
        pytest.param(races(1), races(2), "both", id="a race"),
        pytest.param(overruns(2), overruns(2), "both", id="the same overrun"),
        pytest.param(overruns(2), overruns(2, spoils(np.s_[1:, :2])), "differs", id="wrong within its reach"),
        pytest.param(overruns(2), overruns(2, spoils(np.s_[1:, :3])), "differs", id="wrong beyond its reach"),
        pytest.param(overruns(2), overruns(2, spoils(np.s_[0, :2])), "differs", id="wrong in the first row"),
        pytest.param(overruns(40), overruns(40, spoils(np.s_[1:, :2])), "differs", id="too long to excuse"),
        pytest.param(overruns(2, wins_at_times(1)), overruns(2, wins_at_times(2)), "both", id="racing"),
        pytest.param(overruns(2, then=adds(1)), adds(1), "both", id="only the overrun is fixed"),
        pytest.param(raises(IndexError("a")), raises(IndexError("a")), "both", id="the same exception"),
        pytest.param(adds(1), adds(0.5), "unclear", id="another value of like size"),
        pytest.param(adds(0), adds(1), "alone", id="a correct base"),
        pytest.param(adds(1), adds(12345), "differs", id="a far larger error"),
        pytest.param(adds(1), adds(1, columns=9), "differs", id="more elements wrong"),
        pytest.param(adds(1), adds(np.nan), "differs", id="NaN"),
        pytest.param(is_imprecise(1), scales(0), "differs", id="zeros for imprecise values"),
        pytest.param(races(1), races(2, 12345.0), "differs", id="a race that does far more harm"),
        pytest.param(adds(1), overruns(2, then=adds(1)), "differs", id="an overrun too"),
        pytest.param(overruns(2), overruns(2, then=adds(1)), "differs", id="wrong behind an old overrun"),
        pytest.param(overruns(2), overruns(200), "differs", id="a longer overrun"),
        pytest.param(adds(1), raises(IndexError("a")), "differs", id="a crash for a wrong value"),
        pytest.param(raises(IndexError("a")), raises(MemoryError("a")), "differs", id="another exception"),
    ],
)
def test_only_the_same_failure_is_shared_with_the_base(base, head, expected):
    assert blamed(subject_with(head), subject_with(base)) == expected


def outcome_with_a_pin(then, now):
    vector = now.vectors.of(CASE)
    known = PinnedFailure("overruns", VectorSeries([vector]), "stray_write", output=then.attempt(vector).got)
    return Trial(now, shrink_s=0, known=[known]).run([], []).result.outcome


def fills_rows_with_77(out):
    out[1:, :2] = 77


@pytest.mark.parametrize(
    ("elements", "then", "now", "outcome"),
    [
        pytest.param(2, adds(0), wins_at_times(1), "known_failure", id="it now wins its race at times"),
        pytest.param(
            2, fills_rows_with_77, spoils(np.s_[1:, :2]), "known_failure", id="it wrote another value"
        ),
        pytest.param(2, adds(0), spoils(np.s_[1:, :2]), "fail", id="always wrong within its reach"),
        pytest.param(2, fills_rows_with_77, spoils(np.s_[1:, :3]), "fail", id="wrong beyond its reach"),
        pytest.param(2, fills_rows_with_77, spoils(np.s_[0, :2]), "fail", id="wrong in the first row"),
        pytest.param(40, fills_rows_with_77, spoils(np.s_[1:, :2]), "fail", id="too long to excuse"),
    ],
)
def test_a_pinned_overrun_excuses_a_race_and_no_new_wrong_value(elements, then, now, outcome):
    assert outcome_with_a_pin(*(subject_with(overruns(elements, each)) for each in (then, now))) == outcome


def test_a_pinned_overrun_may_win_its_race_for_as_long_as_a_process_lasts():
    damage = [fills_rows_with_77]
    now = subject_with(overruns(2, lambda out: damage[-1](out)), on_restart=lambda: damage.append(adds(0)))

    assert outcome_with_a_pin(subject_with(overruns(2)), now) == "known_failure"


def test_a_race_that_one_process_keeps_losing_is_not_the_heads_fault():
    loses = cycle([True, True, False])
    now = [next(loses)]

    def then(out):
        if now[-1]:
            out[1:, :2] = 77

    head = subject_with(overruns(2, then), on_restart=lambda: now.append(next(loses)))

    assert blamed(head, subject_with(overruns(2))) == "both"


def test_stale_memory_that_differs_between_the_two_processes_is_not_the_heads_fault():
    def reading(left_behind):
        scratch = np.full(1, left_behind)
        return subject_with(lambda out: adds(scratch[0])(out), on_restart=lambda: scratch.fill(1))

    assert blamed(reading(12345.0), reading(2.0)) == "both"


def test_a_long_case_is_compared_in_every_row():
    def last_row_too(out):
        adds(1)(out)
        out[-1, -1] += 1

    head, base = subject_with(last_row_too), subject_with(adds(1))
    vectors = [head.vectors.of(replace(CASE, shape={"rows": 500, "cols": 64}))]

    assert blame(head, base, vectors, head.attempt_in_order(vectors)) == "differs"
