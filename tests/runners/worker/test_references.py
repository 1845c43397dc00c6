"""References that are computed in another process."""

import pytest

pytestmark = pytest.mark.slow

OWN_OP = """
import os
import gate

@gate.op(dims={{"rows": 8, "cols": 64}}, inputs={{"x": ["rows", "cols"]}}, out=["rows"])
def row_sum(case, x):
    assert not kernel_has_run
    return gate.Answer({answer}, size=abs(x).sum(axis=1), roundings=case.cols)

kernel_has_run = False

@gate.kernel(op="row_sum", backend="cpu")
def first_32(case, x, out):
    global kernel_has_run
    kernel_has_run = True
    out[:] = x[:, :32].sum(axis=1)
"""


def test_a_suites_own_reference_judges_from_a_process_that_runs_no_kernel(project):
    project.write("gate_suite.py", OWN_OP.format(answer="x.sum(axis=1)"))

    (result,) = project.run().run["results"]

    assert result["failure"]["case"]["shape"] == {"rows": 1, "cols": 33}


def test_a_broken_reference_is_an_error_and_not_the_kernels_failure(project):
    for answer, reason in [
        ("x.sum(axis=2)", "gate_suite.py:7: AxisError"),
        ("x", "shape"),
        ("os.abort()", "SIGABRT"),
    ]:
        project.write("gate_suite.py", OWN_OP.format(answer=answer))

        ran = project.run()

        assert ran.code == 3, ran
        assert reason in ran.run["results"][0]["reason"]
