"""JUnit XML, as pytest, GoogleTest, CTest and nextest write it.

It is read as a stream, so that the failures in a report that breaks off are kept.

A runner that stops at a failure writes a report that looks complete and lacks the later tests. So `amend`
adds what the runner's console and options show.
"""

import ast
import math
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from xml.parsers import expat

from gate.engine.errors import UsageError
from gate.engine.records import FAILING, Outcome
from gate.engine.text import listed
from gate.runners.parsers.logs import CommandOutput, Log, Row, is_signal_report, lines_of, plain

# From the start of the first report to the end of the last.
REPORTS = re.compile(r"<(?:\w+:)?testsuites?[\s>/](?:.*</(?:\w+:)?testsuites?>|.*)", re.I | re.S)
MAX_NESTING = 100

_ROOT = re.compile(rb"<(?:\w+:)?testsuites?[\s>/]", re.I)
_ROOT_OR_CASE = re.compile(rb"<(?:\w+:)?test(?:suites?|case)[\s>/]", re.I)
_CONTROL_REFERENCE = re.compile(
    r"&#(?:0*27|x0*1b);\[[0-9;]*[a-z]|&#(?:0*[12]?\d|0*3[01]|x0*1?[\da-f]);", re.I
)
_VERDICTS: dict[str, Outcome] = {
    "failure": "fail",
    "error": "fail",  # the test's own error, such as a failed import; gate's `error` is the machine's
    "rerunfailure": "fail",
    "rerunerror": "fail",
    "flakyfailure": "flaky",
    "flakyerror": "flaky",
    "skipped": "skipped",
}
_STATUSES: dict[str, Outcome] = {
    **dict.fromkeys(("fail", "failed", "failure", "error"), "fail"),
    **dict.fromkeys(("notrun", "disabled", "skipped", "skip", "suppressed", "ignored"), "skipped"),
}
_WORST_FIRST: tuple[Outcome, ...] = ("fail", "flaky", "error", "skipped")
# CTest writes each test that it could not start as <skipped>, though it counts only these as skipped.
_CTEST_SKIP = re.compile(r"SKIP_|Disabled$|Skipped$")
_NEVER_STARTED = ("1970-01-01T", "1969-12-31T")  # GoogleTest's timestamp, in any time zone
NEXTEST_STOPPED = "nextest stopped at a failure; add --no-fail-fast"
_PYTEST_QUOTES = re.compile(r"^-+ Captured .*?^=+ short test summary info", re.M | re.S)
_PYTEST_BANNER = re.compile(
    r"^!+ (.{0,200}?(?:stopping after \d+ failures|Interrupt|\bExit: ).{0,200}?) !+$", re.M
)
_PYTEST_COLLECTED = re.compile(
    r"collected (?:\d+ items? / .*?)?(\d+) (?:items?|selected) *$|\[(\d+) items?\]$", re.M
)
_CTEST_PROGRESS = re.compile(r"^ *(\d{1,9})/(\d{1,9}) Test +#\d+: ", re.M)
_CTEST_SUMMARY = re.compile(r"^\d+% tests passed", re.M)
_NEXTEST_SUMMARY = re.compile(r"^ *Summary \[.{0,20}\] \d+(/\d+)? tests? run", re.M)
_PYTEST_SUMMARY = re.compile(r"^=+ short test summary info|^-+ generated xml file", re.M)  # before any banner
_FAIL_FAST = re.compile(
    r"(?<!\S)(?:--?(?:gtest_)?fail[-_]?fast|GTEST_FAIL_FAST|--stop-on-failure|--exitfirst|--stepwise|--sw"
    r"|--max-?fail|--bail|--abort(?:-after|x)?)(?:[= ](\d{1,9}))?(?![\w=-])"
)
_PYTEST_X = re.compile(r"""(?:pytest|addopts)\b[^;&|\n]*?[\s"'=](-[qvsl]*x[qvsl]*)(?![\w-])""", re.I)
_PASS_COUNTS = (
    re.compile(r"^\d+% tests passed.* out of (\d{1,9})$", re.M),  # CTest, which may run the others
    re.compile(r"^(?:=+ )?(?:\d+ \w+, )*(\d{1,9}) passed\b.* in [\d.]+s", re.M),  # pytest
    re.compile(r"^\[  PASSED  \] (\d{1,9}) test", re.M),  # GoogleTest
)
_GTEST_REPEATS = "Repeating all tests (iteration"
_FROM_THE_CACHE = re.compile(r"(?<!\S)--(?:lf|last-failed|sw|stepwise)(?![\w-])")
_USED_THE_CACHE = re.compile(
    r"^(?:run-last-failure: rerun previous \d+ failures?(?! first|s)|stepwise: skipping)", re.M
)
_CACHE_WAS_EMPTY = re.compile(r"^(?:run-last-failure|stepwise): no previously failed tests, not ", re.M)
_PYTEST_FILES = ("pytest.ini", ".pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg")
_ADDOPTS = re.compile(r"^addopts\b.*(?:\n[ \t]+\S.*)*", re.M)
_MAKE_IGNORES = re.compile(r"\bg?make(?: +[^\s;&|]+)*? +(?:-[a-z]{0,3}i[a-z]{0,3}|--ignore-errors)(?![\w=-])")
_CTEST_FAILURE = re.compile(r"^\t *\d+ - (.{1,500}) \(([A-Za-z_ ]{1,40})\)(?: +\S.*)?$", re.M)
_CTEST_CRASHES = ("SEGFAULT", "ILLEGAL", "NUMERICAL", "INTERRUPT", "OTHER_FAULT", "Bus error", "SIG")
_FAILED_SUBTEST = re.compile(r"^SUBFAILED(.{1,300}?) \S+::(\S+)", re.M)
_SKIPPED_FILE = re.compile(r"collection skipped\n\('([^']+\.py)'")


