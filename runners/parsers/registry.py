"""Every format of another program's output that gate reads. `[[test]]`, `[[bench]]` and `gate import` use it.

To add a format, write a function that parses its text, and add an entry to FORMATS.

An imported run's id is a hash of its content. So the names and reasons that a parser gives must not be
reworded, or a file that is imported again after an upgrade is stored twice.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gate.runners.parsers import backend_ops, cargo, criterion, json_benchmarks, junit, llama_bench, nvbench
from gate.runners.parsers.logs import CommandOutput, Log, without_margins
from gate.runners.parsers.metrics import BenchmarkReport


@dataclass(frozen=True, kw_only=True)
class ProgramFormat:
    name: str  # the value of `format` in gate.toml
    title: str = ""  # what `gate import` calls it, if not by its name
    signature: re.Pattern[str] | None  # `gate import` reads a text in which this matches
    weak_signature: bool = False  # a test may print such text, so it counts only if no earlier format matched
    device_on_stderr: bool = False  # standard error names the device, so it is read in front of the results
    wraps_output: bool = False  # it quotes what the tests printed; its signature matches the whole report
    also_prints: re.Pattern[str] | None = None  # a part of its output that is no other format's


@dataclass(frozen=True, kw_only=True)
class LogFormat(ProgramFormat):
    """The output of a test program."""

    read: Callable[[str], Log]
    read_paste: Callable[[str], list[Log]] | None = None  # for `gate import`, if it needs more than `read`
    ending: str = ""  # a pattern for the end of its results; in a paste, only a crash after that counts
    names_devices: bool = False  # each row says where it ran, so the user need not give a backend
    merges_stderr: bool = False  # part of its results is on standard error, and the order matters
    amend: Callable[[Log, CommandOutput], Log] = lambda log, output: log  # adds what the log leaves out
    # These two are given the command line.
    interleaves_output: Callable[[str], bool] = lambda command: False  # tests print into each other's rows
    hidden_output_hint: Callable[[str], str] = lambda command: ""  # how to show what passing tests print


@dataclass(frozen=True, kw_only=True)
class BenchmarkFormat(ProgramFormat):
    """The output of a benchmark program."""

    read: Callable[..., BenchmarkReport]  # takes one command's output; raises Unreadable
    read_paste: Callable[[str], list[BenchmarkReport]] | None = None  # keeps several pasted runs apart
    takes_pattern: bool = False  # `read` also gets the `pattern`, `unit` and `better` of its [[bench]]
    needs_result_file: bool = False  # the program writes it to a file, not to standard output
    reports_crashes: bool = False  # `read_paste` sets each run's `crash` itself
    # It lists each setting that is not at its default. A change may move a default, so in a comparison
    # a setting that all rows share is left out of their names.
    drops_constant_axes: bool = False


FORMATS: list[LogFormat | BenchmarkFormat] = [
    LogFormat(
        name="cargo",
        signature=cargo.SIGNATURE,
        read=cargo.read,
        ending="test result: ",
        merges_stderr=True,
        amend=cargo.with_panicking_statements,
        interleaves_output=cargo.interleaves_output,
        hidden_output_hint=cargo.hidden_output_hint,
    ),
    LogFormat(
        name="junit",
        title="JUnit",
        signature=junit.REPORTS,
        read=junit.read,
        read_paste=junit.read_paste,
        ending=r"</(?:\w+:)?testsuites?>",
        wraps_output=True,
        amend=junit.amend,
    ),
    LogFormat(
        name="test-backend-ops",
        signature=backend_ops.SIGNATURE,
        read=backend_ops.read,
        read_paste=backend_ops.read_paste,
        device_on_stderr=True,
        names_devices=True,
    ),
    BenchmarkFormat(
        name="llama-bench",
        signature=llama_bench.SIGNATURE,
        read=llama_bench.read,
        read_paste=llama_bench.read_runs,
        device_on_stderr=True,
        reports_crashes=True,
        drops_constant_axes=True,
    ),
    BenchmarkFormat(
        name="nvbench", signature=nvbench.SIGNATURE, read=nvbench.read, read_paste=nvbench.read_runs
    ),
    BenchmarkFormat(
        name="criterion",
        signature=criterion.SIGNATURE,
        read=criterion.read,
        read_paste=criterion.read_runs,
        also_prints=criterion.IDLE_TESTS,
    ),
    BenchmarkFormat(
        name="google-benchmark",
        signature=re.compile(r'"library_build_type"|"real_time"'),
        weak_signature=True,
        read=json_benchmarks.read_google_benchmark,
        read_paste=json_benchmarks.google_benchmark_runs,
    ),
    BenchmarkFormat(
        name="pytest-benchmark",
        signature=re.compile(r'"machine_info"'),
        weak_signature=True,
        read=json_benchmarks.read_pytest_benchmark,
        read_paste=json_benchmarks.pytest_benchmark_runs,
        needs_result_file=True,
    ),
    BenchmarkFormat(
        name="jsonl",
        signature=re.compile(r'^ *\{(?=.{0,2000}"name" *:).{0,2000}"(?:value|samples)" *:', re.M),
        weak_signature=True,
        read=json_benchmarks.read_jsonl,
        read_paste=json_benchmarks.jsonl_runs,
    ),
    BenchmarkFormat(name="regex", signature=None, read=json_benchmarks.read_regex, takes_pattern=True),
]
TEST_FORMATS = {format.name: format for format in FORMATS if isinstance(format, LogFormat)}
BENCHMARK_FORMATS = {format.name: format for format in FORMATS if isinstance(format, BenchmarkFormat)}


def detect(text: str) -> Iterator[tuple[LogFormat | BenchmarkFormat, str]]:
    """Each format that a pasted text holds, with the text to give to its parser."""
    matched = False
    for format in FORMATS:
        if format.wraps_output and format.signature and format.signature.search(text):
            yield format, text
            matched, text = True, format.signature.sub("", text, count=1)
    whole = text = without_margins(text)
    for format in FORMATS:
        if format.also_prints and format.signature and format.signature.search(whole):
            text = format.also_prints.sub("", text)
    for format in FORMATS:
        if format.wraps_output or (format.weak_signature and matched):
            continue
        own = whole if format.also_prints else text
        if format.signature and format.signature.search(own):
            yield format, own
            matched = True
