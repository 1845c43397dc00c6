"""Several workers on one device."""

import os
import signal
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest

from gate.engine.errors import Interrupted
from gate.engine.hardware.devices import Device
from gate.runners.run import parallel

SUITE = """
    import fcntl, os, pathlib, signal, time
    import numpy as np
    import gate

    HERE = pathlib.Path(__file__).parent
    SMALL = {"cols": gate.Limit(max=40)}

    def meet(name):
        (HERE / f"{name}.began").write_text(str(os.getpid()))
        deadline = time.monotonic() + 15
        while len(list(HERE.glob("*.began"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)

    @gate.kernel(op="convert", backend="cpu", types="F16", limits=SMALL)
    def convert(case, x, out):
        CONVERT
        out[:] = x

    @gate.kernel(op="silu", backend="cpu", limits=SMALL)
    def silu(case, x, out):
        out[:] = x / (1 + np.exp(-x.astype(np.float64)))
        SILU
"""


def write_suite(project, *, convert="pass", silu="pass"):
    project.write("gate_suite.py", SUITE.replace("CONVERT", convert).replace("SILU", silu))


def without_times(run):
    return [{**result, "duration_s": 0} for result in run["results"]]


@pytest.mark.slow
def test_several_workers_run_at_once_and_give_the_results_of_one(project):
    write_suite(project, convert="meet('convert')", silu="meet('silu'); out[:, 33:] = 7")

    shared = project.run("--workers", 2)
    pids = {path.read_text() for path in project.root.glob("*.began")}
    for saved in (project.root / ".gate/cases").iterdir():
        saved.unlink()
    alone = project.run("--workers", 1)

    assert len(pids) == 2
    assert (shared.code, alone.code) == (1, 1)
    assert without_times(shared.run) == without_times(alone.run)
    assert shared.out.count("[2/2]") == 1


@pytest.mark.slow
def test_a_crash_that_repeats_alone_is_the_kernels(project):
    write_suite(project, silu="case.cols > 33 and os.abort()")

    ran = project.run("--workers", 2)

    assert (ran.code, list(ran.outcomes.values())) == (1, ["pass", "crash"])


@pytest.mark.slow
def test_a_crash_that_happens_only_beside_other_workers_is_neither_a_failure_nor_a_pass(project):
    # The other worker holds the lock for as long as it lives, and waits until this one has met that.
    hold = "HELD.closed or (fcntl.flock(HELD, fcntl.LOCK_EX), meet('convert'), wait_for_the_case())"
    take = "meet('silu'); fcntl.flock(open(HERE / 'lock'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    write_suite(project, convert=hold, silu=take)
    with (project.root / "gate_suite.py").open("a") as suite:
        suite.write("HELD = open(HERE / 'lock', 'a')\n")
        suite.write("def wait_for_the_case():\n")
        suite.write("    while not list(HERE.glob('.gate/cases/*.npz')): time.sleep(0.05)\n")

    ran = project.run("--workers", 2, "--timeout", 120)

    result = ran.results["cpu/silu/silu[F32]"]
    assert (ran.code, result["outcome"]) == (3, "error")
    assert "workers = 1" in result["reason"]


@pytest.mark.slow
def test_the_tests_of_a_copy_that_is_killed_run_again(project):
    write_suite(project, silu="meet('silu'); (HERE / 'go').exists() or time.sleep(15)")
    process = project.start("run", "--workers", 2)
    while not (project.root / "silu.began").exists():
        time.sleep(0.05)

    for child in psutil.Process(process.pid).children():
        with suppress(psutil.NoSuchProcess):  # one that has ended has no command line
            if child.cmdline()[-3:] == ["run", "--workers", "2"]:
                child.kill()
    (project.root / "go").touch()
    (project.root / "other.began").touch()
    out, _ = process.communicate(timeout=120)

    assert process.returncode == 0
    assert "PASSED: 2 pass" in out


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_stopping_gate_leaves_no_process(project, number):
    write_suite(project, convert="meet('convert'); time.sleep(99)", silu="meet('silu'); time.sleep(99)")
    process = project.start("run", "--workers", 2, "--timeout", 200)
    while len(list(project.root.glob("*.began"))) < 2:
        time.sleep(0.05)
    family = psutil.Process(process.pid).children(recursive=True)

    process.send_signal(number)
    process.communicate(timeout=60)

    assert process.returncode == (3 if number == signal.SIGTERM else -number)
    _, left = psutil.wait_procs(family, timeout=10)
    assert [each for each in left if each.status() != psutil.STATUS_ZOMBIE] == []


def test_the_default_count_follows_the_cores_and_the_smallest_card(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12))
    monkeypatch.setattr(parallel, "HOST_BYTES", 1)
    large = Device("cuda", 0, "large", "gpu", 80 << 30, 80 << 30)

    assert parallel.worker_count(100, [large], None) == 12
    assert parallel.worker_count(100, [large, replace(large, memory_bytes=6 << 30)], None) == 3
    assert (parallel.worker_count(6, [large], None), parallel.worker_count(6, [], None)) == (6, 3)
    assert parallel.worker_count(100, [large], 20) == 20
    assert parallel.worker_count(1, [large], 20) == 1


def test_a_large_case_waits_for_the_memory_that_another_copy_holds():
    stop = threading.Event()
    stop.set()  # so that waiting raises

    def fits_beside(memory, **case):
        if not (child := os.fork()):
            try:
                with replace(memory, _lock=threading.Lock()).reserved(**case):
                    os._exit(0)
            except Interrupted:
                os._exit(1)
        return os.waitpid(child, 0)[1] == 0

    with tempfile.TemporaryFile() as file:
        memory = parallel.SharedMemory(file, 8, stop, total_bytes=1000)
        with memory.reserved(host_bytes=300, card_share=0):
            assert fits_beside(memory, host_bytes=150, card_share=0)
            assert not fits_beside(memory, host_bytes=300, card_share=0)
            assert not fits_beside(memory, host_bytes=1, card_share=0.3)
        assert fits_beside(memory, host_bytes=900, card_share=0)


def test_large_groups_start_early_and_never_all_at_once():
    groups = [parallel.Group(number, is_large=number >= 3) for number in range(8)]
    schedule = parallel.Schedule(groups)

    taken = [schedule.next_for(copy).number for copy in "abcddadd"]

    assert taken == [3, 4, 5, 0, 1, 6, 2, 7]


def test_a_block_format_stays_with_the_copy_that_compiled_it():
    formats = ["Q4_0", "Q8_0", "Q4_0", "Q8_0", "Q4_0"]
    schedule = parallel.Schedule([parallel.Group(*entry) for entry in enumerate(formats)])

    assert [schedule.next_for(copy).number for copy in "abbab"] == [0, 1, 3, 2, 4]
