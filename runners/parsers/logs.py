"""What a parser finds in a test program's output, and the text helpers that parsers share."""

import csv
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from gate.engine.records import FAILING, Outcome

MAX_LINE_CHARS = 8000
MAX_SKIPPED = 0.5  # the share of a backend's tests that may skip
NOT_RUN = "(not run)"  # one test name for all the tests that never ran

_MARGIN = re.compile(r"^(?:(?:> ?)+|[\d-]{10}T[\d:.]{16}Z )", re.M)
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
    """One test in a log."""

    name: str
    outcome: Outcome
    reason: str = ""
    device: str = ""  # the log's label for it, such as "Vulkan0"
    count: int = 1  # more, where a log only counts its tests
    time_us: float | None = None  # of one run, where the row was timed and not checked
    expected_to_fail: bool = False  # it is `skipped`, but it ran: pytest's xfail
    mode: str = field(default="", compare=False)  # what a pass means, if unusual: "should panic"
    whole_output: bool = field(default=False, compare=False)  # the reason is all that a program printed
    printed: str = field(default="", compare=False)  # a passing test's output, if the log attributes it


@dataclass(frozen=True)
class Log:
    """One run of a test program."""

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
    selection: str = ""  # the tests that it was filtered to, as a -k expression, if the log shows them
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
        )


@dataclass(frozen=True)
class CommandOutput:
    """What is known of a `[[test]]` command besides its log."""

    command: str
    root: Path  # where it ran
    console: str  # standard output, then standard error
    stderr: str
    signal: str  # the one that killed it, if any


def plain(text: str) -> str:
    """The text without colours and control characters."""
    return _ESCAPES.sub("", text)


def lines_of(text: str) -> list[str]:
    """Stripped lines. Of a very long one the two ends are kept, where names and verdicts are."""
    half = MAX_LINE_CHARS // 2
    lines = (line.strip() for line in plain(text).replace("\xa0", " ").splitlines())
    return [line if len(line) <= MAX_LINE_CHARS else f"{line[:half]} {line[-half:]}" for line in lines]


def without_margins(text: str) -> str:
    """The text without the `>` of a quotation, or the timestamps of a GitHub Actions log."""
    return _MARGIN.sub("", text)


def cells_of(line: str, delimiter: str) -> list[str]:
    """The cells of one line of CSV."""
    return next(csv.reader([line[:MAX_LINE_CHARS]], delimiter=delimiter, skipinitialspace=True), [])


def column_names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip().lower().removeprefix("#").strip()) for cell in cells]


def is_signal_report(line: str) -> bool:
    """Whether a shell says in this line that a program died of a signal."""
    return _SHELL_REPORT.match(line) is not None


def is_crash(line: str) -> bool:
    return _CRASH.match(line) is not None


def crash_in(text: str) -> str:
    """The first line which shows that a program died."""
    return next(filter(is_crash, lines_of(text)), "")


def with_crash(log: Log, text: str) -> Log:
    """The log, marked as incomplete if `text` shows that the program died."""
    crash = crash_in(text)
    return replace(log, gap=f"it ends in a crash or a cancellation ({crash[:200]})") if crash else log


def variables_for(program: str, line: str) -> dict[str, str] | None:
    """The environment variables set in front of `program`, or None if the line does not start it."""
    if not (start := re.search(rf"{re.escape(program)}(?:\.exe)?(?: +-|$)", line)):
        return None
    return {name: value.strip("\"'") for name, value in _SETTING.findall(line[: start.start()])}