class _BadXml(Exception):
    pass


class _Ended(Exception):
    """The root has closed, at this byte."""


@dataclass
class _Element:
    tag: str
    attributes: dict[str, str]
    failures_before: int
    text: list[str] = field(default_factory=list)
    verdicts: list[tuple[Outcome, str]] = field(default_factory=list)
    output: str = ""
    expected_to_fail: bool = False


class _XmlReport:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.printed: list[str] = []
        self.open: list[_Element] = []
        self.stopped_early = ""
        self._failures = 0

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        if len(self.open) > MAX_NESTING:
            raise _BadXml("the XML nests too deeply")
        lowered = {key.lower(): value.strip() for key, value in attributes.items()}
        self.open.append(_Element(tag.rpartition(":")[2].lower(), lowered, self._failures))

    def text(self, text: str) -> None:
        self.open[-1].text.append(text)

    def close(self, *, complete: bool) -> None:
        element = self.open.pop()
        text, attributes = "".join(element.text).strip(), element.attributes
        if element.tag in _VERDICTS:
            self._take_verdict(element, text)
        elif element.tag in ("system-out", "system-err"):
            self.printed.append(text)
            self.open[-1].output += f"{text}\n"
        elif element.tag == "property":
            self.printed.append(f"{attributes.get('name', '')}: {attributes.get('value', text)}")
        elif element.tag == "testcase" and attributes.keys() == {"time"} and not element.verdicts:
            self.stopped_early = "pytest was interrupted during a test"  # which it then leaves nameless
        elif element.tag == "testcase":
            row = self._case(element)
            if self._failures and _skipped_by_fail_fast(element):
                self.stopped_early = "GoogleTest stopped at a failure; remove --gtest_fail_fast"
            if complete or row.outcome in FAILING:
                self._add(row)
        elif element.tag in ("testsuite", "testsuites"):
            self._close_suite(element)
        elif self.open:
            self.open[-1].verdicts += element.verdicts

    def _take_verdict(self, verdict: _Element, text: str) -> None:
        case, message = self.open[-1], verdict.attributes.get("message", "")
        outcome, reason = _VERDICTS[verdict.tag], text if message in text else f"{message}\n{text}".strip()
        if outcome == "skipped" and _could_not_start(case, message):
            outcome, reason = "error", f"CTest could not run it: {reason}"
        elif verdict.tag == "error" and message == "collection failure":
            self.stopped_early = "pytest could not collect a test file; fix it, or leave it out with --ignore"
        elif verdict.tag == "error" and message == "internal error":
            self.stopped_early = "pytest ended in an internal error"
        case.expected_to_fail |= verdict.attributes.get("type") == "pytest.xfail"
        case.verdicts.append((outcome, reason))

    def take_unparsed(self, data: bytes) -> None:
        if re.search(rb"<(?:failure|error)(?: \w+=|/?>)", data) and re.search(rb"</testcase>", data):
            self._add(Row("unreadable", "fail", "a failure stands in a part of the XML that cannot be read"))
        self.printed.append(data.decode(errors="replace"))

    def _add(self, row: Row) -> None:
        self.rows.append(row)
        if row.outcome in FAILING:
            self._failures += 1

    def _case(self, case: _Element) -> Row:
        suites = [element.attributes.get("name", "") for element in self.open if element.tag == "testsuite"]
        owners = [case.attributes["classname"]] if case.attributes.get("classname") else suites
        name = "::".join(dict.fromkeys(filter(None, [*owners, case.attributes.get("name") or "unnamed"])))
        statuses = [case.attributes.get(key, "").lower() for key in ("status", "result")]
        verdicts = case.verdicts + [(_STATUSES[status], "") for status in statuses if status in _STATUSES]
        for outcome in _WORST_FIRST:
            if reasons := [reason for verdict, reason in verdicts if verdict == outcome]:
                reason = "\n".join(filter(None, reasons))
                # CTest says only "Failed", and the rest is output.
                whole_output = outcome in ("fail", "error") and "\n" not in reason
                if whole_output:
                    reason = f"{reason}\n{case.output}".strip()
                reason = reason or f"the report marks it as {outcome}"
                return Row(
                    name, outcome, reason, expected_to_fail=case.expected_to_fail, whole_output=whole_output
                )
        return Row(name, "pass", printed=case.output)

    def _close_suite(self, suite: _Element) -> None:
        """A suite can fail outside any test, as when its set-up does."""
        name = suite.attributes.get("name") or suite.tag
        reasons = [reason for outcome, reason in suite.verdicts if outcome in FAILING]
        counts_failures = any(suite.attributes.get(key, "").strip("0.") for key in ("failures", "errors"))
        if reasons or (counts_failures and self._failures == suite.failures_before):
            reason = "\n".join(reasons) or "the suite counts failures that it does not list"
            self._add(Row(name, "fail", reason))


