"""What a JUnit report leaves out, taken from the console and options of the runner that wrote it.

Above all, a runner that stops at a failure writes a report that looks complete and lacks the later tests.
The runners known here are pytest, CTest, GoogleTest and nextest.
"""

import ast
import math
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gate.engine.errors import UsageError
from gate.engine.records import Outcome
from gate.engine.text import listed
from gate.runners.parsers import junit
from gate.runners.parsers.logs import CommandOutput, Log, Row, is_signal_report, lines_of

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
    log = junit.read(text)
    unstarted = [row.name[:200] for row in log.rows if row.outcome == "error"]
    if unstarted and not log.failed:
        names = listed(unstarted, most=3)
        raise UsageError(f"CTest could not run {names}, so there is no result; fix that and run it again")
    console = junit.REPORTS.sub("", text, count=1)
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
