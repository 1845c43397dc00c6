"""Test runners that gave up after a failure. Their JUnit report looks whole, and lacks the later tests.

Scripts and tools that run several programs, and have one exit status for them all.

If a test fails, that explains the status. Any other failure inside the wrapper is then invisible.
"""

import re
from contextlib import suppress
from pathlib import Path

from gate.runners.external.shell_script import Script
from gate.runners.parsers.logs import Log, is_a_shells_report, lines_of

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


MAX_SCRIPT_BYTES = 1 << 20
_ADVICE = "give each test program a line of its own in `command`"
_MAKE_GAVE_UP = re.compile(r"^g?make(?:\[\d+\])?: \*\*\* .*Error \d+$", re.M)
_MAKE_IGNORES = re.compile(r"\bg?make(?: +[^\s;&|]+)*? +(?:-[a-z]{0,3}i[a-z]{0,3}|--ignore-errors)(?![\w=-])")
_TASK_RUNNER = re.compile(r"(?:^|[;&|(]|-m|\buvx|\brun) *(tox|nox|just)(?![\w./=-])", re.M)
_TEST_RUNNER = re.compile(
    r"\bcargo (?:\+\S+ )?(?:test|nextest)|(?<![\w.=-])(?:pytest|ctest|test-backend-ops)\s|--gtest_output"
)
_STOPS_AT_A_FAILURE = re.compile(r"(?:\bset|^#!\S+) +(?:-\w*e|-o errexit)|\|\| *exit\b", re.M)
_LOOP = re.compile(r"^\s*(?:for|while)\s", re.M)
_PYTHON_SCRIPT = re.compile(r"(?:python[\d.]*(?: +-[uBOIEs]+)* +|(?:^|[;&|]) *)([\w./+-]+\.py)\b", re.M)
_STARTS_A_PROGRAM = re.compile(
    r"\b(?:subprocess\.(?:run|Popen|\w*call|check_output)|os\.system|pytest\.main)\("
)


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
            found += _ADDOPTS.findall(path.read_text("utf-8-sig", "replace"))
    return re.sub(r"""[\s"',]+""", " ", " ".join(found))


def hidden_behind_a_failure(command: str, root: Path, console: str, *, status: int | None) -> str:
    """Why a wrapper's other programs are unaccounted for, given that one of its tests failed."""
    ending = console.rstrip()[-1000:]
    if _MAKE_GAVE_UP.search(ending) and "Errors while running CTest" not in ending:
        return f"make stops at a failure; {_ADVICE}"
    if tool := _TASK_RUNNER.search(command):
        return f"{tool[1]} stops at a failure; {_ADVICE}"
    for word in re.findall(r"[\w./+-]+", command):
        script = _shell_script(root / word)
        runs = _TEST_RUNNER.findall(script)
        if _STOPS_AT_A_FAILURE.search(script) and (len(runs) > 1 or (runs and _LOOP.search(script))):
            return f"{word} stops at a failure; {_ADVICE}"
        if status and _has_several_statuses(script):
            return f"{word} has one exit status for several programs; {_ADVICE}"
    for word in _PYTHON_SCRIPT.findall(command):
        script = _text(root / word)
        starts = len(_STARTS_A_PROGRAM.findall(script))
        if status and (starts > 1 or (starts and re.search(r"\b(?:for|while)\s", script))):
            return f"{word} has one exit status for several programs; {_ADVICE}"
    return ""


def hidden_failure(command: str, stderr: str) -> str:
    """A failure that a wrapper went past, whether or not any test failed."""
    if _MAKE_IGNORES.search(command):
        return f"`make -i` hides failures; {_ADVICE}"
    if death := next(filter(is_a_shells_report, lines_of(stderr)), ""):
        return f"a test program died ({death[:200]})"
    return ""


def _has_several_statuses(text: str) -> bool:
    """Whether a program other than the one that ran the tests can decide the script's status."""
    script = Script(text)
    programs = script.programs
    tests = [index for index, program in enumerate(programs) if _TEST_RUNNER.search(f"{program} ")]
    if tests and tests[0] < len(programs) - 1:
        return True
    saved = script.saved_statuses
    return saved > 1 or (saved > 0 and bool(_LOOP.search(text)))


def _shell_script(path: Path) -> str:
    """Its text without comments, or nothing if it is another kind of file."""
    text = _text(path)
    if path.suffix == ".sh" or re.match(r"#!.*\b(?:ba|da|z)?sh\b", text):
        return re.sub(r"(?m)^\s*(?:#(?!!)|echo ).*", "", text)
    return ""


def _text(path: Path) -> str:
    with suppress(OSError):
        if path.is_file() and path.stat().st_size < MAX_SCRIPT_BYTES:
            return path.read_text("utf-8-sig", "replace")
    return ""
