"""The timers of a built checkout: for its declared kernels, its commands, and the bundled controls."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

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


TURNS = 14  # after the first sample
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
    return bundled_benchmark(CONTROL + device.id + suffix, device, choose_kernel(device), case)


def bundled_benchmark(name: str, device: Device, kernel: str, case: Case) -> KernelBenchmark:
    test = f"{device.backend}/{case.op}/{kernel}[{case.type}]"
    return KernelBenchmark(name, test, VectorFactory(Catalog(), case.op, case.type).of(case))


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
    is_card_warm: bool = False  # another process has just raised its clocks, so a short warm-up will do

    @property
    def name(self) -> str:
        return self.device.id

    @property
    def locks(self) -> list[str]:
        return [locks.key_of(self.device)]

    def measure(self, names: Collection[str] | None, *, without_graphs: Collection[str] = ()) -> Measurement:
        return measure_in_turns([(self, names)], without_graphs)[0]

    def backend(self) -> WorkerBackend:
        suite = BUNDLED if self.control else self.suite
        return WorkerBackend(self.device, self.route, suite, self.context, self.limits, is_timed=True)

    def chosen(self, names: Collection[str] | None) -> dict[str, KernelBenchmark]:
        selected = (benchmark for benchmark in self.benchmarks if names is None or benchmark.name in names)
        return {benchmark.name: benchmark for benchmark in (self.control, *selected) if benchmark}

    def sampling(
        self, backend: WorkerBackend, benchmark: KernelBenchmark, *, graphs: bool, first: bool, turns: int
    ) -> Iterator[Samples]:
        """Yield all that has been measured, after each turn."""
        test, vector = benchmark.test, benchmark.vector
        is_cold = first and self.device.kind == "gpu" and not self.is_card_warm
        warm_up_s = self.effort.first_warm_up_s if is_cold else self.effort.warm_up_s
        effort = {"warm_up_s": warm_up_s, "sample_s": self.effort.sample_s / (2 if turns else 1)}
        timeout_s = 2 * time_limit_s(self.limits.case_s, vector.case, self.device) + warm_up_s
        so_far = Samples(device=self.device, sweep=benchmark.sweep, axes=benchmark.axes)
        backend.use(BUNDLED if benchmark is self.control else self.suite)
        ask = partial(backend.time, test, vector, graphs=graphs, effort=effort, turns=turns)
        try:
            backend.start()
            for _ in range(1 + turns):
                began = time.monotonic()
                timed = backend.time_turn(timeout_s=timeout_s) if so_far.samples else ask(timeout_s=timeout_s)
                if benchmark is not self.control:
                    so_far = replace(so_far, cost_s=so_far.cost_s + time.monotonic() - began)
                if isinstance(timed, Fault):
                    yield replace(
                        so_far, samples=(), error=MeasurementError(outcome_of(timed.kind), timed.message)
                    )
                    return
                yield (so_far := replace(so_far, samples=(*so_far.samples, *timed[0]), method=timed[1]))
        except InfrastructureError as cause:
            yield replace(so_far, samples=(), error=MeasurementError("error", str(cause)))


def measure_in_turns(
    timers: Sequence[tuple[KernelTimer, Collection[str] | None]], without_graphs: Collection[str]
) -> list[Measurement]:
    """Time each one's benchmarks in a fresh process. Several take turns, a sample at a time.

    A CPU's speed changes within milliseconds, with whatever shares its core and its cache.
    """
    backends = [timer.resident or timer.backend() for timer, _ in timers]
    chosen = [timer.chosen(names) for timer, names in timers]
    sampled: list[dict[str, Samples]] = [{} for _ in timers]
    turns = TURNS if len(timers) > 1 else 0
    try:
        with ThreadPoolExecutor() as pool:
            pool.map(WorkerBackend.start, backends)  # an error comes again with the first benchmark
        for name in dict.fromkeys(chain.from_iterable(chosen)):
            graphs = name not in without_graphs
            sides = [
                (into, timer.sampling(backend, own[name], graphs=graphs, first=not into, turns=turns))
                for (timer, _), backend, own, into in zip(timers, backends, chosen, sampled, strict=True)
                if name in own
            ]
            for _ in range(1 + turns):
                for into, sampling in sides:
                    if samples := next(sampling, None):
                        into[name] = samples
    finally:
        for (timer, _), backend in zip(timers, backends, strict=True):
            if not timer.resident:
                backend.finish()
    return [
        Measurement(each, build_environment_of(timer.device))
        for (timer, _), each in zip(timers, sampled, strict=True)
    ]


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
    """Each test's benchmarks, without those that the device has no room for. An emulator gets none."""
    benchmarks: dict[Test, list[KernelBenchmark]] = {}
    for test in (test for test in tests if not (test.must_match or test.backend.device.is_emulated)):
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


def bundled_timer(device: Device, context: WorkerContext, effort: Effort) -> KernelTimer:
    """A timer with no benchmarks yet: on the same card if gate's backends reach it, else on the CPU."""
    route, reached = _control_device(device, context)
    return KernelTimer(
        device=reached,
        route=route,
        suite=BUNDLED,
        context=context,
        limits=Limits(),
        effort=effort,
        benchmarks=(),
    )


def control_for(device: Device, context: WorkerContext, effort: Effort, cleanup: ExitStack) -> KernelTimer:
    """A control in a process of its own."""
    timer = bundled_timer(device, context, effort)
    timer = replace(timer, control=control_on(timer.device, timer.route, "/apart"))
    if timer.device.kind == "gpu":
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
