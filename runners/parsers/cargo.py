"""The output of `cargo test`: one block for each test binary, each with a summary of its own.

With --nocapture a test's output lands among the verdicts, and with -q passing tests have no names.
So a block's summary and its list of failures outrank its rows.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace

from gate.engine.records import FAILING, Outcome
from gate.engine.text import counted
from gate.runners.parsers.logs import CommandOutput, Log, Row, lines_of, plain

SIGNATURE = re.compile(
    r"^ {0,40}(?:running \d+ tests? *$|test \S+ \.\.\. (?:ok|FAILED)|error: could not compile)"
    r"|test result: (?:ok|FAILED)\.",
    re.M,
)
MAX_LINES_OF_REASON = 40

_BINARY = re.compile(r"Running (?:.* \(|`)?\S*?[/\\]([\w-]+?)-[0-9a-f]{16}\b|Doc-tests ([\w-]+)$")
_START = re.compile(r"running (\d{1,9}) tests?$")
_CUT_START = re.compile(r" {3,}(?:Running|Doc-tests)\b|r(?:u|un|unn|unni|unnin|unning(?: \d.*)?)?$")
_TEST = re.compile(r"(?<![^\W\d])test (\S+(?: - .{0,300}?)?) \.\.\.(?: |$)")
_MODE = re.compile(r" - (?:should panic|compile fail|compile)$")
_DOC_TEST_LINE = re.compile(r"(?: -)? \(line \d+\)$")
_QUIET_FAILURE = re.compile(r"(\S.*) --- FAILED$")
_QUIET_MARKS = re.compile(r"[.iF]+(?: \d+/\d+)?$")
_CAPTURED = re.compile(r"---- (.+) stdout ----$")
_SUMMARY = re.compile(
    r"test result: (ok|FAILED)\. (\d{1,9}) passed; (\d{1,9}) failed; (\d{1,9}) ignored; (\d{1,9}) measured"
)
_PANIC = re.compile(r"thread '(.+?)' (?:\(\d+\) )?panicked")
_DEATH = re.compile(r"process didn't exit successfully: .*\((?:signal: \d+, (\w+).*|(exit \w+: \w+).*)\)$")
_GAVE_UP = re.compile(r"error: (?:doc)?test failed")
_WENT_ON = re.compile(r"error: (\d{1,9}) targets? failed")
_FILTERED = re.compile(r" measured; [1-9]\d* filtered out")
_PANIC_LOCATION = re.compile(r"panicked at ([^\s:]{1,500}\.rs):(\d{1,9}):")


@dataclass
class _Block:
    """The output of one test binary."""

    binary: str
    announced: int | None = None
    verdicts: dict[str, str] = field(default_factory=dict)  # "" while a test has none
    messages: dict[str, list[str]] = field(default_factory=dict)
    uncaptured: dict[str, list[str]] = field(default_factory=dict)  # between a test's name and its verdict
    listed: list[str] = field(default_factory=list)  # the lines under the last "failures:"
    succeeded: list[str] = field(default_factory=list)  # those with output under "successes:", even with -q
    retracted: set[str] = field(default_factory=set)  # a test printed "FAILED", and then came its "ok"
    summary: tuple[int, int, int] | None = None  # passed, failed, ignored
    modes: dict[str, str] = field(default_factory=dict)  # such as "should panic"
    marked_failures: int = 0
    death: Row | None = None
    section: str = ""  # "failures:" or "successes:", once the tests are over
    current: str = ""
    printing: str = ""  # the test whose message is being printed

    def take(self, line: str) -> None:
        if summary := _SUMMARY.search(line):
            self._close(summary)
        elif line in ("failures:", "successes:", "failures (time limit exceeded):"):
            self.section, self.printing = line, ""
            self.listed = [] if line == "failures:" else self.listed
        elif captured := _CAPTURED.match(line):
            self.printing = captured[1]
            self.messages[self.printing] = []
            if self.section == "successes:" and not self.verdicts:
                self.succeeded.append(self.printing)
        elif not self.section:
            self._take_progress(line)
        elif self.printing:
            self._take_message(line)
        elif line and self.section != "successes:":
            self.listed.append(line)

    def _close(self, summary: re.Match[str]) -> None:
        passed, failed, ignored, measured = map(int, summary.groups()[1:])
        if summary[1] == "FAILED":
            failed = max(failed, 1)
        if self.announced in (None, passed + failed + ignored + measured):
            self.summary = (passed + measured, failed, ignored)
        elif not self.printing:  # else a test ran tests of its own, and this is their summary
            self.marked_failures = max(self.marked_failures, failed)

    def _take_progress(self, line: str) -> None:
        before, *tests = _TEST.split(line)
        self._take_uncaptured(before)
        if panic := _PANIC.match(before):
            self.printing = self.current if panic[1] == "main" else panic[1]
        if quiet := _QUIET_FAILURE.match(before):
            self.verdicts[_MODE.sub("", quiet[1])] = "FAILED"
        elif self.current and before in ("ok", "FAILED"):
            self._take_verdict(before)
        elif not self.current and _QUIET_MARKS.match(before):
            self.marked_failures += before.count("F")
        elif self.printing:
            self._take_message(before)
        for name, rest in zip(tests[::2], tests[1::2], strict=True):
            self.current = _MODE.sub("", name)
            self.modes[self.current] = name.removeprefix(self.current).removeprefix(" - ")
            self._take_verdict(rest.strip())
            self._take_uncaptured(rest)

    def _take_uncaptured(self, text: str) -> None:
        if self.current and not self.verdicts[self.current]:
            self.uncaptured.setdefault(self.current, []).append(text)

    def _take_verdict(self, text: str) -> None:
        self.printing = ""
        known = re.match(r"(?:ok|FAILED|ignored)(?:$|, | [(<])|bench:", text)
        if self.verdicts.get(self.current) != "FAILED":
            verdict = text if known else ""
            self.verdicts[self.current] = "FAILED" if verdict.startswith("FAILED") else verdict
        elif text == "ok":
            self.retracted.add(self.current)

    def _take_message(self, line: str) -> None:
        message = self.messages.setdefault(self.printing, [])
        if line == "stack backtrace:" and not self.section:
            self.printing = ""
        elif line and not line.startswith("note: run with") and "stack backtrace:" not in message:
            message.append(line)

    @property
    def in_flight(self) -> str:
        waiting = self.current and self.summary is None and not self.verdicts[self.current]
        return self._named(self.current) if waiting else ""

    @property
    def has_its_own_harness(self) -> bool:
        """Whether cargo ran it, and it neither listed tests nor failed."""
        return self.announced is None and self.death is None

    def _named(self, test: str) -> str:
        test = _DOC_TEST_LINE.sub("", test)  # or each edit above it would rename it
        return f"{self.binary}::{test}" if self.binary else test

    def rows(self) -> list[Row]:
        failing = {name for name, verdict in self.verdicts.items() if verdict == "FAILED"}
        if self.summary is None:
            failing |= {name for name in self.listed if name in self.verdicts or name in self.messages}
        elif len(self.listed) == self.summary[1]:
            failing = (failing - self.retracted) | set(self.listed)
        # A test whose verdict was garbled passed, if every failure is accounted for.
        settled = self.summary is not None and len(failing) >= self.summary[1]
        rows = []
        named = dict.fromkeys(self.succeeded, "ok") | self.verdicts
        for name, verdict in (named | dict.fromkeys(sorted(failing), "FAILED")).items():
            if name in failing:
                message = [line for line in self.messages.get(name, []) if line != "stack backtrace:"]
                reason = "\n".join(message)
                rows.append(Row(self._named(name), "fail", reason or "cargo reports it as FAILED"))
            elif verdict.startswith("ignored"):
                rows.append(Row(self._named(name), "skipped", verdict))
            elif verdict or settled:
                printed = "\n".join(self.messages.get(name, []) + self.uncaptured.get(name, []))
                rows.append(Row(self._named(name), "pass", printed=printed, mode=self.modes.get(name, "")))
        rows += self._unnamed(rows)
        explained = self.summary is not None and any(row.outcome in FAILING for row in rows)
        if self.death and not (explained and self.death.outcome == "fail"):
            rows.append(self.death)
        return rows

    def _unnamed(self, rows: list[Row]) -> list[Row]:
        outcomes: tuple[Outcome, ...] = ("pass", "fail", "skipped")
        totals = self.summary or (0, self.marked_failures, 0)
        unnamed = []
        for outcome, word, total in zip(outcomes, ("passed", "failed", "ignored"), totals, strict=True):
            if (count := total - sum(row.outcome == outcome for row in rows)) > 0:
                name = self._named(f"unnamed_{word}")
                reason = f"{counted(count, 'test')} {word} that the log does not name"
                unnamed.append(Row(name, outcome, "" if outcome == "pass" else reason, count=count))
        return unnamed

    def die(self, outcome: Outcome, how: str) -> None:
        self.death = Row(self.in_flight or self._named("test_binary"), outcome, f"the test binary {how}")


def read(text: str) -> Log:
    lines = lines_of(text)
    blocks: list[_Block] = []
    broken: list[Row] = []
    failed_binaries = 0  # less those that cargo went on after
    for line in lines:
        block = blocks[-1] if blocks else None
        quoting = block is not None and block.summary is None and bool(block.section and block.printing)
        if block and quoting:
            block.take(line)
        elif binary := _BINARY.match(line):
            blocks.append(_Block(binary[1] or f"{binary[2]}::doc"))
        elif start := _START.match(line):
            if block is None or block.announced is not None or block.summary or block.death:
                # rustdoc runs some doc tests apart, under the same heading.
                blocks.append(_Block(block.binary if block and block.binary.endswith("::doc") else ""))
            blocks[-1].announced = int(start[1])
        elif block and (death := _DEATH.search(line)):
            if death[1]:
                block.die("crash", f"died of {death[1]}")
            else:
                block.die("fail", f"ended with {death[2]}")
        elif block and (gave_up := _GAVE_UP.search(line)):
            block.take(line[: gave_up.start()].strip())
            block.die("fail", "failed")
            failed_binaries += 1
        elif went_on := _WENT_ON.match(line):
            failed_binaries = max(0, failed_binaries - int(went_on[1]))
        elif block and block.summary is None and block.announced is not None:
            block.take(line)
        elif line.startswith("error: could not compile"):
            broken = [Row("compile", "fail", _compiler_errors(lines))]
        elif block and block.summary is None:
            block.take(line)
        elif _SUMMARY.search(line) or _TEST.match(line) or _QUIET_FAILURE.match(line) or line == "failures:":
            blocks.append(_Block(""))
            blocks[-1].take(line)
    last_line = plain(text[-1000:]).rstrip().rpartition("\n")[2]
    gap = _gap(blocks, last_line)
    rows = [row for block in blocks for row in block.rows()] + broken
    if not gap and all(block.binary for block in blocks):  # else a heading has lost its tests
        rows += [Row(f"{block.binary}::test_binary", "pass") for block in blocks if block.has_its_own_harness]
    in_flight = blocks[-1].in_flight if blocks else ""
    stopped_early = ""
    if broken:
        stopped_early = "cargo could not compile them"
    elif any(block.death and block.death.outcome == "crash" and not block.summary for block in blocks):
        stopped_early = "a test binary crashed; fix that test, or leave it out with `-- --skip NAME`"
    elif failed_binaries:
        stopped_early = "cargo stopped at the first failing test binary; add --no-fail-fast"
    filtered = any(map(_FILTERED.search, lines))
    return Log(rows, gap, in_flight, stopped_early=stopped_early, filtered=filtered)


def _compiler_errors(lines: list[str]) -> str:
    return "\n".join([line for line in lines if re.match(r"error\b|--> ", line)][-MAX_LINES_OF_REASON:])


def _gap(blocks: list[_Block], last_line: str) -> str:
    for block in blocks:
        binary = f"the output of {block.binary}" if block.binary else "a test binary's output"
        if block.announced is not None and block.summary is None:
            return f"{binary} announces {counted(block.announced, 'test')} and has no summary of them"
        if block.announced is None and (block.summary or block.verdicts):
            return f"the start of {binary} is missing"
    # A binary with a harness of its own has no block, so a heading alone is a gap only at the very end.
    if _BINARY.match(last_line.strip()) or _CUT_START.match(last_line):
        return "it ends where a test binary starts"
    return "" if any(block.summary for block in blocks) else "it has no `test result:` line"


def with_panicking_statements(log: Log, output: CommandOutput) -> Log:
    """Quote each panic's source line, since every `unwrap()` has the same message and line numbers move."""

    def quoted(row: Row) -> Row:
        if row.outcome == "fail" and (location := _PANIC_LOCATION.search(row.reason)):
            with suppress(OSError, IndexError):
                source = (output.root / location[1]).resolve()
                if source.is_relative_to(output.root) and source.is_file():
                    statement = source.read_text("utf-8-sig", "replace").split("\n")[int(location[2]) - 1]
                    return replace(row, reason=f"{row.reason}\n>   {statement.strip()[:200]}")
        return row

    return replace(log, rows=list(map(quoted, log.rows)))


def interleaves_output(command: str) -> bool:
    """Uncaptured tests in several threads print into each other's rows, differently each time."""
    return bool(re.search("--no-?capture", command)) and not re.search(r"(?i)test[-_]threads[= ]1\b", command)


def hidden_output_hint(command: str) -> str:
    if re.search("--show-output|--no-?capture", command):
        return ""
    return "cargo hides what passing tests print, unless the command ends in `-- --show-output`."
