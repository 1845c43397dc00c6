"""The timers of a built checkout: for its declared kernels, its commands, and the bundled controls."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace

from gate.engine.api.declaration import Route
from gate.engine.benchmark.sweeps import Sweeps, with_axes
from gate.engine.case import Case
from gate.engine.cases.vectors import TestVector, VectorFactory
from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.hardware.devices import Device, api_of
from gate.engine.judging.kernel_under_test import Fault, time_limit_s
from gate.engine.ops.registry import Catalog
from gate.engine.records.benchmark import CONTROL
from gate.engine.testing.reproduce import outcome_of
from gate.runners.backends import card_backends, cpu, spec_of
from gate.runners.benchmark.commands import MAX_BENCHMARKS, CommandTimer
from gate.runners.benchmark.measurements import Measurement, MeasurementError, Samples
from gate.runners.config.project import BUNDLED
from gate.runners.config.schema import BenchCommand
from gate.runners.job import Job
from gate.runners.run.plan import Test
from gate.runners.system import hardware, locks
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import Limits, WorkerBackend
from gate.runners.worker.discovery import probe


@dataclass(frozen=True)
class Effort:
    time_cap_s: float  # for the pairs after the first pass
    sample_s: float
    warm_up_s: float  # for each benchmark
    first_warm_up_s: float  # the warm-up of the first in a process, while a card's clocks rise


SMOKE = Effort(time_cap_s=120, sample_s=0.004, warm_up_s=0.02, first_warm_up_s=0.2)
FULL = Effort(time_cap_s=1800, sample_s=0.02, warm_up_s=0.1, first_warm_up_s=1.0)


@dataclass(frozen=True)
class KernelBenchmark:
    name: str
    test: str
    vector: TestVector
    sweep: str = ""
    axes: dict[str, str] = field(default_factory=dict)


def benchmark_of(test: Test, vector: TestVector) -> KernelBenchmark:
    device, shape = test.backend.device, vector.case.shape
    suffix = f"@{device.id.partition('/')[0]}" if device.index else ""
    fixed = {dim: size for dim, size in shape.items() if dim != "batch"}
    axes = {"type": test.kernel.type_label(test.type)} | (
        {"batch": str(shape["batch"])} if "batch" in shape else {}
    )
    sweep = with_axes(test.kernel.id, fixed) + suffix
    return KernelBenchmark(with_axes(test.id, shape) + suffix, test.id, vector, sweep, axes)


def control_on(device: Device, route: Route, suffix: str = "") -> KernelBenchmark | None:
    """A bundled kernel, which no change to the project can touch. A program or libggml has none."""
    if not (choose_kernel := spec_of(route.module).control):
        return None
    rows, cols = (4096, 4096) if device.kind == "gpu" else (128, 1024)
    case = Case("matmul", "Q8_0", {"rows": rows, "cols": cols, "batch": 1})
    test = f"{device.backend}/matmul/{choose_kernel(device)}[{case.type}]"
    vector = VectorFactory(Catalog(), case.op, case.type).of(case)
    return KernelBenchmark(CONTROL + device.id + suffix, test, vector)


@dataclass(frozen=True, kw_only=True)
class KernelTimer:
    """Times one device's benchmarks. The control comes first, before any of the project's code is loaded."""

    device: Device
    route: Route
    suite: str
    context: WorkerContext
    limits: Limits
    effort: Effort
    benchmarks: Sequence[KernelBenchmark]
    control: KernelBenchmark | None = None
    resident: WorkerBackend | None = None  # used in place of a fresh process

    @property
    def name(self) -> str:
        return self.device.id

    @property
    def locks(self) -> list[str]:
        return [locks.key_of(self.device)]

    def measure(self, names: Collection[str] | None, *, without_graphs: Collection[str] = ()) -> Measurement:
        backend, sampled = self.resident or self.backend(), dict[str, Samples]()
        selected = [benchmark for benchmark in self.benchmarks if names is None or benchmark.name in names]
        try:
            for benchmark in [self.control, *selected] if self.control else selected:
                backend.use(BUNDLED if benchmark is self.control else self.suite)
                graphs = benchmark.name not in without_graphs
                sampled[benchmark.name] = self._time(backend, benchmark, graphs, first=not sampled)
        finally:
            if not self.resident:
                backend.finish()
        return Measurement(sampled, build_environment_of(self.device))

    def backend(self) -> WorkerBackend:
        return WorkerBackend(self.device, self.route, self.suite, self.context, self.limits, is_timed=True)

    def _time(
        self, backend: WorkerBackend, benchmark: KernelBenchmark, graphs: bool, *, first: bool
    ) -> Samples:
        test, vector = benchmark.test, benchmark.vector
        is_cold = first and self.device.kind == "gpu"
        warm_up_s = self.effort.first_warm_up_s if is_cold else self.effort.warm_up_s
        effort = {"warm_up_s": warm_up_s, "sample_s": self.effort.sample_s}
        timeout_s = 2 * time_limit_s(self.limits.case_s, vector.case, self.device) + warm_up_s
        samples: Sequence[float] = ()
        method, error, began = "", None, time.monotonic()
        try:
            backend.start()
            began = time.monotonic()
            timed = backend.time(test, vector, graphs=graphs, effort=effort, timeout_s=timeout_s)
            if isinstance(timed, Fault):
                error = MeasurementError(outcome_of(timed.kind), timed.message)
            else:
                samples, method = timed
        except InfrastructureError as cause:
            error = MeasurementError("error", str(cause))
        return Samples(
            device=self.device,
            samples=tuple(samples),
            error=error,
            method=method,
            sweep=benchmark.sweep,
            axes=benchmark.axes,
            cost_s=0.0 if benchmark is self.control else time.monotonic() - began,
        )


def build_environment_of(device: Device) -> dict[str, str]:
    return {
        "card": device.name,
        "card UUID": device.uuid,
        "driver": f"{device.driver_family} {device.driver_version}".strip(),
        "toolchain": device.compiler,
        "build flags": device.build_flags,
        "power profile": device.power_profile,
    }


def benchmarks_of(
    tests: Sequence[Test], sweeps: Sweeps, vectors_for: Callable[[Test], VectorFactory]
) -> dict[Test, list[KernelBenchmark]]:
    """Each test's benchmarks, without those that the device has no room for."""
    benchmarks: dict[Test, list[KernelBenchmark]] = {}
    for test in (test for test in tests if not test.must_match):
        vectors = vectors_for(test)
        swept = sweeps.cases(test.kernel, vectors, test.backend.device.kind)
        cases = filter(test.subject(vectors, 0).has_room, swept)
        with suppress(InfrastructureError):  # a reference that cannot make inputs has already failed its test
            benchmarks[test] = [benchmark_of(test, vectors.of(case)) for case in cases]
        if sum(map(len, benchmarks.values())) > MAX_BENCHMARKS:
            raise UsageError(
                f"there are over {MAX_BENCHMARKS:,} benchmarks; narrow them with [[sweep]] or -k"
            )
    return benchmarks


