"""What `cargo bench` prints with Criterion.rs: its own lines, or those of `--output-format bencher`."""

import re
from collections.abc import Iterator

from gate.runners.parsers.logs import lines_of
from gate.runners.parsers.metrics import BenchmarkReport, Metric, Unreadable, by_run, make_metric, merged

_VALUE = r"(\d[\d.,]*|NaN|inf) ([^\s\]]{1,20})"
# The middle of the three is the estimate. A change since the last run has percentages, so it does not match.
_TIME = re.compile(rf"time:\s+\[{_VALUE} {_VALUE} {_VALUE}\]")
_BENCHER = re.compile(r"test (.{1,300}?) +\.\.\. bench: +(\d[\d.,]*) (\w{1,20})/iter")
_BEGUN = re.compile(r"Benchmarking (.{1,300}): Warming up")

SIGNATURE = re.compile(rf"{_TIME.pattern}|\.\.\. bench: +\d[\d.,]* \w+/iter")
# `cargo bench` also starts each test binary, which then runs no test.
IDLE_TESTS = re.compile(
    r"running \d+ tests?\s+(?:test .{1,400} \.\.\. (?:ignored|bench:).*\s+|i+(?: \d+/\d+)?\s+)*"
    r"test result: ok\. 0 passed; 0 failed;.*"
)


def read(text: str) -> BenchmarkReport:
    return BenchmarkReport(metrics=merged(_metrics(text)))


def read_runs(text: str) -> list[BenchmarkReport]:
    metrics = _metrics(text)
    return [BenchmarkReport(metrics=[metrics[index] for index in run]) for run in by_run(metrics)]


def _metrics(text: str) -> list[Metric]:
    lines = [line for line in lines_of(text) if line]
    if not (timed := list(_timed(lines))):
        raise Unreadable("it has no line such as `sum  time: [1.1 ms 1.2 ms 1.3 ms]`; run `cargo bench`")
    names = {metric.name for metric in timed}
    begun = dict.fromkeys(match[1] for match in map(_BEGUN.match, lines) if match)
    unfinished = (name for name in begun if name not in names)
    return timed + [make_metric(name, [], unit="s", problem="did not finish") for name in unfinished]


def _timed(lines: list[str]) -> Iterator[Metric]:
    for before, line in zip(["", *lines], lines, strict=False):
        if time := _TIME.search(line):
            name = line[: time.start()].strip() or before  # a long name has a line of its own
            if not name:
                raise Unreadable(f"no benchmark's name stands before {line[:80]!r}")
            yield make_metric(name, [time[3]], unit=time[4], direction="lower")
        elif row := _BENCHER.match(line):
            yield make_metric(row[1], [row[2]], unit=row[3], direction="lower")
