import itertools
from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import gate
from gate.engine.case import SMOKE, Case
from gate.engine.cases.generate import PlannedCase, plan
from gate.engine.judging.kernel_under_test import Fault, SlowCompile
from gate.engine.testing import reproduce
from gate.engine.testing.trial import Trial
from tests.support.inprocess import subject_of, trial
from tests.support.numpy_kernels import drops_partial_superblock, matmul, silu, to_f16, weights


@pytest.mark.slow
def test_a_correct_kernel_passes_on_many_cases():
    result = trial(matmul, "matmul", "Q4_0", layouts=["contiguous", "strided", "offset"])

    assert (result.outcome, result.reason) == ("pass", None)
    assert result.cases > 150


@pytest.mark.slow
def test_being_more_accurate_than_declared_passes():
    assert trial(matmul, "matmul", "Q4_K", operands=["int8", "f16"], accumulate="f16").outcome == "pass"


@pytest.mark.slow
def test_a_failure_shrinks_to_the_smallest_shape():
    def kernel(case, w, x, out):
        matmul(case, w, x, out)
        out[-1, -1] += case.rows >= 11 and case.batch >= 3 and case.cols > 256 and case.cols % 256 != 0

    failure = trial(kernel, "matmul", "Q4_0").failure

    assert failure.case.shape == {"rows": 11, "cols": 288, "batch": 3}
    assert failure.shrunk
    assert failure.repeated == failure.reruns == 5


@pytest.mark.slow
def test_a_failure_that_stays_huge_is_rerun_less_often(monkeypatch):
    monkeypatch.setattr(reproduce, "HUGE_BYTES", 1 << 16)

    def reruns(least_rows):
        def kernel(case, x, out):
            silu(case, x, out)
            out[-1, -1] += case.rows >= least_rows

        case = Case("silu", "F32", {"rows": 30_000, "cols": 2})
        failure = Trial(subject_of(kernel, "silu"), shrink_s=60).run([], [PlannedCase(case)]).result.failure
        return failure.repeated, failure.reruns

    assert (reruns(20_000), reruns(3)) == ((2, 2), (5, 5))


@pytest.mark.slow
def test_shrinking_stays_within_the_declared_limits():
    limits = {"cols": gate.Limit(min=300, multiple_of=64), "batch": gate.Limit(min=2, max=4)}

    failure = trial(drops_partial_superblock, "matmul", "Q4_0", limits=limits).failure

    assert failure.case.shape == {"rows": 1, "cols": 320, "batch": 2}


@pytest.mark.slow
def test_a_kernel_sees_only_the_sizes_layouts_and_parameters_that_it_declares():
    seen = []

    def kernel(case, x, weight, out):
        seen.append((case.cols % 4, case.rows <= 7, x.flags.c_contiguous, x.ctypes.data % 16, case.eps))
        out[:] = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + case.eps) * weight

    limits = {"cols": gate.Limit(multiple_of=4), "rows": gate.Limit(max=7)}

    assert trial(kernel, "rms_norm", limits=limits, params={"eps": 1e-3}).outcome == "pass"
    assert set(seen) == {(0, True, True, 0, 1e-3)}


def beyond(array, elements):
    return as_strided(array[-1, -1:], (2,), (elements * array.itemsize,))


DAMAGE = {
    "just past out": (lambda x, out: beyond(out, 1).__setitem__(1, 0), "stray_write"),
    "far past out": (lambda x, out: beyond(out, 300).__setitem__(1, 0), "stray_write"),
    "before x": (lambda x, out: beyond(x, -x.size).__setitem__(1, 0), "stray_write"),
    "in x": (lambda x, out: x.__setitem__((0, 0), 7), "changed_input"),
    "NaN in out": (lambda x, out: out.__setitem__((0, 0), np.nan), "wrong_value"),
}


@pytest.mark.parametrize(("damage", "kind"), DAMAGE.values(), ids=DAMAGE)
def test_poison_shows_what_a_kernel_touched(damage, kind, snapshot):
    def kernel(case, x, out):
        silu(case, x, out)
        damage(x, out)

    result = trial(kernel, "silu")

    assert (result.outcome, result.failure.kind) == ("fail", kind)
    assert result.reason == snapshot


