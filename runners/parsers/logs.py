"""What a reader finds in a test program's output.

Lines of a terminal session that are not the program's results: its command line, and signs of a crash.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from gate.engine.records import FAILING, Outcome

MAX_LINE_CHARS = 8000
NOT_RUN = "(not run)"  # in the place of a test's name, for all those that never ran
_ESCAPES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|\x1b\(B|[\x00-\x08\x0b\x0c\x0e-\x1f\ufeff]+")


_SIGNAL = (
    r"Segmentation fault|Aborted|Abort trap|Bus error|Illegal instruction|Floating point exception|Killed"
    r"|Terminated|Trace/breakpoint trap"
)
# Whole lines only, since people write "it used to end in a segmentation fault" around their results.
_SHELL_REPORT = re.compile(
    rf"(?:{_SIGNAL})(?:: \d+)?$|.*\(core dumped\)|(?:{_SIGNAL}) {{2,}}\S"
    rf"|\S+: (?:line \d+: )? *\d+ (?:{_SIGNAL})"
)
_CRASH = re.compile(
    rf"{_SHELL_REPORT.pattern}|(?:zsh:|\[\d+\] +\+? *\d+) (?i:{_SIGNAL}|abort|IOT instruction)"
    r"|fish: .* terminated by signal|\^C|(?:##\[error\]|Error: )Process completed with exit code 1[34]\d"
    # A CI system or Slurm has ended the job.
    r"|(?:##\[error\]|Error: )The (?:operation was cancell?ed|runner has received a shutdown)"
    r"|(?:##\[error\]|Error: )The (?:job|action) .*(?:exceeded|timed out)"
    r"|ERROR: Job failed: (?:canceled|execution took longer)|Aborted by \S|Build timed out"
    r"|(?:\[\S+\] )?(?:(?:slurmstepd\S*|srun): )?error: (?:\*\*\* (?:JOB|STEP) .* CANCELLED|Detected \d+ oom)"
    r"|\S+:\d+: (?:GGML_ASSERT\(|fatal error$|(?:CUDA|ROCm) error)|GGML_ASSERT: |(?:CUDA|ROCm) error: "
    r"|terminate called |libc\+\+abi: terminating|Fatal Python error: |==\d+==ERROR: \w+Sanitizer"
    r"|(?:main|llama_bench): error: |test_(?:prompt|gen): failed to decode"
)
_SETTING = re.compile(r"""(?<!\S)([A-Z_][A-Z0-9_]{0,99})=("[^"]*"|'[^']*'|\S*)""")


@dataclass(frozen=True)
class Row:
    name: str
    outcome: Outcome
    reason: str = ""
    device: str = ""  # the log's own word for where it ran, such as "Vulkan0"
    count: int = 1  # more, where a log only counts its tests
    time_us: float | None = None  # of one run, where the row was timed and not checked
    expected_to_fail: bool = False  # it is `skipped`, but it ran: pytest's xfail
    mode: str = field(default="", compare=False)  # what a pass means, if unusual: "should panic"
    whole_output: bool = field(default=False, compare=False)  # the reason is all that a program printed
    printed: str = field(default="", compare=False)  # by a test that passed, where the log tells whose it is

    def named_for(self, apis: list[str]) -> int | None:
        """A row counts for every backend, unless it is named for one, like vulkan::add or test_cuda_add."""
        name = self.name.lower()
        mentioned = [api for api in apis if api in name]
        if len(mentioned) != 1 or mentioned[0] in ("cpu", "blas"):
            return None
        leads = re.search(rf"(?:^|[:./\[-])(?:test_?)?{re.escape(mentioned[0])}(?![a-z])", name)
        return apis.index(mentioned[0]) if leads else None


@dataclass(frozen=True)
class Log:
    rows: list[Row] = field(default_factory=list)
    gap: str = ""  # why the log is not complete, if it shows that
    in_flight: str = ""  # the test that had started when it ended
    devices: dict[str, str] = field(default_factory=dict)  # the name of each, such as {"Vulkan0": "llvmpipe"}
    printed: str = ""  # what the tests printed, where the format wraps it
    stopped_early: str = ""  # why later tests never ran, and how to run them, if the program gave up
    architectures: dict[str, str] = field(default_factory=dict)  # by the same labels as `devices`
    commit: str = ""  # of the program, as printed
    time: str = ""  # when it ran, as printed
    filtered: bool = False  # it counts tests that a filter left out
    untimed_perf: bool = False  # test-backend-ops ran in perf mode, and printed no times

    @property
    def complete(self) -> bool:
        return not self.gap

    @property
    def failed(self) -> bool:
        return any(row.outcome in FAILING for row in self.rows)

    @property
    def failures(self) -> int:
        return sum(row.count for row in self.rows if row.outcome in FAILING)

    def __add__(self, later: "Log") -> "Log":
        return Log(
            self.rows + later.rows,
            self.gap or later.gap,
            self.in_flight or later.in_flight,
            self.devices | later.devices,
            "\n".join(filter(None, (self.printed, later.printed))),
            self.stopped_early or later.stopped_early,
            self.architectures | later.architectures,
            self.commit or later.commit,
            self.time or later.time,
            self.filtered or later.filtered,
            self.untimed_perf and later.untimed_perf,
        )


def plain(text: str) -> str:
    """Without colours and control characters."""
    return _ESCAPES.sub("", text)


def lines_of(text: str) -> list[str]:
    """Stripped lines. Of a very long one the two ends are kept, where names and verdicts are."""
    half = MAX_LINE_CHARS // 2
    lines = (line.strip() for line in plain(text).replace("\xa0", " ").splitlines())
    return [line if len(line) <= MAX_LINE_CHARS else f"{line[:half]} {line[-half:]}" for line in lines]


def distinct(rows: Iterable[Row], spelling: Callable[[str], str]) -> Iterator[Row]:
    """Under their names' new spelling. Programs repeat names, and a later pass must not hide a failure."""
    seen: Counter[str] = Counter()
    for row in rows:
        seen[name := spelling(row.name)] += 1
        yield replace(row, name=name if seen[name] == 1 else f"{name}[repeat:{seen[name]}]")


def is_a_shells_report(line: str) -> bool:
    """Of a program that died of a signal."""
    return _SHELL_REPORT.match(line) is not None


def is_crash(line: str) -> bool:
    return _CRASH.match(line) is not None


def crash_in(text: str) -> str:
    """The first line which shows that a program died."""
    return next(filter(is_crash, lines_of(text)), "")


def variables_for(program: str, line: str) -> dict[str, str] | None:
    """Those set in front of `program`, or None if the line does not start it."""
    if not (start := re.search(rf"{re.escape(program)}(?:\.exe)?(?: +-|$)", line)):
        return None
    return {name: value.strip("\"'") for name, value in _SETTING.findall(line[: start.start()])}
