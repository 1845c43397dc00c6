"""Pairing a suite's kernels with the devices that are here, and checking --card against those devices."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gate.engine.api.declaration import Kernel
from gate.engine.cases.vectors import VectorFactory
from gate.engine.errors import UsageError, unknown
from gate.engine.gating.scope import Scope
from gate.engine.hardware import cards
from gate.engine.hardware.devices import Device
from gate.engine.judging.differential import BitExactKernel
from gate.engine.judging.kernel_under_test import KernelUnderTest, Memory
from gate.engine.records import Stack, TestedDevice, Untested
from gate.engine.selection import matcher
from gate.runners.backends import BACKENDS, spec_of
from gate.runners.config.project import BUNDLED
from gate.runners.job import Job, Observer
from gate.runners.system import hardware, stacks
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import WorkerBackend
from gate.runners.worker.discovery import BrokenSuite, Declarations, RouteDevices, probe_all, read_suite

_CARD_PURPOSE = "--card only names a card whose driver gives a vague name, and chooses no device"
_HOW_TO_CHOOSE = "To choose one, use --backend with an id from `gate devices`, as in --backend vulkan:1"


@dataclass(frozen=True, eq=False)
class Test:
    """One kernel, with one type, on one device."""

    __test__ = False  # not a pytest class

    kernel: Kernel
    type: str
    backend: WorkerBackend
    must_match: "Test | None" = None  # set in the test that this kernel matches that one bit for bit

    @property
    def key(self) -> tuple[str, str]:
        """As a result names it."""
        return self.id, self.backend.device.id

    @property
    def id(self) -> str:
        if self.must_match:
            return self.kernel.match_id(self.type, self.must_match.kernel)
        return self.kernel.test_id(self.type)

    def is_in(self, scope: Scope) -> bool:
        sides = (side for side in (self, self.must_match) if side)
        return any(scope.has_kernel(side.kernel.test_id(self.type), side.kernel.backend) for side in sides)

    def subject(
        self, vectors: VectorFactory, timeout_s: float, memory: Memory | None = None
    ) -> KernelUnderTest:
        fields = (self.kernel, self.backend, vectors, timeout_s, memory or Memory())
        if self.must_match:
            return BitExactKernel(*fields, other=self.must_match.subject(vectors, timeout_s))
        return KernelUnderTest(*fields)


@dataclass(frozen=True)
class Plan:
    declarations: Declarations
    tests: list[Test]
    untested: list[Untested]
    scope: Scope = field(default_factory=Scope)  # the job's, once it is checked against the suite

    @property
    def backends(self) -> list[WorkerBackend]:
        return backends_of(self.tests)


def backends_of(tests: Sequence[Test]) -> list[WorkerBackend]:
    return list(dict.fromkeys(side.backend for test in tests for side in (test, test.must_match) if side))


def check_backend_names(job: Job, declared: set[str]) -> None:
    if job.is_base:
        return
    config = job.project.config
    known = [*BACKENDS, *declared, *(name for test in config.test for name in test.backends)]
    known += [bench.backend for bench in config.bench if bench.backend]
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
    scope = job.scope.checked(declared)
    chosen = [
        (kernel, type)
        for test, (kernel, type) in declared.items()
        if selected(test)
        and job.shard.has_kernel(kernel.op, type)
        and (not job.backends or kernel.backend in job.backend_names)
    ]
    match_targets = {k.test_id(type): declared[k.matched_test(type)][0] for k, type in chosen if k.matches}

    kernels = [kernel for kernel, _ in chosen] + list(match_targets.values())
    probes = probe_all(dict.fromkeys(kernel.route for kernel in kernels), context)
    backends: list[WorkerBackend] = []
    for probe in probes:
        for device in probe.devices:
            unique = _with_unique_id(device, {backend.device.id for backend in backends})
            backends.append(WorkerBackend(unique, probe.route, suite, context, job.limits, job.sanitizer))

    tests: list[Test] = []
    without_device: list[Kernel] = []
    for kernel, type in chosen:
        available = _able_to_run(kernel, backends)
        if not available and scope.has_kernel(kernel.test_id(type), kernel.backend):
            without_device.append(kernel)
        for backend in available:
            if job.backends and not {kernel.backend, backend.device.id} & set(job.backends):
                continue
            tests.append(Test(kernel, type, backend))
            if target := match_targets.get(kernel.test_id(type)):
                if other := _nearest(backend, _able_to_run(target, backends)):
                    tests.append(Test(kernel, type, backend, Test(target, type, other)))
                else:
                    without_device.append(target)
    untested = [*_software_fallbacks(job, suite, tests, probes), *_untested(job, without_device, probes)]
    return Plan(declarations, tests, untested, scope)


def _able_to_run(kernel: Kernel, backends: list[WorkerBackend]) -> list[WorkerBackend]:
    return [b for b in backends if (b.route, b.device.backend) == (kernel.route, kernel.backend)]


def _nearest(backend: WorkerBackend, others: list[WorkerBackend]) -> WorkerBackend | None:
    """Prefer the same device, then the same card."""
    return min(others, key=lambda b: (b is not backend, b.device.uuid != backend.device.uuid), default=None)


def _with_unique_id(device: Device, taken: set[str]) -> Device:
    """Number a device whose id is taken, since two programs may have one name."""
    others = (replace(device, via=f"{device.via}-{number}") for number in range(2, len(taken) + 3))
    return next(candidate for candidate in (device, *others) if candidate.id not in taken)


def _software_fallbacks(
    job: Job, suite: str, tests: list[Test], probes: list[RouteDevices]
) -> Iterator[Untested]:
    """A software device does not cover a card that its backend misses, unless it was chosen by its id."""
    for probe in probes:
        backend = probe.route.module
        required, explain = backend in job.backends, spec_of(backend).software_fallback
        expected = required or not (job.backends or suite == BUNDLED)
        if expected and explain and (reason := explain(probe.devices)):
            affected = {test.id for test in tests if test.kernel.route == probe.route}
            yield Untested(backend=backend, reason=reason, tests=len(affected), required=required)


def _untested(job: Job, kernels: list[Kernel], probes: list[RouteDevices]) -> Iterator[Untested]:
    for probe in probes:
        reason = probe.reason or "it found no device"
        for backend, count in Counter(k.backend for k in kernels if k.route == probe.route).items():
            required = backend in job.backend_names or probe.broken
            yield Untested(backend=backend, reason=reason, tests=count, required=required)


def card_warning(card: str, devices: Sequence[TestedDevice]) -> str | None:
    """A warning, if other devices are tested too. Raises UsageError if no device here could be that card."""
    named = [device for device in devices if cards.matching(card, [device.stack.card])]
    if len(named) == len(devices) or any(_was_settled(device.stack) for device in named):
        return None
    if named:
        choice = " ".join(f"--backend {device.id}" for device in named)
        return f"{_CARD_PURPOSE}, so the others are tested too. To test only that card, use {choice}"
    tested = ", ".join(f"{device.id} is {device.stack.label}" for device in devices)
    installed = (stacks.identify(present).stack for present in hardware.installed())
    if any(_may_be(stack, card) for stack in (*(device.stack for device in devices), *installed)):
        return f"{_CARD_PURPOSE}, so nothing is recorded for {card!r}: {tested}. {_HOW_TO_CHOOSE}"
    raise UsageError(f"no device here is {card!r}: {tested}. {_CARD_PURPOSE}. {_HOW_TO_CHOOSE}")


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
            if warning := card_warning(self.card, devices):
                self.observer.warn(warning)
            self._checked = True


@dataclass(frozen=True)
class CardCheck:
    """Wraps an Observer, to check --card as soon as the devices are known and before any test."""

    card: str
    inner: Observer

    def planned(self, devices: Sequence[TestedDevice], tests: dict[str, int]) -> None:
        NamedCard(self.card, self.inner).check(devices)
        self.inner.planned(devices, tests)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)
