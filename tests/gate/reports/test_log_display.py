from io import StringIO
from types import SimpleNamespace

from rich.console import Console

from gate.engine.records import Result
from gate.reports import progress
from gate.reports.progress import LogDisplay


def test_each_warning_is_printed_once():
    output = StringIO()
    display = LogDisplay(Console(file=output, color_system=None))

    for message in ("stale build", "no such kernel", "stale build"):
        display.warn(message)

    assert output.getvalue() == "warning: stale build\nwarning: no such kernel\n"


def test_a_long_run_says_about_once_a_minute_how_long_is_left(monkeypatch):
    clock, output = SimpleNamespace(now=0), StringIO()
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    display = LogDisplay(Console(file=output, color_system=None))
    display.planned([], {"cpu:0": 6})

    for _ in range(6):
        clock.now += 40
        display.finished(Result(test="cpu/silu", backend="cpu", device="cpu:0", outcome="pass", cases=1))

    assert [line for line in output.getvalue().splitlines() if not line.startswith("[")] == [
        "2 of 6 tests are done; about 3 min to go",
        "4 of 6 tests are done; about 2 min to go",
    ]
