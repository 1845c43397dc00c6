"""Pairing a suite's kernels with the devices that are here."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gate.engine.attempts import KernelUnderTest
from gate.engine.declaration import Kernel
from gate.engine.devices import Device
from gate.engine.errors import UsageError, unknown
from gate.engine.problems import VectorFactory
from gate.engine.records import Untested
from gate.engine.selection import matcher
from gate.engine.twins import BitExactKernel
from gate.runners.backends import BACKENDS
from gate.runners.discovery import BrokenSuite, Declarations, RouteDevices, probe_all, read_suite
from gate.runners.jobs import Job
from gate.runners.process import WorkerContext
from gate.runners.remote import WorkerBackend
from gate.runners.suites import BUNDLED
from gate.runners.unreached import stood_in_for


@dataclass(frozen=True, eq=False)
class Test:
    __test__ = False  # not a pytest class

    kernel: Kernel
    type: str
    backend: WorkerBackend
    twin: "Test | None" = None  # set in the test that this kernel matches that one bit for bit

    @property
    def id(self) -> str:
        return (
            self.kernel.match_id(self.type, self.twin.kernel) if self.twin else self.kernel.test_id(self.type)
        )

    def subject(self, vectors: VectorFactory, timeout_s: float) -> KernelUnderTest:
        if self.twin:
            return BitExactKernel(
                self.kernel, self.backend, vectors, timeout_s, other=self.twin.subject(vectors, timeout_s)
            )
        return KernelUnderTest(self.kernel, self.backend, vectors, timeout_s)


@dataclass(frozen=True)
class Plan:
    declarations: Declarations
    tests: list[Test]
    untested: list[Untested]

    @property
    def backends(self) -> list[WorkerBackend]:
        involved = [one for test in self.tests for one in (test, test.twin) if one]
        return list(dict.fromkeys(test.backend for test in involved))


def check_backend_names(job: Job, declared: set[str]) -> None:
    if job.is_base:
        return
    config = job.project.config
    known = [*BACKENDS, *declared, *(name for test in config.test for name in test.backends)]
    known += filter(None, (bench.backend for bench in config.bench))
    has_ggml = any(name.startswith("ggml-") for name in declared)  # a build may lack one that is asked for
    for name in sorted(job.backend_names - set(known)):
        if not (has_ggml and name.startswith("ggml-")):
            raise UsageError(unknown("backend", name, known))


def plan_suite(job: Job, suite: str, context: WorkerContext) -> Plan:
    selected = matcher(job.selection)
    declarations = read_suite(suite, context)
    if not declarations.kernels:
        name = job.project.portable_name(suite)
        raise BrokenSuite(f"{name} declares no kernel: decorate one with @gate.kernel(...)")
    check_backend_names(job, {kernel.backend for kernel in declarations.kernels})
    declared = {k.test_id(type): (k, type) for k in declarations.kernels for type in k.types}
    chosen = [
        (kernel, type)
        for test, (kernel, type) in declared.items()
        if selected(test) and (not job.backends or kernel.backend in job.backend_names)
    ]
    twins = {k.test_id(type): declared[f"{k.matches}[{type}]"][0] for k, type in chosen if k.matches}

    kernels = [kernel for kernel, _ in chosen] + list(twins.values())
    probes = probe_all(dict.fromkeys(kernel.route for kernel in kernels), context)
    backends: list[WorkerBackend] = []
    for probe in probes:
        for device in probe.devices:
            unique = _with_unique_id(device, {backend.device.id for backend in backends})
            backends.append(WorkerBackend(unique, probe.route, suite, context, job.limits, job.sanitizer))

    tests: list[Test] = []
    without_device: list[Kernel] = []
    for kernel, type in chosen:
        own = _backends_of(kernel, backends)
        without_device += [kernel] * (not own)
        for backend in own:
            if not job.backends or {kernel.backend, backend.device.id} & set(job.backends):
                tests.append(Test(kernel, type, backend))
                if twin := twins.get(kernel.test_id(type)):
                    # Prefer the same device, then the same card.
                    others = sorted(
                        _backends_of(twin, backends),
                        key=lambda b: (b is not backend, b.device.uuid != backend.device.uuid),
                    )
                    tests += [Test(kernel, type, backend, Test(twin, type, other)) for other in others[:1]]
                    without_device += [twin] * (not others)
    untested = [*_stood_in(job, suite, tests, probes), *_untested(job, without_device, probes)]
    return Plan(declarations, tests, untested)


def _backends_of(kernel: Kernel, backends: list[WorkerBackend]) -> list[WorkerBackend]:
    return [b for b in backends if (b.route, b.device.backend) == (kernel.route, kernel.backend)]


def _with_unique_id(device: Device, taken: set[str]) -> Device:
    """Two programs may have one name."""
    others = (replace(device, via=f"{device.via}-{number}") for number in range(2, len(taken) + 3))
    return next(one for one in (device, *others) if one.id not in taken)


def _stood_in(job: Job, suite: str, tests: list[Test], probes: list[RouteDevices]) -> Iterator[Untested]:
    """A software device does not answer for a card that Vulkan misses, unless it was chosen by its id."""
    required = "vulkan" in job.backends
    if required or not (job.backends or suite == BUNDLED):
        for probe in probes:
            if probe.route.module == "vulkan" and (reason := stood_in_for(probe.devices)):
                own = {test.id for test in tests if test.kernel.route == probe.route}
                yield Untested(backend="vulkan", reason=reason, tests=len(own), required=required)


def _untested(job: Job, kernels: list[Kernel], probes: list[RouteDevices]) -> list[Untested]:
    untested = []
    for probe in probes:
        own = [kernel.backend for kernel in kernels if kernel.route == probe.route]
        for backend in dict.fromkeys(own):
            reason = probe.reason or "it found no device"
            required = backend in job.backend_names or probe.broken
            untested.append(
                Untested(backend=backend, reason=reason, tests=own.count(backend), required=required)
            )
    return untested