def test_a_write_into_the_padding_between_rows_fails(snapshot):
    def kernel(case, x, out):
        as_strided(out, (case.rows - 1, out.strides[0] // 4), out.strides)[:] = 0
        silu(case, x, out)

    result = trial(kernel, "silu", layouts="strided")

    assert result.failure.kind == "stray_write"
    assert result.reason == snapshot


@pytest.mark.slow
def test_an_unwritten_element_fails_even_where_the_answer_is_nan():
    def kernel(case, x, out):
        with np.errstate(over="ignore"):
            out[~np.isnan(x)] = x[~np.isnan(x)]

    assert trial(kernel, "convert", "F16").failure.kind == "unwritten"


def test_a_read_that_fmax_hides_shows_under_huge_poison():
    def kernel(case, x, out):
        peak = np.fmax.reduce(as_strided(x, (case.rows, case.cols + 1), (x.strides[0], 4))[-1:], axis=1)
        peaks = np.append(x[:-1].max(axis=1), peak)[:, None]
        with np.errstate(invalid="ignore"):
            exp = np.exp(x - np.where(np.isinf(peaks), 0, peaks))
        out[:] = exp / np.maximum(exp.sum(axis=1, keepdims=True), 1)

    assert trial(kernel, "softmax").outcome == "fail"


@pytest.mark.slow
def test_one_dropped_column_in_a_long_row_shows_under_float16_accumulation():
    def kernel(case, w, x, out):
        x = x.copy()
        x[:, 3001:3002] = 0
        out[:] = to_f16(x) @ to_f16(weights(case, w)).T

    assert trial(kernel, "matmul", "Q4_0", operands="f16", accumulate="f16").outcome == "fail"


@pytest.mark.slow
def test_rows_past_a_grid_limit_are_judged_one_by_one():
    def kernel(case, w, x, out):
        out[:] = x @ weights(case, w[np.arange(case.rows) % 65_536]).T

    assert trial(kernel, "matmul", "Q8_0").failure.case.shape["rows"] == 65_537


@pytest.mark.slow
def test_stale_scratch_is_saved_with_the_case_that_left_it():
    scratch = np.zeros(1 << 14, np.float32)

    def kernel(case, w, x, out):
        for token in range(case.batch):
            scratch[: case.cols] = x[token]
            stale = scratch[case.cols : -(-case.cols // 512) * 512].sum()
            out[token] = weights(case, w) @ x[token] + stale

    result = trial(kernel, "matmul", "Q4_K", on_restart=lambda: scratch.fill(0))

    assert result.outcome == "fail"
    assert result.failure.after.cols > result.failure.case.cols


@pytest.mark.slow
def test_precision_can_vary_by_batch():
    def kernel(case, w, x, out):
        out[:] = (to_f16(x) if case.batch > 8 else x) @ weights(case, w).T

    from_nine = [gate.Override(min_batch=9, operands="f16")]
    from_34 = [gate.Override(min_batch=34, operands="f16")]

    assert trial(kernel, "matmul", "Q8_0", overrides=from_nine).outcome == "pass"
    assert trial(kernel, "matmul", "Q8_0", overrides=from_34).failure.case.batch == 9


@pytest.mark.slow
def test_prepare_replaces_the_weights():
    def kernel(case, decoded, x, out):
        out[:] = x @ decoded

    assert trial(kernel, "matmul", "Q5_1", prepare=lambda case, w: weights(case, w).T).outcome == "pass"


def test_limits_that_admit_no_case_are_an_error_and_never_a_pass():
    result = trial(matmul, "matmul", "Q4_K", limits={"cols": gate.Limit(max=128)})

    assert (result.outcome, result.cases) == ("error", 0)


@pytest.mark.slow
def test_bounds_that_accept_zeros_judge_nothing():
    def zeros(case, x, weight, out):
        out[:] = 0

    result = trial(zeros, "rms_norm", accumulate="f16", limits={"cols": gate.Limit(min=4096)})

    assert (result.outcome, result.cases) == ("error", 0)


def test_a_kernel_that_declines_every_case_is_unsupported():
    def kernel(case, x, out):
        raise gate.Unsupported("not on this driver")

    result = trial(kernel, "silu")

    assert (result.outcome, result.reason, result.cases) == ("unsupported", "not on this driver", 0)


def test_an_unmet_need_is_named_before_the_kernel_runs():
    result = trial(lambda case, x, out: 1 / 0, "silu", needs="avx1024")

    assert result.outcome == "unsupported"
    assert "avx1024" in result.reason


def test_an_exception_is_a_crash_that_names_its_line():
    result = trial(lambda case, x, out: x[99], "silu")

    assert result.outcome == "crash"
    assert "test_trial.py" in result.reason
    assert "IndexError" in result.reason


@pytest.mark.slow
def test_results_count_the_cases_of_each_variant():
    def kernel(case, w, x, out):
        gate.variant("matvec" if case.batch == 1 else "gemm")
        matmul(case, w, x, out)

    variants = trial(kernel, "matmul", "F16").variants

    assert variants.keys() == {"matvec", "gemm"}
    assert min(variants.values()) > 20


def trial_with_fault(fault, calls, kernel=silu, source=None):
    """The backend gives `fault` for the runs whose numbers, from 0, are in `calls`."""
    subject = subject_of(kernel, "silu")
    run, numbers = subject.backend.run, itertools.count()

    def faulty_run(*arguments, **keywords):
        if next(numbers) not in calls:
            return run(*arguments, **keywords)
        if isinstance(fault, Exception):
            raise fault
        return fault

    subject.backend.run, subject.kernel = faulty_run, replace(subject.kernel, source=source)
    planned = plan(subject.vectors.op, subject.vectors.fmt, SMOKE, 0)
    return Trial(subject, shrink_s=120).run([], planned).result


TIMEOUT = Fault("timeout", "still running", fatal=True)


@pytest.mark.parametrize(
    ("calls", "outcome"),
    [({3}, "error"), ({3, 4}, "timeout"), ({3, 20}, "flaky"), ({3, 60}, "flaky"), (set(), "pass")],
    ids=["once", "again at once", "again in a rerun", "again on another case", "never"],
)
def test_a_hang_is_a_failure_only_if_it_comes_back_and_is_never_a_pass(calls, outcome):
    assert trial_with_fault(TIMEOUT, calls).outcome == outcome


@pytest.mark.slow
def test_a_stall_does_not_hide_a_wrong_value_in_a_later_case():
    def kernel(case, x, out):
        silu(case, x, out)
        out += case.cols > 100

    assert trial_with_fault(TIMEOUT, {0}, kernel).outcome == "fail"


@pytest.mark.parametrize(
    ("calls", "source", "outcome"),
    [({0}, "silu.comp", "pass"), ({0, 1}, "silu.comp", "error"), ({0}, None, "error")],
    ids=["once", "twice", "once, where it may have been a hang"],
)
def test_a_slow_compile_is_retried_and_is_never_the_kernels_failure(calls, source, outcome):
    assert trial_with_fault(SlowCompile("still compiling"), calls, source=source).outcome == outcome
