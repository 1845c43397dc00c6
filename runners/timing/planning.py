"""Which timers a built checkout has."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from gate.engine.declaration import Route
from gate.engine.devices import Device, api_of
from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.problems import VectorFactory
from gate.engine.timing.cells import Sweeps
from gate.runners import hardware, locks
from gate.runners.backends import cpu
from gate.runners.discovery import probe
from gate.runners.jobs import Job
from gate.runners.planning import Test
from gate.runners.process import WorkerContext
from gate.runners.remote import Limits, WorkerBackend
from gate.runners.suites import BUNDLED
from gate.runners.timing.commands import MAX_CELLS, CommandTimer
from gate.runners.timing.kernels import (
    Effort,
    KernelBenchmark,
    KernelTimer,
    benchmark_of,
    control_on,
    takes_a_control,
)
from gate.runners.timing.settings import BenchCommand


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