def _could_not_start(case: _Element, message: str) -> bool:
    by_ctest = case.attributes.get("status") == "notrun" and "result" not in case.attributes
    return by_ctest and bool(message) and not _CTEST_SKIP.match(message)


def _skipped_by_fail_fast(case: _Element) -> bool:
    """After a failure, GoogleTest's fail-fast marks the remaining tests as skipped."""
    never_started = case.attributes.get("timestamp", "").startswith(_NEVER_STARTED)
    return case.attributes.get("result") == "skipped" and never_started


def read(text: str) -> Log:
    """Other output may stand before, between and after reports. Past a flaw, reading goes on case by case."""
    data = _CONTROL_REFERENCE.sub(_whitespace_only, plain(text)).encode(errors="replace")
    if not (first := _ROOT.search(data)):
        return Log(gap="it holds no <testsuite> element", printed=text)
    # Parsing starts at the root, so no declaration is ever read, and no entity can expand.
    if b"<!ENTITY" in data[: first.start()]:
        return Log(gap="the XML declares entities, which gate refuses to expand")
    report, gap, position = _XmlReport(), "", 0
    while root := (_ROOT_OR_CASE if gap else _ROOT).search(data, position):
        report.take_unparsed(data[position : root.start()])
        length, problem = _parse(memoryview(data)[root.start() :], report)
        position = root.start() + max(length, 1)
        if problem and not gap:
            line = data.count(b"\n", 0, position) + 1
            gap = f"{problem} at line {line}"
    report.take_unparsed(data[position:])
    return Log(report.rows, gap, printed="\n".join(report.printed), stopped_early=report.stopped_early)


def _whitespace_only(reference: re.Match[str]) -> str:
    """XML forbids the other control characters, but test runners write them."""
    return reference[0] if re.fullmatch(r"&#(?:0*(?:9|10|13)|x0*[9ad]);", reference[0], re.I) else ""


