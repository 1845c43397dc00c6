from types import SimpleNamespace

import numpy as np
import pytest

import gate
from gate.engine.case import Case
from gate.engine.cases.filter import parse
from gate.engine.cases.generate import PlannedCase
from gate.engine.cases.vectors import VectorSeries
from gate.engine.testing.causes import Cause
from gate.engine.testing.diagnosis import Diagnosis
from gate.engine.testing.trial import PinnedFailure, Trial
from tests.support.inprocess import subject_of, trial
from tests.support.numpy_kernels import silu

pytestmark = pytest.mark.slow

SMALL = {"rows": gate.Limit(max=40), "cols": gate.Limit(max=300)}


def test_a_second_fault_is_reported_with_its_own_case_and_region():
    def kernel(case, x, out):
        silu(case, x, out)
        out[0, 0] += case.cols % 4 != 0
        if case.rows > 8 and case.cols % 4 == 0:
            raise ValueError("too many rows")

    result = trial(kernel, "silu", limits=SMALL)

    first, second = sorted((result, *result.further), key=lambda each: each.outcome == "crash")
    assert (first.failure.kind, first.failure.where) == ("wrong_value", "cols % 4 != 0")
    assert (second.failure.kind, second.failure.case.shape) == ("crash", {"rows": 9, "cols": 4})
    assert result.passed_cases
    assert all(case.rows <= 8 and case.cols % 4 == 0 for case in result.passed_cases)


def test_a_crash_that_needs_some_parameters_leaves_the_others_tested():
    def kernel(case, x, weight, out):
        if case.eps < 1e-3:
            raise ValueError("no device code")
        x = x.astype(float)
        out[:] = x / np.sqrt((x * x).mean(-1, keepdims=True) + case.eps) * weight

    result = trial(kernel, "rms_norm", limits=SMALL)

    assert result.failure.where == "eps in [1e-05, 1e-06]"
    assert len(result.passed_cases) > 10


def test_one_fault_is_reported_once():
    def kernel(case, x, out):
        silu(case, x, out)
        out[0, 0] += case.cols % 4 != 0

    assert trial(kernel, "silu", limits=SMALL).further == []


def test_a_kernel_that_is_wrong_everywhere_ends_early():
    result = trial(lambda case, x, out: out.fill(1e9), "silu", limits=SMALL)

    assert (result.further, result.failure.region) == ([], 'type == "F32"')
    assert result.cases < 20


def test_a_fault_with_no_diagnosed_region_gets_one_from_the_cases_that_failed():
    def kernel(case, x, out):
        silu(case, x, out)
        if np.abs(x).max() > 1000:
            out[:] = np.nan

    result = trial(kernel, "silu", limits=SMALL)

    region = parse(result.failure.region)
    assert region.holds(result.failure.case)
    assert not region.holds(Case("silu", "F32", {"rows": 40, "cols": 300}))


@pytest.mark.parametrize("later", [(), (30,)], ids=["alone", "with a later one"])
def test_a_region_that_was_not_diagnosed_holds_the_case_from_before_shrinking(monkeypatch, later):
    def kernel(case, x, out):
        silu(case, x, out)
        out[0, 0] += case.rows > 8

    monkeypatch.setattr("gate.engine.testing.trial.diagnose", lambda *_, **__: Diagnosis())  # out of time
    passing = [Case("silu", "F32", {"rows": rows, "cols": 4}, layout="offset") for rows in (1, 2, 3)]
    found = Case("silu", "F32", {"rows": 20, "cols": 7}, layout="strided")
    others = [Case("silu", "F32", {"rows": rows, "cols": 4}) for rows in later]
    planned = [PlannedCase(case) for case in (*passing, found, *others)]

    subject = subject_of(kernel, "silu", layouts=["contiguous", "strided", "offset"])
    failure = Trial(subject, shrink_s=60).run([], planned).result.failure

    assert (failure.case.shape, failure.case.layout) == ({"rows": 9, "cols": 1}, "contiguous")
    region = parse(failure.region)
    assert all(map(region.holds, [failure.case, found, *others]))
    assert not any(map(region.holds, passing))


@pytest.mark.parametrize(("dims", "fits"), [(4, True), (12, False)])
def test_a_region_too_long_to_read_back_is_left_out(dims, fits):
    names = [f"a_long_dimension_{index}" for index in range(dims)]
    smallest, found = (Case("custom", "F32", dict.fromkeys(names, size)) for size in (1, 7))
    reproducer = SimpleNamespace(vectors=[SimpleNamespace(case=smallest)])

    region = Cause(reproducer, Diagnosis(), found).region([])

    if fits:
        assert all(map(parse(region).holds, [smallest, found]))
    else:
        assert region == ""


def racing(calls):
    """Past the end of every odd row count, with a first value that depends on who wins."""

    def kernel(case, x, out):
        calls.append(case)
        silu(case, x, out)
        if case.rows % 2:
            np.lib.stride_tricks.as_strided(out[-1], (case.cols + 1,))[-1] = 1
            out[0, 0] = 1000 * (1 + len(calls) % 3)

    return kernel


def test_a_stray_write_that_races_still_gets_its_region():
    assert trial(racing([]), "silu").failure.where == "rows % 2 != 0"


@pytest.mark.parametrize(("saved_value", "outcome"), [(3000, "known_failure"), (-7000, "fail")])
def test_a_known_race_must_sometimes_give_the_output_that_was_saved(saved_value, outcome):
    subject = subject_of(racing([]), "silu")
    vector = subject.vectors.of(Case("silu", "F32", {"rows": 1, "cols": 4}))
    output = subject.attempt(vector).got
    output[0, 0] = saved_value
    known = PinnedFailure("a race", VectorSeries([vector]), "stray_write", output=output)
    even = PlannedCase(vector.case.resized(rows=2))

    assert Trial(subject, shrink_s=0, known=[known]).run([], [even]).result.outcome == outcome
