"""The promises of the Backend protocol and of BackendSpec, held against every backend in a real worker."""

import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass

import numpy as np
import pytest

from gate.engine.api.declaration import Kernel
from gate.engine.case import Case
from gate.engine.cases.vectors import VectorFactory
from gate.engine.judging.kernel_under_test import Fault, KernelUnderTest, Output, SlowCompile
from gate.engine.ops.registry import Catalog
from gate.runners.backends import ADAPTERS, BACKENDS, spec_of
from gate.runners.backends.sampling import SAMPLES
from gate.runners.benchmark.kernels import control_on
from gate.runners.config.project import BUNDLED
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import Limits, WorkerBackend
from gate.runners.worker.client import Worker
from gate.runners.worker.discovery import probe, read_suite
from tests.contract.backends.entries import ENTRIES, FAULTY_COLS, ContractEntry
from tests.support import toolchains
from tests.support.project import Project

VECTORS = VectorFactory(Catalog(), "silu", "F32")
TIMEOUT_S = 60
EFFORT = {"warm_up_s": 0.01, "sample_s": 0.001}
MARKS = {"cuda": pytest.mark.gpu, "vulkan": pytest.mark.vulkan, "ggml": pytest.mark.ggml}
EVERY_BACKEND = {name: pytest.param(name, marks=MARKS.get(name, pytest.mark.slow)) for name in ENTRIES}
WITH_NEEDS = [EVERY_BACKEND[name] for name, entry in ENTRIES.items() if entry.absent_feature]
WITH_CONTROL = [EVERY_BACKEND[name] for name in ENTRIES if spec_of(name).control]
WITH_COMPILER = [name for name in ENTRIES if ENTRIES[name].architecture]


def silu_vector(rows=1, cols=300):
    return VECTORS.of(Case("silu", "F32", {"rows": rows, "cols": cols}))


@dataclass(frozen=True)
class OpenBackend:
    entry: ContractEntry
    suite: str
    backend: WorkerBackend
    kernels: dict[str, Kernel]

    @property
    def silu(self):
        return KernelUnderTest(self.kernels["silu"], self.backend, VECTORS, TIMEOUT_S)

    def run(self, vector, frame, timeout_s=TIMEOUT_S):
        return self.backend.run(self.kernels["silu"], vector.case, frame, timeout_s=timeout_s)

    def samples(self, test, vector):
        timed = self.backend.time(test, vector, graphs=True, effort=EFFORT, timeout_s=TIMEOUT_S)
        assert not isinstance(timed, Fault)
        return timed


@pytest.fixture(scope="module")
def open_backend(tmp_path_factory):
    """Opens a backend by its name. Tests share its worker, which must recover from whatever they do."""
    opened = {}

    def by_name(name):
        if name not in opened:
            opened[name] = _open(name, tmp_path_factory.mktemp(name))
        opened[name].backend.use(opened[name].suite)
        return opened[name]

    yield by_name
    for target in opened.values():
        target.backend.finish()


def _open(name, folder):
    (folder / "project").mkdir()
    entry, project = ENTRIES[name], Project(folder / "project")
    entry.set_up(project)
    suite, context = str(entry.write_suite(project)), WorkerContext(project.root, variables=project.env)
    declared = read_suite(suite, context).kernels
    kernels = {kernel.name: kernel for kernel in declared if kernel.backend == (entry.backend or name)}
    route = kernels["silu"].route
    assert route.module == name
    probed = probe(route, context)
    assert probed.devices, probed.reason
    limits = Limits(compile_s=5) if spec_of(name).vendor else Limits()  # their calls run under that limit
    return OpenBackend(entry, suite, WorkerBackend(probed.devices[0], route, suite, context, limits), kernels)


@pytest.fixture(params=EVERY_BACKEND.values())
def target(request, open_backend):
    return open_backend(request.param)


def test_every_registered_backend_has_an_entry():
    assert set(ENTRIES) == {*BACKENDS, *ADAPTERS}


