"""Cases in slices, with references from helper processes."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import gate
from gate.engine.api.kernel import collecting
from gate.engine.case import SMOKE, VIEWS
from gate.engine.cases.generate import plan
from gate.engine.cases.vectors import LocalReferences, VectorFactory
from gate.engine.errors import InfrastructureError, Interrupted
from gate.engine.ops.registry import Catalog
from gate.runners.config.project import Project
from gate.runners.job import Job, Quiet
from gate.runners.run import slices
from gate.runners.run.case_store import CaseStore
from gate.runners.run.plan import Test
from gate.runners.run.supervisor import Supervisor
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import Limits
from gate.runners.worker.references import WorkerReferences
from tests.support.inprocess import InProcess

pytestmark = pytest.mark.slow

SMALL = {"rows": gate.Limit(max=9), "cols": gate.Limit(max=512), "batch": gate.Limit(max=9)}
LONG = replace(SMOKE, searched_cases=slices.SLICE_CASES + 1, shrink_s=1)


def product(case, w, x, out):
    out[:] = x @ w.view(np.float32).T


def declare(*functions, **keywords):
    """Each on a device of its own, in this process."""
    with collecting() as suite:
        for number, function in enumerate(functions):
            gate.kernel(op="matmul", backend="cpu", types="F32", name=f"k{number}", limits=SMALL, **keywords)(
                function
            )
    return [Test(declared.kernel, "F32", InProcess(declared)) for declared in suite.kernels.values()]


@pytest.fixture
def supervise(tmp_path, monkeypatch):
    def run(tests, *, helpers, profile=LONG):
        monkeypatch.setattr(slices, "spare_cores", lambda devices: helpers)
        job = Job(project=Project.containing(tmp_path), suite="", profile=profile, limits=Limits())
        observer = Quiet(pytest.fail)
        case_store = CaseStore(job.project, "", observer.warn)
        return list(
            Supervisor(job, Catalog(), case_store, observer, WorkerContext(tmp_path), None).run(tests)
        )

    return run


@pytest.fixture
def solved_here(monkeypatch):
    solved, solve = Counter(), LocalReferences.__call__

    def counting(self, case, precisions, inputs=None):
        solved.update((case, precision) for precision in precisions)
        return solve(self, case, precisions, inputs)

    monkeypatch.setattr(LocalReferences, "__call__", counting)
    return solved


def test_helpers_give_the_same_cases_inputs_and_bounds_and_leave_nothing_to_compute(tmp_path, solved_here):
    tests = declare(product) + declare(product, operands="f16", accumulate="f16")
    slicer = slices.Slicer(Catalog(), LONG, 5, None, WorkerContext(tmp_path))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slices, "spare_cores", lambda devices: 2)
        parts = list(slicer.slices(tests))
    here, there = VectorFactory(Catalog(), "matmul", "F32"), parts[0].group.vectors

    assert [entry for part in parts for entry in part.planned] == plan(here.op, here.fmt, LONG, 5)
    first, last = parts
    assert last.is_last
    assert not first.is_last
    kernels = [test.kernel for test in tests]
    for part in parts:
        cases = [entry.case for entry in part.planned]
        here.keep_only([])
        there.keep_only(part.solved)
        solved_here.clear()
        from_helpers = there.solve_for(kernels, cases)
        assert not solved_here
        for entry, other in zip(from_helpers, here.solve_for(kernels, cases), strict=True):
            assert entry.case == other.case
            assert all(
                np.array_equal(entry.inputs[name], other.inputs[name], equal_nan=True) for name in "wx"
            )
            for precision, allowed in other.intervals.items():
                assert np.allclose(entry.intervals[precision].low, allowed.low, rtol=1e-12, atol=0)
                assert np.allclose(entry.intervals[precision].high, allowed.high, rtol=1e-12, atol=0)


def test_each_kernel_meets_every_case_in_order_and_each_reference_is_computed_once(
    supervise, solved_here, monkeypatch
):
    monkeypatch.setattr("gate.engine.cases.vectors.CACHE_BYTES", 4 << 20)
    monkeypatch.setattr(slices, "SLICE_BYTES", 2 << 20)
    seen = [[], []]
    tests = declare(
        *(lambda *given, seeds=seeds: (seeds.append(given[0].seed), product(*given)) for seeds in seen)
    )
    vectors = VectorFactory(Catalog(), "matmul", "F32")

    results = supervise(tests, helpers=0, profile=SMOKE)

    planned = plan(vectors.op, vectors.fmt, SMOKE, 0)
    assert [result.outcome for result in results] == ["pass", "pass"]
    assert seen[0] == seen[1]
    assert list(dict.fromkeys(seen[0])) == list(
        dict.fromkeys(e.case.seed for e in planned if e.case.layout not in VIEWS)
    )
    assert set(solved_here.values()) == {1}


@pytest.mark.parametrize("helper_works", [True, False])
def test_a_fault_in_the_last_slice_alone_is_caught(supervise, monkeypatch, helper_works):
    vectors = VectorFactory(Catalog(), "matmul", "F32")
    last = plan(vectors.op, vectors.fmt, LONG, 0)[-1].case

    def wrong_at_the_end(case, w, x, out):
        if case.seed != last.seed:
            product(case, w, x, out)

    def died(self):
        raise InfrastructureError("no helper")

    if not helper_works:
        monkeypatch.setattr(WorkerReferences, "_ready", died)

    good, bad = supervise(declare(product, wrong_at_the_end), helpers=1)

    assert (good.outcome, bad.outcome) == ("pass", "fail")
    assert bad.failure.case.seed == last.seed
    assert good.cases > slices.SLICE_CASES


def test_a_test_that_is_interrupted_between_slices_has_no_result(supervise):
    (test,) = declare(product)
    calls, run = Counter(), test.backend.run

    def interrupted(kernel, case, frame, *, timeout_s):
        calls[case.seed] += 1
        if len(calls) > slices.SLICE_CASES + 5:
            raise Interrupted
        return run(kernel, case, frame, timeout_s=timeout_s)

    test.backend.run = interrupted

    assert supervise([test], helpers=0) == []
