"""Cases that are sent ahead. Each answer must still belong to its own case."""

import subprocess
import sys

import numpy as np
import pytest

from gate.engine.case import Case
from gate.engine.cases.vectors import VectorFactory, VectorSeries
from gate.engine.errors import InfrastructureError
from gate.engine.judging.kernel_under_test import KernelUnderTest, sent_ahead
from gate.engine.ops.registry import Catalog
from gate.runners.backends.cpu import devices
from gate.runners.system.environment import WorkerContext
from gate.runners.worker import backend as worker_backend
from gate.runners.worker.backend import Limits, WorkerBackend
from gate.runners.worker.discovery import read_suite
from tests.support.inprocess import subject_of

SUITE = """
import os, time
import gate
import numpy as np

@gate.kernel(op="silu", backend="cpu")
def by_width(case, x, out):
    with open("calls", "a") as calls:
        print(case.cols, file=calls)
    if case.cols == 10:
        raise gate.Unsupported("not ten")
    if case.cols == 11:
        os.abort()
    if case.cols == 12:
        time.sleep(600)
    if case.cols == 13:
        raise ValueError("thirteen")
    out[:] = x / (1 + np.exp(-x)) + (case.cols == 14)
"""
VECTORS = VectorFactory(Catalog(), "silu", "F32")


def of_width(*widths):
    return [VECTORS.of(Case("silu", "F32", {"rows": 1, "cols": cols})) for cols in widths]


@pytest.fixture
def subject(project, monkeypatch):
    monkeypatch.setenv("GATE_LOCK_DIR", project.env["GATE_LOCK_DIR"])
    suite, context = str(project.write("gate_suite.py", SUITE)), WorkerContext(project.root)
    (kernel,) = read_suite(suite, context).kernels
    backend = WorkerBackend(devices()[0], kernel.route, suite, context, Limits())
    yield KernelUnderTest(kernel, backend, VECTORS, timeout_s=20)
    backend.finish()


def kinds(subject, vectors):
    return [finding and finding.kind for finding in map(subject.attempt, vectors)]


@pytest.mark.slow
def test_each_fault_in_a_batch_falls_on_its_own_case_and_no_case_runs_twice(subject, project):
    widths = []
    for faulty, kind in {10: "unsupported", 11: "crash", 13: "crash", 14: "wrong_value"}.items():
        vectors = of_width(1, 2, faulty, 3, 4)
        subject.expect(vectors)

        assert kinds(subject, vectors) == [None, None, kind, None, None]
        widths += [1, 2, faulty, 3, 4]
    assert (project.root / "calls").read_text().split() == list(map(str, widths))


@pytest.mark.slow
def test_a_case_that_was_not_expected_gets_its_own_answer(subject, monkeypatch):
    monkeypatch.setattr(worker_backend, "UNWANTED_CASE_S", 0.2)
    for dropped in (2, 11, 12, 13):
        subject.expect(of_width(1, dropped, 3))

        assert kinds(subject, of_width(1, 14, 3)) == [None, "wrong_value", None]


def test_cases_before_a_broken_reference_are_still_tried():
    subject = subject_of(lambda case, x, out: np.copyto(out, x), "silu")
    listed = [VectorSeries([vector]) for vector in of_width(*range(1, 10))]

    def up_to(count):
        yield from listed[:count]
        raise InfrastructureError("the reference failed")

    for count in range(len(listed)):
        tried = []
        with pytest.raises(InfrastructureError):
            tried.extend(sent_ahead(subject, up_to(count)))
        assert tried == listed[:count]


@pytest.mark.slow
def test_a_worker_starts_without_the_libraries_that_only_the_supervisor_needs():
    code = "import sys, gate.runners.worker.handlers; print(*sys.modules)"

    loaded = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()

    assert not {"hypothesis", "pydantic", "sqlalchemy", "gguf", "torch"} & set(loaded)