@pytest.mark.slow
def test_reading_the_specs_loads_no_driver():
    script = """
        import sys
        sys.modules.update(cupy=None, cuda=None, vulkan=None)  # importing one now raises
        from gate.runners.backends import ADAPTERS, BACKENDS, spec_of
        for name in (*BACKENDS, *ADAPTERS):
            spec_of(name)
        print(open("/proc/self/maps").read())
    """
    mapped = subprocess.check_output([sys.executable, "-P", "-c", textwrap.dedent(script)], text=True)

    assert not re.findall(r"libcuda|libnvrtc|libvulkan|libggml", mapped)


def test_a_right_kernel_fills_its_output_and_leaves_inputs_and_guard_bands_alone(target):
    vector = silu_vector(rows=3, cols=70_001)
    frame = vector.frame()
    before = frame.data.copy()

    output = target.run(vector, frame)

    assert isinstance(output, Output)
    assert np.array_equal(frame.data, before)
    assert target.silu.attempt(vector) is None
    (out,) = frame.outputs
    x = frame.buffers[0].view(before).astype(np.float64)
    np.testing.assert_allclose(out.view(output.data), x / (1 + np.exp(-x)), rtol=1e-4, atol=1e-30)
    out.view(output.data)[...] = out.view(before)
    assert np.array_equal(output.data, before)


@pytest.mark.parametrize("kind", ["wrong_value", "stray_write", "changed_input"])
def test_a_wrong_kernel_is_caught(target, kind):
    assert target.silu.attempt(silu_vector(cols=FAULTY_COLS[kind])).kind == kind


@pytest.mark.parametrize(("kind", "timeout_s"), [("crash", TIMEOUT_S), ("timeout", 0.5)])
def test_a_crash_or_hang_is_a_fault_and_the_next_case_runs(target, kind, timeout_s):
    """The next case also runs the backend's canary, if it has one."""
    vector = silu_vector(cols=FAULTY_COLS[kind])

    if kind == "timeout" and target.kernels["silu"].arrays == "torch":  # Triton may be compiling
        with pytest.raises(SlowCompile):
            target.run(vector, vector.frame(), timeout_s)
    else:
        fault = target.run(vector, vector.frame(), timeout_s)
        assert isinstance(fault, Fault)
        assert (fault.kind, fault.fatal) == (kind, True)
    assert target.silu.attempt(silu_vector()) is None


def test_announcing_cases_changes_no_answer(target):
    vectors = [silu_vector(cols=cols) for cols in (1, FAULTY_COLS["wrong_value"], 2, 3)]
    silu = target.silu

    silu.expect(vectors)
    findings = [silu.attempt(vector) for vector in (*vectors[:3], vectors[1])]  # the last was not announced

    assert [finding and finding.kind for finding in findings] == [None, "wrong_value", None, "wrong_value"]


@pytest.mark.parametrize("name", WITH_NEEDS)
def test_missing_features_are_named(open_backend, name):
    target = open_backend(name)

    assert target.backend.missing_features(target.kernels["silu"]) == []
    assert target.backend.missing_features(target.kernels["needy"]) == [target.entry.absent_feature]


def test_timing_gives_samples(target):
    samples, method = target.samples(target.silu.test_id, silu_vector(rows=32, cols=256))

    assert len(samples) == SAMPLES
    assert min(samples) > 0
    assert method == target.entry.timing_method


@pytest.mark.parametrize("name", WITH_CONTROL)
def test_the_control_is_a_bundled_kernel_that_runs(open_backend, name):
    target = open_backend(name)
    control = control_on(target.backend.device, target.backend.route)
    target.backend.use(BUNDLED)

    samples, _ = target.samples(control.test, control.vector)

    assert len(samples) == SAMPLES


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_COMPILER)
def test_an_offline_compiler_needs_no_device(project, name):
    entry = ENTRIES[name]
    if name == "vulkan":
        toolchains.radv()
        project.env |= toolchains.with_glslc()
    request = {
        "architecture": entry.architecture,
        "cases": [vars(silu_vector().case)],
        "timeout_s": TIMEOUT_S,
    }

    with Worker(WorkerContext(project.root, variables=project.env)) as worker:
        worker.ask("load", suite=str(entry.write_suite(project)), timeout_s=TIMEOUT_S)
        compiled = worker.ask("compile", test=f"{name}/silu/silu[F32]", **request)
        needy = worker.ask("compile", test=f"{name}/silu/needy[F32]", **request)

    assert compiled["status"] == "compiles", compiled
    assert needy["status"] == "needs"
