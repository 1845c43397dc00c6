"""Starting a pair's processes together. The bundled CPU kernels stand in for a card's."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from gate.engine.api.declaration import Route
from gate.engine.errors import DeviceUnavailable
from gate.runners.backends import cpu
from gate.runners.benchmark import kernels
from gate.runners.benchmark.measurements import TimerPair
from gate.runners.benchmark.stopwatch import ProcessStopwatch
from gate.runners.benchmark.telemetry import Monitor
from gate.runners.job import Quiet
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import WorkerBackend


@pytest.fixture
def open_when_timed(project, monkeypatch):
    """Time two pairs, and list how many processes had the device open as each one measured."""
    (device,), alive, counts = cpu.devices(), set(), []
    start, finish, time = WorkerBackend._start, WorkerBackend.finish, WorkerBackend.time

    def measure(*, room, starts_together=True):
        def limited_start(backend):
            alive.add(backend)
            if len(alive) > room:
                raise DeviceUnavailable("the card is in exclusive mode")
            return start(backend)

        monkeypatch.setattr(WorkerBackend, "_start", limited_start)
        monkeypatch.setattr(WorkerBackend, "finish", lambda b: alive.discard(b) or finish(b))
        monkeypatch.setattr(WorkerBackend, "time", lambda *a, **k: counts.append(len(alive)) or time(*a, **k))
        timer = kernels.bundled_timer(
            device, WorkerContext(project.root, variables=project.env), kernels.SMOKE
        )
        timer = replace(
            timer, device=replace(device, kind="gpu"), control=kernels.control_on(device, Route("cpu"))
        )
        check = SimpleNamespace(mismatch=lambda base, head: "")
        stopwatch = ProcessStopwatch(
            [TimerPair(timer, timer)], check, Monitor("a CPU"), Quiet(print), starts_together
        )
        for head_first in (False, True):
            (timing,) = stopwatch.pair(None, head_first=head_first, stage="screen").values()
            assert timing.loss is not None
        assert not alive
        return counts

    return measure


def test_both_sides_start_together_and_each_ends_once_it_has_measured(open_when_timed):
    assert open_when_timed(room=2) == [2, 1, 2, 1]


def test_a_card_that_takes_one_process_is_still_timed(open_when_timed):
    assert open_when_timed(room=1) == [1, 1, 1, 1]


def test_one_worker_means_one_process_at_a_time(open_when_timed):
    assert open_when_timed(room=2, starts_together=False) == [1, 1, 1, 1]


@pytest.mark.parametrize("starts_together", [True, False])
def test_a_process_that_follows_its_control_at_once_needs_no_long_warm_up(
    project, monkeypatch, starts_together
):
    (device,), warm_ups, time = cpu.devices(), [], WorkerBackend.time
    monkeypatch.setattr(
        WorkerBackend, "time", lambda *a, **k: warm_ups.append(k["effort"]["warm_up_s"]) or time(*a, **k)
    )
    timer = kernels.bundled_timer(device, WorkerContext(project.root, variables=project.env), kernels.SMOKE)
    timer = replace(timer, device=replace(device, kind="gpu"))
    benchmark = kernels.control_on(device, Route("cpu"))
    control = replace(timer, control=benchmark)
    own = replace(timer, benchmarks=[replace(benchmark, name="own")])
    pairs = [TimerPair(own, own, control=TimerPair(control, control))]
    check = SimpleNamespace(mismatch=lambda *_: "")

    ProcessStopwatch(pairs, check, Monitor("a CPU"), Quiet(print), starts_together).pair(
        None, head_first=False, stage="screen"
    )

    assert warm_ups == [0.2, 0.02 if starts_together else 0.2] * 2
