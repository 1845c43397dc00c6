"""What can be checked of the CUDA corpus with no GPU."""

import re
import runpy
from contextlib import nullcontext

import numpy as np
import pytest

from gate.engine.api.kernel import collecting
from gate.engine.api.launch import Buffer
from gate.engine.case import Case
from gate.engine.cases.vectors import VectorFactory
from gate.engine.errors import InfrastructureError
from gate.runners.backends.base import Call
from gate.runners.backends.cuda import nvrtc
from gate.runners.backends.staging import Staging
from tests.e2e.corpus.scoring import BENCHMARKS
from tests.support import toolchains

CORPUS = BENCHMARKS / "corpus"


@pytest.fixture
def steps(monkeypatch):
    monkeypatch.syspath_prepend(CORPUS)
    with np.errstate(), collecting() as suite:  # the corpus turns NumPy's warnings off
        runpy.run_path(str(CORPUS / "faulty_cuda.py"))
    launches = []
    for declared in suite.kernels.values():
        vectors = VectorFactory(suite.catalog, declared.kernel.op, declared.kernel.types[0])
        params = {name: values[0] for name, values in vectors.op.params.items()}
        case = Case(vectors.op.name, vectors.fmt.name, vectors.steps, params)
        frame = vectors.of(case).frame()
        launches += Staging(Call(declared, case, frame.buffers, frame.data, nullcontext)).steps
    assert len(launches) >= 10
    return launches


@pytest.mark.slow
def test_each_kernel_compiles(steps):
    try:
        nvrtc.version()
    except InfrastructureError:
        toolchains.need(False, "NVRTC")
    for step in steps:
        assert nvrtc.compile_source(
            step.source, step.entry, architecture="sm_90", defines=(), options=()
        ).cubin


def test_each_launch_passes_the_types_that_its_kernel_takes(steps):
    scalars = {np.int32: "int", np.float32: "float"}
    for step in steps:
        parameters = re.search(rf"void {step.entry}\((.*?)\)", step.source.read_text(), re.S)[1].split(",")
        taken = ["pointer" if "*" in parameter else parameter.split()[0] for parameter in parameters]

        assert ["pointer" if isinstance(arg, Buffer) else scalars[type(arg)] for arg in step.args] == taken