def kernel_timer(
    job: Job,
    context: WorkerContext,
    backend: WorkerBackend,
    benchmarks: Sequence[KernelBenchmark],
    effort: Effort,
) -> KernelTimer:
    return KernelTimer(
        device=backend.device,
        route=backend.route,
        suite=job.suite or "",
        context=context,
        limits=job.limits,
        effort=effort,
        benchmarks=benchmarks,
        control=control_on(backend.device, backend.route),
    )


def command_timers(
    job: Job,
    benches: Sequence[BenchCommand],
    context: WorkerContext,
    reachable: Callable[[str], list[Device]],
) -> Iterator[CommandTimer]:
    """A command that names no backend is run whatever --backend says, since it may be for that one."""
    wanted = {api_of(name) for name in job.backend_names}
    for bench in benches:
        is_wanted = not (wanted and bench.backend) or api_of(bench.backend) in wanted
        if is_wanted and job.runs_command(bench.name, bench.backends):
            for point in bench.points:
                yield CommandTimer(bench=bench, point=point, context=context, reachable=reachable)


def control_for(device: Device, context: WorkerContext, effort: Effort, cleanup: ExitStack) -> KernelTimer:
    """A control in a process of its own: on the same card if gate's backends reach it, else on the CPU."""
    route, control_device = _control_device(device, context)
    timer = KernelTimer(
        device=control_device,
        route=route,
        suite=BUNDLED,
        context=context,
        limits=Limits(),
        effort=effort,
        benchmarks=(),
        control=control_on(control_device, route, "/apart"),
    )
    if control_device.kind == "gpu":
        return timer
    # On the CPU an idle worker takes nothing from a command, so one serves throughout.
    backend = timer.backend()
    cleanup.callback(backend.finish)
    timer = replace(timer, resident=backend)
    timer.measure(None)  # the first measurement is a cold one
    return timer


def _control_device(device: Device, context: WorkerContext) -> tuple[Route, Device]:
    if device.kind != "cpu":
        for name, spec in card_backends().items():
            if spec.control and (spec.any_vendor or name == api_of(device.backend)):
                same_card = hardware.fitting(device, probe(Route(name), context).devices)
                if same_card:
                    return Route(name), same_card[0]
    return Route("cpu"), cpu.devices()[0]


def with_private_locks(context: WorkerContext, folder: str) -> WorkerContext:
    """A context with its own lock folder, for processes that run under a lock that this job holds."""
    return replace(context, variables=context.variables | {locks.FOLDER_VARIABLE: folder})
