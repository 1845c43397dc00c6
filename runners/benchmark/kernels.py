"""Timing declared kernels, and the bundled control beside them.

Which timers a built checkout has.
"""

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
from gate.runners.backends import BACKENDS, cpu
from gate.runners.benchmark.commands import MAX_CELLS, CommandTimer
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
    time_cap_s: float  # for the pairs after the screen
    sample_s: float
    warm_up_s: float  # for each cell
    waking_s: float  # for the first in a process, while a card's clocks rise


SMOKE = Effort(time_cap_s=120, sample_s=0.004, warm_up_s=0.02, waking_s=0.2)
FULL = Effort(time_cap_s=1800, sample_s=0.02, warm_up_s=0.1, waking_s=1.0)


@dataclass(frozen=True)
class KernelBenchmark:
    name: str
    test: str
    vector: TestVector
    sweep: str = ""
    axes: dict[str, str] = field(default_factory=dict)


def benchmark_of(test: Test, vector: TestVector) -> KernelBenchmark:
    device, shape = test.backend.device, vector.case.shape
    where = f"@{device.id.partition('/')[0]}" * bool(device.index)
    fixed = {dim: size for dim, size in shape.items() if dim != "batch"}
    axes = {"type": test.type} | ({"batch": str(shape["batch"])} if "batch" in shape else {})
    return KernelBenchmark(
        with_axes(test.id, shape) + where, test.id, vector, with_axes(test.kernel.id, fixed) + where, axes
    )


def control_on(device: Device) -> KernelBenchmark:
    """A bundled kernel, which no change to the project can touch."""
    rows, cols = (4096, 4096) if device.kind == "gpu" else (128, 1024)
    case = Case("matmul", "Q8_0", {"rows": rows, "cols": cols, "batch": 1})
    test = f"{device.backend}/matmul/{_control_kernel(device)}[{case.type}]"
    return KernelBenchmark(CONTROL + device.id, test, VectorFactory(Catalog(), case.op, case.type).of(case))


def _control_kernel(device: Device) -> str:
    """One that loads a card as a project's kernels do, wherever that is sure to run."""
    if device.backend != "vulkan":
        return "matvec" if device.backend == "cuda" else "matmul"
    offered = device.properties
    roomy = offered.get("max_workgroup_size", 0) >= 256 and offered.get("max_shared_bytes", 0) >= 32 << 10
    tuned = device.kind == "gpu" and "subgroupArithmetic" in device.features and roomy
    return "matvec" if tuned else "matvec_plain"


@dataclass(frozen=True, kw_only=True)
class KernelTimer:
    """One device's cells. With `control`, that is timed first, before any of the project's code is loaded."""

    device: Device
    route: Route
    suite: str
    context: WorkerContext
    limits: Limits
    effort: Effort
    cells: Sequence[KernelBenchmark]
    control: KernelBenchmark | None = None
    resident: WorkerBackend | None = None  # used in place of a fresh process

    @property
    def name(self) -> str:
        return self.device.id

    @property
    def locks(self) -> list[str]:
        return [locks.key_of(self.device)]

    def measure(self, cells: Collection[str] | None, *, without_graphs: Collection[str] = ()) -> Measurement:
        backend, sampled = self.resident or self.backend(), dict[str, Samples]()
        try:
            for cell in filter(None, [self.control, *self.cells]):
                if cell is self.control or cells is None or cell.name in cells:
                    backend.use(BUNDLED if cell is self.control else self.suite)
                    graphs = cell.name not in without_graphs
                    sampled[cell.name] = self._time(backend, cell, graphs, first=not sampled)
        finally:
            if not self.resident:
                backend.finish()
        return Measurement(sampled, build_environment_of(self.device))

    def backend(self) -> WorkerBackend:
        return WorkerBackend(self.device, self.route, self.suite, self.context, self.limits)

    def _time(self, backend: WorkerBackend, cell: KernelBenchmark, graphs: bool, *, first: bool) -> Samples:
        waking = first and self.device.kind == "gpu"
        warm_up_s = self.effort.waking_s if waking else self.effort.warm_up_s
        samples: Sequence[float] = ()
        method, trouble, began = "", None, time.monotonic()
        try:
            backend.start()
            began = time.monotonic()
            timed = backend.time(
                cell.test,
                cell.vector,
                graphs=graphs,
                effort={"warm_up_s": warm_up_s, "sample_s": self.effort.sample_s},
                timeout_s=2 * time_limit_s(self.limits.case_s, cell.vector.case, self.device) + warm_up_s,
            )
            if isinstance(timed, Fault):
                trouble = MeasurementError(outcome_of(timed.kind), timed.message)
            else:
                samples, method = timed
        except InfrastructureError as outage:
            trouble = MeasurementError("error", str(outage))
        return Samples(
            device=self.device,
            samples=tuple(samples),
            trouble=trouble,
            method=method,
            sweep=cell.sweep,
            axes=cell.axes,
            cost_s=0.0 if cell is self.control else time.monotonic() - began,
        )


