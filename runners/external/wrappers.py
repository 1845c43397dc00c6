"""Scripts and tools, such as make, that run several test programs and have one exit status for them all.

If a test fails, that explains the status. Any other failure inside the wrapper is then invisible.
"""

import re
from contextlib import suppress
from pathlib import Path

from gate.runners.external.shell_script import Script

MAX_SCRIPT_BYTES = 1 << 20
_ADVICE = "give each test program a line of its own in `command`"
_MAKE_GAVE_UP = re.compile(r"^g?make(?:\[\d+\])?: \*\*\* .*Error \d+$", re.M)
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


def hidden_behind_a_failure(command: str, root: Path, console: str, *, status: int | None) -> str:
    """Why a wrapper may have skipped or hidden other programs, given that one of its tests failed."""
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
    """A shell script's text without its comments. Empty for any other kind of file."""
    text = _text(path)
    if path.suffix == ".sh" or re.match(r"#!.*\b(?:ba|da|z)?sh\b", text):
        return re.sub(r"(?m)^\s*(?:#(?!!)|echo ).*", "", text)
    return ""


def _text(path: Path) -> str:
    with suppress(OSError):
        if path.is_file() and path.stat().st_size < MAX_SCRIPT_BYTES:
            return path.read_text("utf-8-sig", "replace")
    return ""
