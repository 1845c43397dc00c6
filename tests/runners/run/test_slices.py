"""Cases in slices, whose references the kernels of an op share."""

from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import gate
from gate.engine.api.kernel import collecting
from gate.engine.case import SMOKE, VIEWS
from gate.engine.cases.generate import plan
from gate.engine.cases.vectors import LocalReferences, VectorFactory
from gate.engine.errors import Interrupted
from gate.engine.ops.registry import Catalog
from gate.runners.config.project import Project
from gate.runners.job import Job, Quiet
from gate.runners.run import slices
from gate.runners.run.case_store import CaseStore
from gate.runners.run.plan import Test
from gate.runners.run.supervisor import Supervisor
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import Limits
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
def supervise(tmp_path):
    def run(tests, *, profile=LONG):
        job = Job(project=Project.containing(tmp_path), suite="", profile=profile, limits=Limits())
        observer = Quiet(pytest.fail)
        case_store = CaseStore(job.project, "", observer.warn)
        return list(
            Supervisor(
                job,
                Catalog(),
                case_store,
                observer,
                WorkerContext(tmp_path),
                partial(VectorFactory, Catalog()),
            ).run(tests)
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

    results = supervise(tests, profile=SMOKE)

    planned = plan(vectors.op, vectors.fmt, SMOKE, 0)
    assert [result.outcome for result in results] == ["pass", "pass"]
    assert seen[0] == seen[1]
    assert list(dict.fromkeys(seen[0])) == list(
        dict.fromkeys(e.case.seed for e in planned if e.case.layout not in VIEWS)
    )
    assert set(solved_here.values()) == {1}


def test_a_fault_in_the_last_slice_alone_is_caught(supervise):
    vectors = VectorFactory(Catalog(), "matmul", "F32")
    last = plan(vectors.op, vectors.fmt, LONG, 0)[-1].case

    def wrong_at_the_end(case, w, x, out):
        if case.seed != last.seed:
            product(case, w, x, out)

    good, bad = supervise(declare(product, wrong_at_the_end))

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

    assert supervise([test]) == []