def _parse(data: memoryview, report: _XmlReport) -> tuple[int, str]:
    """Read one report. Returns how many bytes that took, and what was wrong with it."""
    parser = expat.ParserCreate("utf-8")

    def end(_: str) -> None:
        report.close(complete=True)
        if not report.open:
            raise _Ended(parser.CurrentByteIndex)

    parser.StartElementHandler, parser.EndElementHandler = report.start, end
    parser.CharacterDataHandler = report.text
    try:
        for offset in range(0, len(data), 1 << 16):
            parser.Parse(data[offset : offset + (1 << 16)], False)
        parser.Parse(b"", True)
    except _Ended as ended:
        return ended.args[0], ""
    except _BadXml as error:
        problem = str(error)
    except expat.ExpatError as error:
        problem = f"the XML breaks off ({expat.ErrorString(error.code)})"
    while report.open:
        report.close(complete=False)
    return parser.CurrentByteIndex, problem


def amend(log: Log, output: CommandOutput) -> Log:
    """Add what only the command, its console and the tests' sources show."""
    command, root, console = output.command, output.root, output.console
    endings, subtests = dict(_CTEST_FAILURE.findall(console)), _FAILED_SUBTEST.findall(console)
    rows = [_with_subtests(_with_ctest_ending(row, endings), subtests) for row in log.rows]
    log = replace(log, rows=[_with_skipped_file_counted(row, root) for row in rows])
    stopped_early = (
        log.stopped_early
        or _stop_in_console(console, log)
        or _stop_in_options(command, root, console, log)
        or _left_out_by_cache(command, root, console)
    )
    if not (stopped_early or output.signal):
        stopped_early = _hidden_failure(command, output.stderr)
    return replace(log, stopped_early=stopped_early)


def read_paste(text: str) -> list[Log]:
    log = read(text)
    unstarted = [row.name[:200] for row in log.rows if row.outcome == "error"]
    if unstarted and not log.failed:
        names = listed(unstarted, most=3)
        raise UsageError(f"CTest could not run {names}, so there is no result; fix that and run it again")
    console = REPORTS.sub("", text, count=1)
    return [replace(log, stopped_early=log.stopped_early or _stop_in_console(console, log))]


def _stop_in_console(console: str, log: Log) -> str:
    """What the runner's own output says of stopping early, with the way to run everything."""
    # A failing test may have run a pytest of its own.
    failures, heading, ending = console.rpartition("= short test summary info")
    console = _PYTEST_QUOTES.sub("", failures + heading) + ending
    if banner := _PYTEST_BANNER.search(console):
        collected = [int(serial or parallel) for serial, parallel in _PYTEST_COLLECTED.findall(console)]
        if "stopping after" not in banner[1]:
            return f"pytest gave up ({banner[1]})"
        if not (collected and len(log.rows) >= sum(collected)):
            return "pytest stopped at a failure; add --maxfail=0, which overrides -x and addopts"
    if any(summary[1] for summary in _NEXTEST_SUMMARY.finditer(console)):
        return NEXTEST_STOPPED
    for run in _CTEST_SUMMARY.split(console)[:-1]:
        done, planned = max(((int(a), int(b)) for a, b in _CTEST_PROGRESS.findall(run)), default=(0, 0))
        if done < planned:
            return (
                f"CTest stopped after {done} of {planned} tests; "
                "remove --stop-on-failure or --stop-time, or the preset's stopOnFailure"
            )
    if _passes_in(console) > len(log.rows):
        return "the report lacks tests that the output counts; give each test program its own result file"
    return ""


def _passes_in(console: str) -> int:
    """The passes that the outermost runner counts, if it ran several times and may have reused its report."""
    counts = next(filter(None, (summary.findall(console) for summary in _PASS_COUNTS)), [])
    return sum(map(int, counts)) if len(counts) > 1 and _GTEST_REPEATS not in console else 0


