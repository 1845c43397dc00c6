"""Pairing a suite's kernels with the devices that are here.

--card only settles a device's ambiguous name. Whoever expects it to choose a card is told.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gate.engine.api.declaration import Kernel
from gate.engine.cases.vectors import VectorFactory
from gate.engine.errors import UsageError, unknown
from gate.engine.hardware import cards
from gate.engine.hardware.devices import Device
from gate.engine.judging.differential import BitExactKernel
from gate.engine.judging.kernel_under_test import KernelUnderTest
from gate.engine.records import Result, Stack, TestedDevice, Untested
from gate.engine.selection import matcher
from gate.runners.backends import BACKENDS
from gate.runners.config.project import BUNDLED
from gate.runners.job import Job, Observer
from gate.runners.system import hardware, stacks
from gate.runners.system.environment import WorkerContext
from gate.runners.system.hardware import stood_in_for
from gate.runners.worker.backend import WorkerBackend
from gate.runners.worker.discovery import BrokenSuite, Declarations, RouteDevices, probe_all, read_suite

_PURPOSE = "--card only settles an ambiguous name, and chooses no device"
_CHOOSING = "To choose one, use --backend with an id from `gate devices`, as in --backend vulkan:1"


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


def remark_on(card: str, devices: Sequence[TestedDevice]) -> str | None:
    """A warning, if other devices are tested too. Raises UsageError if no device here could be that card."""
    named = [device for device in devices if cards.matching(card, [device.stack.card])]
    if len(named) == len(devices) or any(_was_settled(device.stack) for device in named):
        return None
    if named:
        choice = " ".join(f"--backend {device.id}" for device in named)
        return f"{_PURPOSE}, so the others are tested too. To test only that card, use {choice}"
    tested = ", ".join(f"{device.id} is {device.stack.label}" for device in devices)
    installed = (stacks.identify(one).stack for one in hardware.installed())
    if any(_may_be(stack, card) for stack in (*(device.stack for device in devices), *installed)):
        return f"{_PURPOSE}, so nothing is recorded for {card!r}: {tested}. {_CHOOSING}"
    raise UsageError(f"no device here is {card!r}: {tested}. {_PURPOSE}. {_CHOOSING}")


def _was_settled(stack: Stack) -> bool:
    return stack.kind == "gpu" and not cards.resolve(stack.reported_name).resolved


def _may_be(stack: Stack, card: str) -> bool:
    vague = stack.kind != "cpu" and cards.may_be(cards.resolve(stack.reported_name), card)
    return vague or bool(cards.matching(card, [stack.card]))


@dataclass
class NamedCard:
    """Checks --card once, in a command that makes many runs."""

    card: str | None
    observer: Observer
    _checked: bool = False

    def check(self, devices: Sequence[TestedDevice]) -> None:
        """Raises UsageError if no device here could be that card."""
        if self.card and devices and not self._checked:
            if remark := remark_on(self.card, devices):
                self.observer.warn(remark)
            self._checked = True


@dataclass(frozen=True)
class CardCheck:
    """An Observer that checks the name as soon as the devices are known, before any test."""

    card: str
    inner: Observer

    def planned(self, devices: Sequence[TestedDevice], tests: dict[str, int]) -> None:
        if remark := remark_on(self.card, devices):
            self.warn(remark)
        self.inner.planned(devices, tests)

    def began(self, device: str, test: str) -> None:
        self.inner.began(device, test)

    def finished(self, result: Result) -> None:
        self.inner.finished(result)

    def note(self, message: str, *, transient: bool = False) -> None:
        self.inner.note(message, transient=transient)

    def warn(self, message: str) -> None:
        self.inner.warn(message)
