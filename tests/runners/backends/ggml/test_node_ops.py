"""Each of ggml's ops that gate declares, on a few cases, against conda-forge's CPU backend."""

from itertools import islice

import numpy as np
import pytest
from gate.engine.api.kernel import collecting
from gate.runners.backends.ggml.suite import add_node_ops

from gate.engine.case import SMOKE
from gate.engine.cases.generate import edges
from gate.engine.cases.vectors import VectorFactory
from gate.engine.judging.kernel_under_test import KernelUnderTest
from gate.runners.backends.ggml.ops import NODE_OPS
from gate.runners.config.project import Project, ggml_suite
from gate.runners.job import Job
from gate.runners.run.plan import plan_suite
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import Limits
from tests.support import toolchains

NEWER = set()  # than that build


@pytest.mark.ggml
def test_each_op_passes_and_would_fail_if_it_were_off(tmp_path):
    suite = ggml_suite(toolchains.llama_cpp())
    job = Job(
        project=Project.containing(tmp_path),
        suite=suite,
        profile=SMOKE,
        limits=Limits(),
        backends=("ggml-cpu",),
    )
    plan = plan_suite(job, suite, WorkerContext(tmp_path))
    with collecting() as own:
        add_node_ops()
    tests = {test.kernel.name: test for test in plan.tests if test.type in ("F32", "Q4_0")}
    wrong, unjudged = {}, set(NODE_OPS)
    try:
        for name in NODE_OPS:
            test = tests[name]
            vectors = VectorFactory(own.catalog, test.kernel.op, test.type)
            subject = KernelUnderTest(test.kernel, test.backend, vectors, Limits().case_s)
            for planned in islice(edges(vectors.op, vectors.fmt, SMOKE, 0), 0, None, 16):
                vector = vectors.of(subject.fit(planned.case))
                finding, allowed = subject.attempt(vector), subject.allowed(vector)
                if finding and finding.kind != "unsupported":
                    wrong[name] = finding.message
                elif not finding and not np.all(allowed.contains(1.1 * allowed.answer + 0.01)):
                    unjudged.discard(name)
    finally:
        for backend in plan.backends:
            backend.finish()

    assert (wrong, unjudged) == ({}, NEWER)