def _stop_in_options(command: str, root: Path, console: str, log: Log) -> str:
    """Where the runner's output is hidden or unknown to gate, its options tell whether it stopped."""
    from_ctest = _CTEST_PROGRESS.search(console) and _CTEST_SUMMARY.search(console)
    if not log.failed or from_ctest or _PYTEST_SUMMARY.search(console) or _NEXTEST_SUMMARY.search(console):
        return ""
    if re.search(r"\bnextest r", command) and not re.search(r"--no-fail-fast|--nff|--max-fail", command):
        return NEXTEST_STOPPED
    options = _options(command, root)
    if flags := list(_FAIL_FAST.finditer(options)):
        limit = int(flags[-1][1] or 1)  # the last one counts, and 0 is no limit
        return f"{flags[-1][0]} stops it at a failure; remove that" if 0 < limit <= log.failures else ""
    short = _PYTEST_X.search(options)
    return f"{short[1]} stops pytest at a failure; add --maxfail=0" if short else ""


def _left_out_by_cache(command: str, root: Path, console: str) -> str:
    """With some options, pytest leaves out tests that passed on whatever code was in this folder before."""
    options = _options(command, root)
    asked = _FROM_THE_CACHE.search(options) and "--cache-clear" not in options
    if _USED_THE_CACHE.search(console) or (asked and not _CACHE_WAS_EMPTY.search(console)):
        return "pytest may leave out tests that passed in an earlier run; add --cache-clear"
    return ""


def _options(command: str, root: Path) -> str:
    return f"{_addopts(root)} {command}" if "pytest" in command else command


def _addopts(root: Path) -> str:
    settings = []
    for path in (root / name for name in _PYTEST_FILES if (root / name).is_file()):
        with suppress(OSError):
            settings += _ADDOPTS.findall(path.read_text("utf-8-sig", "replace"))
    return re.sub(r"""[\s"',]+""", " ", " ".join(settings))


def _hidden_failure(command: str, stderr: str) -> str:
    """A failure that a wrapper went past, whether or not any test failed."""
    if _MAKE_IGNORES.search(command):
        return "`make -i` hides failures; give each test program a line of its own in `command`"
    if death := next(filter(is_signal_report, lines_of(stderr)), ""):
        return f"a test program died ({death[:200]})"
    return ""


def _with_ctest_ending(row: Row, endings: dict[str, str]) -> Row:
    """CTest's report calls a crash and a timeout a failure like any other. Its console tells them apart."""
    ending = endings.get(row.name, "")
    crashed = ending.startswith(_CTEST_CRASHES) or ending.endswith(" aborted")
    if row.outcome != "fail" or not (crashed or ending == "Timeout"):
        return row
    outcome: Outcome = "crash" if crashed else "timeout"
    return replace(row, outcome=outcome, reason=f"{ending}\n{row.reason.removeprefix(ending).lstrip()}")


def _with_subtests(row: Row, failed: list[tuple[str, str]]) -> Row:
    """pytest's report does not say which subtests failed. Its console does."""
    labels = " ".join(label for label, test in failed if row.name.endswith(f"::{test}"))
    if row.outcome != "fail" or not labels:
        return row
    reason = re.sub(r"(?m)^E {3}.*", lambda line: f"{line[0]} in subtest {labels}", row.reason, count=1)
    return replace(row, reason=reason)


def _with_skipped_file_counted(row: Row, root: Path) -> Row:
    """pytest reports a file that skips itself on import as one skipped test, however many it has."""
    if row.outcome == "skipped" and (file := _SKIPPED_FILE.match(row.reason)):
        with suppress(OSError, SyntaxError, ValueError):
            return replace(row, count=max(1, _count_tests(ast.parse((root / file[1]).read_bytes()))))
    return row


def _count_tests(node: ast.AST) -> int:
    repeats = math.prod(map(_count_parameters, getattr(node, "decorator_list", ())))
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return repeats if node.name.startswith("test") else 0
    return repeats * sum(map(_count_tests, getattr(node, "body", ())))


def _count_parameters(decorator: ast.expr) -> int:
    match decorator:
        case ast.Call(func=ast.Attribute(attr="parametrize"), args=[_, values, *_]):
            if isinstance(values, ast.List | ast.Tuple):
                return len(values.elts)
            bounds = re.fullmatch(r"range\((\d{1,9}(?:, [1-9]\d{0,8}){0,2})\)", ast.unparse(values))
            return len(range(*map(int, bounds[1].split(",")))) if bounds else 2
    return 1
