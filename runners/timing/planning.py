"""Which timers a built checkout has."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from gate.engine.declaration import Route
from gate.engine.devices import Device
from gate.engine.errors import Outage, UsageError
from gate.engine.problems import Problems
from gate.engine.timing.cells import Sweeps
from gate.runners import hardware, locks
from gate.runners.backends import cpu
from gate.runners.discovery import BUNDLED, probe
from gate.runners.jobs import Job
from gate.runners.planning import Test
from gate.runners.process import Workplace
from gate.runners.remote import Limits, RemoteBackend
from gate.runners.timing.commands import MOST_CELLS, CommandTimer
from gate.runners.timing.kernels import Cell, Effort, KernelTimer, cell_of, control_on, takes_a_control
from gate.runners.timing.settings import BenchCommand


def cells_of(
    tests: Sequence[Test], sweeps: Sweeps, maker: Callable[[Test], Problems]
) -> dict[Test, list[Cell]]:
    """Without those that the device has no room for."""
    cells: dict[Test, list[Cell]] = {}
    for test in (test for test in tests if not test.twin):
        problems = maker(test)
        cases = filter(
            test.subject(problems, 0).has_room, sweeps.cases(test.kernel, problems, test.backend.device.kind)
        )
        with suppress(Outage):  # a reference that cannot make inputs has already failed its test
            cells[test] = [cell_of(test, problems.of(case)) for case in cases]
        if sum(map(len, cells.values())) > MOST_CELLS:
            raise UsageError(f"there are more than {MOST_CELLS:,} cells; narrow them with [[sweep]] or -k")
    return cells


def kernel_timer(
    job: Job, workplace: Workplace, backend: RemoteBackend, cells: Sequence[Cell], effort: Effort
) -> KernelTimer:
    return KernelTimer(
        device=backend.device,
        route=backend.route,
        suite=job.suite or "",
        workplace=workplace,
        limits=job.limits,
        effort=effort,
        cells=cells,
        control=control_on(backend.device) if takes_a_control(backend.route) else None,
    )


def command_timers(
    job: Job, benches: Sequence[BenchCommand], workplace: Workplace, reachable: Callable[[str], list[Device]]
) -> Iterator[CommandTimer]:
    """A command that names no backend is run whatever --backend says, since it may be for that one."""
    wanted = {hardware.api_of(name) for name in job.backend_names}
    for bench in benches:
        if not (wanted and bench.backend) or hardware.api_of(bench.backend) in wanted:
            for point in bench.points:
                yield CommandTimer(bench=bench, point=point, workplace=workplace, reachable=reachable)


def control_for(device: Device, workplace: Workplace, effort: Effort, owned: ExitStack) -> KernelTimer:
    """A bundled kernel in a process of its own, on the same card if gate's backends reach it."""
    api = hardware.api_of(device.backend)
    modules = [] if device.kind == "cpu" else ["cuda", "vulkan"] if api == "cuda" else ["vulkan"]
    found = ((Route(module), probe(Route(module), workplace).devices) for module in modules)
    on_card = ((route, one) for route, devices in found for one in hardware.fitting(device, devices))
    route, own = next(on_card, None) or (Route("cpu"), cpu.devices()[0])
    timer = KernelTimer(
        device=own,
        route=route,
        suite=BUNDLED,
        workplace=workplace,
        limits=Limits(),
        effort=effort,
        cells=(),
        control=replace(control := control_on(own), name=f"{control.name}/apart"),
    )
    if own.kind == "gpu":
        return timer
    # On the processor an idle worker takes nothing from a command, so one serves throughout.
    owned.callback((backend := timer.backend()).finish)
    (timer := replace(timer, resident=backend)).shoot(None)  # its first figure is a cold one
    return timer


def with_private_locks(workplace: Workplace, folder: str) -> Workplace:
    """For processes under a lock that this job holds alone, which would otherwise wait for it."""
    return replace(workplace, variables=workplace.variables | {locks.FOLDER_VARIABLE: folder})
