import sys

from gate.engine.case import SMOKE, Case
from gate.engine.cases.vectors import VectorFactory
from gate.engine.ops.registry import Catalog
from gate.runners.config.project import Project
from gate.runners.job import Job
from gate.runners.run.plan import plan_suite
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import Limits
from tests.support import toolchains

sys.path.insert(0, str(toolchains.REPOSITORY / "benchmarks"))

import comparisons
import kernel_speed
import pytest

SUITE = """
    import gate

    @gate.kernel(op="matmul", backend="cpu", types="F32")
    def right(case, w, x, out):
        out[:] = x @ w.view("float32").T

    @gate.kernel(op="matmul", backend="cpu", types="F32")
    def one_term_short(case, w, x, out):
        out[:] = x[:, 1:] @ w.view("float32")[:, 1:].T
"""


@pytest.mark.slow
def test_a_wrong_kernel_is_not_timed(project, monkeypatch):
    monkeypatch.setenv("GATE_LOCK_DIR", project.env["GATE_LOCK_DIR"])
    monkeypatch.setattr(kernel_speed, "EFFORT", {"warm_up_s": 0.001, "sample_s": 0.001})
    suite = str(project.write("gate_suite.py", SUITE))
    job = Job(project=Project.containing(project.root), suite=suite, profile=SMOKE, limits=Limits())
    planned = plan_suite(job, suite, WorkerContext(project.root))
    case = Case("matmul", "F32", {"rows": 8, "cols": 8192, "batch": 1})

    try:
        vectors = VectorFactory(Catalog(), case.op, case.type)
        right, wrong = (kernel_speed.measure(test, vectors, case) for test in planned.tests)
    finally:
        planned.backends[0].finish()

    assert len(right["samples_us"]) == 5
    assert "trouble" not in right
    assert list(wrong) == ["trouble"]


def test_the_slower_scenario_changes_only_the_number_of_extra_rows(project):
    comparisons.make_repository(project.root, "slower")

    assert project.git("diff", "--numstat", "HEAD~1").split() == ["1", "1", "own/cuda/matvec.cu"]
