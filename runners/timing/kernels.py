"""Timing declared kernels, and the bundled control beside them."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from gate.engine.attempts import time_limit_s
from gate.engine.backend import Fault
from gate.engine.cases import Case
from gate.engine.catalog import Catalog
from gate.engine.declaration import Route
from gate.engine.devices import Device
from gate.engine.errors import InfrastructureError
from gate.engine.investigation import outcome_of
from gate.engine.problems import TestVector, VectorFactory
from gate.engine.records.timings import CONTROL
from gate.engine.timing.cells import with_axes
from gate.runners import locks
from gate.runners.backends import BACKENDS
from gate.runners.planning import Test
from gate.runners.process import WorkerContext
from gate.runners.remote import Limits, WorkerBackend
from gate.runners.suites import BUNDLED
from gate.runners.timing.shots import Measurement, MeasurementError, Samples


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
