from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from gate.engine.case import SMOKE
from gate.engine.cases.generate import plan
from gate.engine.judging.kernel_under_test import Memory
from gate.engine.testing.trial import Trial
from gate.reference.precision import Precision
from tests.support.inprocess import check_subject, subject_of, trial
from tests.support.numpy_kernels import cut_to_f16, drops_partial_superblock, matmul, silu, to_f16, weights


@pytest.mark.slow
def test_a_dropped_partial_superblock_is_put_down_to_multiples_of_256(snapshot):
    failure = trial(drops_partial_superblock, "matmul", "Q4_0").failure

    assert failure.diagnosis == snapshot
    assert failure.where == "cols % 256 != 0"


@pytest.mark.slow
def test_a_tail_behind_a_whole_tile_is_matched_against_the_output(snapshot):
    def kernel(case, w, x, out):
        whole = case.cols if case.cols < 64 else case.cols // 64 * 64
        out[:] = x[:, :whole] @ weights(case, w)[:, :whole].T

    failure = trial(kernel, "matmul", "Q8_0").failure

    assert failure.diagnosis == snapshot
    assert failure.where == "cols % 64 != 0 and cols > 64"


@pytest.mark.slow
def test_only_when_is_not_claimed_if_other_cases_fail_too():
    def kernel(case, w, x, out):
        drops_partial_superblock(case, w, x, out)
        out += case.batch > 1

    failure = trial(kernel, "matmul", "Q4_0").failure

    assert failure.case.shape["cols"] == 32
    assert not failure.where


def test_a_fault_of_rare_values_is_not_blamed_on_the_shape(snapshot):
    def kernel(case, x, out):
        silu(case, x, out)
        out[(x > 1) & (x < 1.0002)] = 0

    failure = trial(kernel, "silu").failure

    assert failure.diagnosis == snapshot
    assert not failure.where


def test_rows_left_over_from_a_tile_are_named(snapshot):
    def kernel(case, x, out):
        whole = case.rows // 4 * 4
        silu(case, x[:whole], out[:whole])

    failure = trial(kernel, "silu").failure

    assert failure.diagnosis == snapshot
    assert (failure.cause, failure.where) == ("last rows", "rows % 4 != 0")


def test_truncation_is_recognised_in_a_conversion():
    def kernel(case, x, out):
        out[:] = cut_to_f16(x)

    assert trial(kernel, "convert", "F16").failure.cause == "f16 truncation"


def test_truncation_is_recognised_in_decoded_weights():
    def kernel(case, w, out):
        out[:] = cut_to_f16(weights(case, w))

    assert trial(kernel, "dequantize", "F32", operands="f16").failure.cause == "f16 truncation"


@pytest.mark.slow
def test_truncation_is_recognised_in_a_matmul():
    def kernel(case, w, x, out):
        out[:] = cut_to_f16(x).astype(np.float32) @ to_f16(weights(case, w)).T

    failure = trial(kernel, "matmul", "Q4_0", operands="f16").failure

    assert failure.cause == "f16 truncation"


def test_rounding_away_from_zero_is_not_mistaken_for_truncation():
    def kernel(case, x, out):
        out[:] = np.nextafter(cut_to_f16(x), np.copysign(np.inf, x).astype(np.float16))

    assert trial(kernel, "convert", "F16").failure.cause != "f16 truncation"


@pytest.mark.slow
def test_an_undeclared_precision_is_named():
    def kernel(case, w, x, out):
        out[:] = to_f16(x) @ to_f16(weights(case, w)).T

    assert trial(kernel, "matmul", "Q4_K").failure.cause == str(Precision(("f16",)))


@pytest.mark.slow
def test_a_constant_factor_is_named(snapshot):
    def kernel(case, w, x, out):
        matmul(case, w, x, out)
        out *= 1.02

    assert trial(kernel, "matmul", "Q4_0").failure.diagnosis == snapshot


@pytest.mark.slow
def test_a_running_sum_in_half_precision_is_not_put_down_to_a_factor():
    def narrow(x):
        return x.cumsum(-1)

    def cumsum(x):
        return x.astype(np.promote_types(x.dtype, np.float32)).cumsum(-1)

    declared = {"inputs": {"x": ["rows", "cols"]}, "dims": {"rows": 2, "cols": 4096}, "dtypes": "f16"}
    subject = check_subject(narrow, cumsum, **declared)
    for seed in range(6):
        planned = plan(subject.vectors.op, subject.vectors.fmt, SMOKE, seed)
        failure = Trial(subject, shrink_s=120, max_causes=1).run([], planned).result.failure

        assert not [line for line in failure.diagnosis if "times the right one" in line]


def test_a_read_past_the_end_is_told_from_wrong_arithmetic():
    def kernel(case, x, out):
        silu(case, x, out)
        out[-1, -1] += as_strided(x[-1], (case.cols + 1,))[-1] * 1e-3

    assert trial(kernel, "silu").failure.cause == "stray read"


@pytest.mark.slow
def test_an_ignored_stride_is_put_down_to_the_layout(snapshot):
    def kernel(case, x, out):
        silu(case, as_strided(x, x.shape, (4 * case.cols, 4)), out)

    failure = trial(kernel, "silu", layouts=["contiguous", "strided"]).failure

    assert failure.diagnosis == snapshot
    assert failure.where == 'layout == "strided" and rows > 1'


def test_a_race_is_said_to_differ_between_runs(snapshot):
    chance = np.random.default_rng(0)

    def kernel(case, x, out):
        silu(case, x, out)
        out[0, 0] += chance.random() < 0.3

    result = trial(kernel, "silu")

    assert result.outcome == "flaky"
    assert result.failure.diagnosis == snapshot


def test_every_run_of_a_failing_kernel_holds_its_memory():
    """Other workers count on that, and a diagnosis probes cases as large as the one that failed."""
    held, runs = [], []

    class Watched(Memory):
        @contextmanager
        def reserved(self, **sizes):
            held.append(sizes)
            yield False
            held.pop()

    def kernel(case, x, out):
        runs.append(len(held))
        silu(case, x, out)
        out[:, 33:] = 0

    subject = replace(subject_of(kernel, "silu"), memory=Watched())
    planned = plan(subject.vectors.op, subject.vectors.fmt, SMOKE, 0)

    result = Trial(subject, shrink_s=120).run([], planned).result

    assert result.failure.diagnosis
    assert set(runs) == {1}
