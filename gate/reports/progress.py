"""A run as it goes: live bars on a terminal, and plain lines in a log."""

import math
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.status import Status
from rich.table import Column
from rich.text import Text

from gate.engine.records import FAILING, Result, TestedDevice
from gate.engine.text import counted
from gate.reports.document import one_line, styled, terminal

REPORT_EVERY_S = 60


class LogDisplay:
    """One plain line for each test."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._lock = threading.Lock()
        self._warned: set[str] = set()
        self._total, self._done = 0, 0
        self._began = self._reported = time.monotonic()

    def planned(self, devices: Sequence[TestedDevice], tests: dict[str, int]) -> None:
        self._total, self._done = sum(tests.values()), 0
        self._began = self._reported = time.monotonic()
        for device in devices:
            count = tests[device.id]
            where = f"{device.stack.label}, {device.stack.driver}"
            self._print(Text(one_line(f"{device.id}: {counted(count, 'test')} on {where}")))

    def began(self, device: str, test: str) -> None:
        pass

    def finished(self, result: Result) -> None:
        with self._lock:
            self._done += 1
            count = f"[{self._done:>{len(str(self._total))}}/{self._total}] "
            self._print(Text(count) + _line(result))
            self._report_time_left()

    def _report_time_left(self) -> None:
        now = time.monotonic()
        if now - self._reported >= REPORT_EVERY_S and self._done < self._total:
            self._reported = now
            minutes = math.ceil((now - self._began) * (self._total / self._done - 1) / 60)
            self._print(Text(f"{self._done:,} of {self._total:,} tests are done; about {minutes} min to go"))

    def note(self, message: str, *, transient: bool = False) -> None:
        self._print(Text(one_line(message)))

    def warn(self, message: str) -> None:
        if message not in self._warned:  # a bisection makes many runs
            self._warned.add(message)
            self._print(Text(f"warning: {one_line(message)}", "yellow"))

    def _print(self, text: Text) -> None:
        with suppress(OSError):  # a closed terminal must not cost the run its results
            self._console.print(text, soft_wrap=True)


class LiveDisplay(LogDisplay):
    """One bar for each device. Only what went wrong stays on the screen."""

    def __init__(self, progress: Progress) -> None:
        super().__init__(progress.console)
        self._progress = progress
        self._starting = progress.add_task(
            "starting", total=None, failing="", test="loading the suite and finding devices"
        )
        self._tasks: dict[str, TaskID] = {}
        self._failing: Counter[str] = Counter()

    def planned(self, devices: Sequence[TestedDevice], tests: dict[str, int]) -> None:
        super().planned(devices, tests)
        self._progress.remove_task(self._starting)
        for device in devices:
            total = tests[device.id]
            self._tasks[device.id] = self._progress.add_task(device.id, total=total, failing="", test="")

    def began(self, device: str, test: str) -> None:
        self._progress.update(self._tasks[device], test=one_line(test))

    def finished(self, result: Result) -> None:
        task = self._tasks[result.device]
        self._progress.update(task, advance=1, test="")
        if result.outcome in FAILING:
            self._failing[result.device] += 1
            self._progress.update(task, failing=f"{self._failing[result.device]} failing")
        if result.outcome in FAILING or result.outcome == "error":
            self._print(_line(result))


def _line(result: Result) -> Text:
    effort = f"{counted(result.cases, 'case')}, {result.duration_s:.1f} s"
    if result.declined:
        effort += f", {result.declined} declined"
    detail = effort if result.outcome == "pass" else (result.reason or "").partition("\n")[0]
    return styled(result.outcome) + Text(" " + one_line(f"{result.test} on {result.device}: {detail}"))


class StepDisplay(LogDisplay):
    """For a command that ends in a full report: only its steps, and on a terminal the current test."""

    def __init__(self, console: Console, status: Status) -> None:
        super().__init__(console)
        self._status = status

    def began(self, device: str, test: str) -> None:
        self._status.update(Text(one_line(f"[{self._done}/{self._total}] {test}")))

    def finished(self, result: Result) -> None:
        with self._lock:
            self._done += 1
            self._report_time_left()

    def note(self, message: str, *, transient: bool = False) -> None:
        self._status.update(Text(one_line(message)))
        if not (self._console.is_terminal and transient):
            super().note(message)


@contextmanager
def step_display() -> Iterator[StepDisplay]:
    """On standard error, so that the verdict is the first line of the output."""
    console = terminal(stderr=True)
    with console.status("") if console.is_terminal else nullcontext(Status("")) as status:
        yield StepDisplay(console, status)


@contextmanager
def progress_display() -> Iterator[LogDisplay]:
    console = terminal()
    if not console.is_terminal or console.is_dumb_terminal:
        yield LogDisplay(console)
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[failing]}", "bold red", markup=False),
        TextColumn("{task.fields[test]}", "dim", markup=False, table_column=Column(ratio=1, no_wrap=True)),
    )
    with Progress(*columns, console=console, transient=True, expand=True, refresh_per_second=5) as progress:
        yield LiveDisplay(progress)
