"""Test runners that gave up after a failure. Their JUnit report looks whole, and lacks the later tests."""

import re
from contextlib import suppress
from pathlib import Path

from gate.runners.commands.formats.logs import Log
from gate.runners.text import read_source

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


def shown_in(console: str, log: Log) -> str:
    """What the runner's own output says of stopping early, with the way to run everything."""
    # A failing test may have run a pytest of its own.
    failures, heading, ending = console.rpartition("= short test summary info")
    console = _PYTEST_QUOTES.sub("", failures + heading) + ending
    if banner := _PYTEST_BANNER.search(console):
        collected = [int(one or other) for one, other in _PYTEST_COLLECTED.findall(console)]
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
    """Over several runs of the outermost test runner, which may each have written the same report."""
    counts = next(filter(None, (summary.findall(console) for summary in _PASS_COUNTS)), [])
    return sum(map(int, counts)) if len(counts) > 1 and _GTEST_REPEATS not in console else 0


def asked_for(command: str, root: Path, console: str, log: Log) -> str:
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


def left_to_the_cache(command: str, root: Path, console: str) -> str:
    """With some options, pytest leaves out tests that passed on whatever code was in this folder before."""
    options = _options(command, root)
    asked = _FROM_THE_CACHE.search(options) and "--cache-clear" not in options
    if _USED_THE_CACHE.search(console) or (asked and not _CACHE_WAS_EMPTY.search(console)):
        return "pytest may leave out tests that passed in an earlier run; add --cache-clear"
    return ""


def _options(command: str, root: Path) -> str:
    return f"{_addopts(root)} {command}" if "pytest" in command else command


def _addopts(root: Path) -> str:
    found = []
    for path in (root / name for name in _PYTEST_FILES if (root / name).is_file()):
        with suppress(OSError):
            found += _ADDOPTS.findall(read_source(path))
    return re.sub(r"""[\s"',]+""", " ", " ".join(found))