def takes_a_control(route: Route) -> bool:
    """Through a program or libggml, a worker has no kernel of gate's."""
    return route.module in BACKENDS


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
    tests: Sequence[Test], sweeps: Sweeps, maker: Callable[[Test], VectorFactory]
) -> dict[Test, list[KernelBenchmark]]:
    """Without those that the device has no room for."""
    cells: dict[Test, list[KernelBenchmark]] = {}
    for test in (test for test in tests if not test.twin):
        vectors = maker(test)
        cases = filter(
            test.subject(vectors, 0).has_room, sweeps.cases(test.kernel, vectors, test.backend.device.kind)
        )
        with suppress(InfrastructureError):  # a reference that cannot make inputs has already failed its test
            cells[test] = [benchmark_of(test, vectors.of(case)) for case in cases]
        if sum(map(len, cells.values())) > MAX_CELLS:
            raise UsageError(f"there are more than {MAX_CELLS:,} cells; narrow them with [[sweep]] or -k")
    return cells


def kernel_timer(
    job: Job, context: WorkerContext, backend: WorkerBackend, cells: Sequence[KernelBenchmark], effort: Effort
) -> KernelTimer:
    return KernelTimer(
        device=backend.device,
        route=backend.route,
        suite=job.suite or "",
        context=context,
        limits=job.limits,
        effort=effort,
        cells=cells,
        control=control_on(backend.device) if takes_a_control(backend.route) else None,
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
        if not (wanted and bench.backend) or api_of(bench.backend) in wanted:
            for point in bench.points:
                yield CommandTimer(bench=bench, point=point, context=context, reachable=reachable)


def control_for(device: Device, context: WorkerContext, effort: Effort, owned: ExitStack) -> KernelTimer:
    """A bundled kernel in a process of its own, on the same card if gate's backends reach it."""
    api = api_of(device.backend)
    modules = [] if device.kind == "cpu" else ["cuda", "vulkan"] if api == "cuda" else ["vulkan"]
    found = ((Route(module), probe(Route(module), context).devices) for module in modules)
    on_card = ((route, one) for route, devices in found for one in hardware.fitting(device, devices))
    route, own = next(on_card, None) or (Route("cpu"), cpu.devices()[0])
    timer = KernelTimer(
        device=own,
        route=route,
        suite=BUNDLED,
        context=context,
        limits=Limits(),
        effort=effort,
        cells=(),
        control=replace(control := control_on(own), name=f"{control.name}/apart"),
    )
    if own.kind == "gpu":
        return timer
    # On the processor an idle worker takes nothing from a command, so one serves throughout.
    owned.callback((backend := timer.backend()).finish)
    (timer := replace(timer, resident=backend)).measure(None)  # its first figure is a cold one
    return timer


def with_private_locks(context: WorkerContext, folder: str) -> WorkerContext:
    """For processes under a lock that this job holds alone, which would otherwise wait for it."""
    return replace(context, variables=context.variables | {locks.FOLDER_VARIABLE: folder})
