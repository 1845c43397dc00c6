"""A project's command as a shell script in which no failure is lost.

A plain shell reports only the status of the last program. So the command runs under bash with pipefail,
and writes down each failure that it goes past, and each `&&` at which it gives up.

A wrapper, such as make, has one exit status for several test programs. If a test fails, that explains the
status, and any other failure inside the wrapper is invisible. So wrappers are detected too.
"""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_TOKEN = re.compile(
    r"""(?P<operator>&&|\|\||;|\n|\Z) | (?P<pipe>\|) | (?P<background>(?<![;|<>])&(?!>))
    | (?P<comment>(?<![^\s;&|(])\#[^\n]*)
    | \\. | '[^']*' | "(?:\\.|[^"\\])*" | `[^`]*` | \$\([^()]*\) | \[\[\s.*?\s\]\] | \(\(.*?\)\)
    | (?<!<)<<-?[ ]*['"\\]?(?P<delimiter>\w+).*?\n\t*(?P=delimiter)(?=\n|\Z)""",
    re.S | re.X,
)
_OPENING = r"(?:[({\s]|then\s|else\s|do\s)*"
_BRANCH = re.compile(rf"{_OPENING}(?:if|elif|while|until)\s")
_CONDITION = re.compile(rf"\(\(|{_OPENING}(?:\[\[?|!|test|command -v|which|type|hash|grep)\s")
_SETTING = re.compile(r"""(?:export )?\w+=(?:[^\s"]|"[^"]*")*""")
_EXIT = re.compile(r"\s*(?:\{[^}]*?\s)?exit\b")
_SAVES_THE_STATUS = re.compile(
    r"""\s*\{?\s*(?:echo [^;\n]*;\s*)?(?:\w+=(?:[1-9]|"?\$[?(]|true\b)|\(\(|\w+\+=)"""
)
_STRUCTURE = re.compile(rf"{_OPENING}(?:for|done|esac|set|export|else|wait|return)(?![\w.-]).*", re.S)
_RUNS_NO_TEST = re.compile(
    rf"{_OPENING}(?:(?:echo|printf|cat|cp|mv|rm|touch|cd|popd|exit|true|fi)(?![\w.-]).*|\w+=\S*|[}})]*)", re.S
)
# `yes` never ends by itself. `head` reads on to the end, so that the program before it can finish.
_PIPE_ENDS = (
    'yes() { command yes "$@" || :; }; '
    'head() { command head "$@" && { [ -f "${!#}" ] || command head -c 67108864 >/dev/null; }; }'
)
# A bare `wait` would succeed whatever its jobs did. One that the command stopped with `kill` is no failure.
_WAIT = (
    'wait() { if [ $# != 0 ]; then builtin wait "$@"; return; fi; local job status worst=0; '
    "for job in ${gate_jobs-}; do status=0; builtin wait $job || status=$?; "
    "if ((status > worst && status != 143)); then worst=$status; fi; done; "
    "gate_jobs=; builtin wait; return $worst; }"
)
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


@dataclass(frozen=True)
class _Step:
    """One program or pipeline, and the operator after it."""

    text: str
    operator: str
    end: int  # where the operator stands in the command
    piped: bool


@dataclass
class Trace:
    """What the exit status does not tell."""

    statuses: list[list[int]] = field(default_factory=list)  # of each step that failed, program by program
    saved: int = 0  # failures that the command noted for its own exit status, as in `a || rc=1`
    left_out: str = ""  # a step that never ran, because an earlier one failed


class Script:
    """A command, split into steps."""

    def __init__(self, command: str) -> None:
        self._command = command
        self._steps = list(_steps(command))

    @property
    def needs_bash(self) -> bool:
        """Whether a plain shell could hide a failure in it."""
        in_sequence = any(step.operator in (";", "\n") for step in self._steps[:-1])
        has_jobs = any(token["background"] for token in _TOKEN.finditer(self._command))
        return in_sequence or has_jobs or any(step.piped for step in self._steps)

    @property
    def programs(self) -> list[str]:
        """The steps that may run tests."""
        steps = (step.text for step in self._steps if _may_test(step))
        return [text for text in steps if not (_STRUCTURE.fullmatch(text) or _is_condition(text))]

    @property
    def saved_statuses(self) -> int:
        """How many times it notes a failure for later, as in `a || rc=1`, `rc=$?` or `if ! a`."""
        tested = len(re.findall(r"\$\?|\bif +! ", re.sub(r"\|\|.*", "", self._command)))
        return tested + sum(map(self._saves_status, self._steps))

    def arguments(self, bash: str | None, *, trace_fd: int, keep_going: bool) -> list[str]:
        """With `keep_going`, the lines after one that fails still run."""
        into = f">/dev/fd/{trace_fd}"
        setup = [f"""gate_note() {{ set -- $? $1; printf 'step %s %s\\0' $2 $1 {into}; return $1; }}"""]
        if bash is None:
            return ["/bin/sh", "-c", "; ".join([*setup, self._annotated()]), "sh"]
        setup += ["set -o pipefail", _PIPE_ENDS, _WAIT]
        if Path("/bin/sh").resolve().name == "dash":
            setup.append("shopt -s xpg_echo")  # `echo` means what it does in this machine's /bin/sh
        if keep_going:
            # The note has the depth of `source`, since a failure inside a sourced file is not counted.
            note = 'printf "failed %s,%s,%s,%s\\0" "${#BASH_SOURCE[@]}" "${PIPESTATUS[*]}" $- "$BASH_COMMAND"'
            setup.append(f"trap '{note} {into}' ERR")
        else:
            setup.append("set -e")
        return [bash, "--norc", "-c", "; ".join([*setup, self._annotated()]), "sh"]

    def _annotated(self) -> str:
        """`a || gate_note && b` does just what `a && b` does, since the note returns the status of `a`."""
        text = self._command
        for index, step in reversed(list(enumerate(self._steps))):
            if step.operator == "&&" or self._exits_after(step) or self._saves_status(step):
                text = f"{text[: step.end]} || gate_note {index} {text[step.end :]}"
        return _TOKEN.sub(lambda t: '& gate_jobs="${gate_jobs-} $!";' if t["background"] else t[0], text)

    def _exits_after(self, step: _Step) -> bool:
        return step.operator == "||" and bool(_EXIT.match(self._command, step.end + 2))

    def _saves_status(self, step: _Step) -> bool:
        return step.operator == "||" and bool(_SAVES_THE_STATUS.match(self._command, step.end + 2))

    def trace(self, notes: str) -> Trace:
        """Read the notes that the script wrote while it ran."""
        trace, previous = Trace(), None
        for note in notes.split("\0"):
            if failed := re.fullmatch(r"failed 0,(\d{1,3}(?: \d{1,3})*),(\w*),(.*)", note, re.S):
                trace.statuses.append(list(map(int, failed[1].split())))
                if "e" in failed[2]:  # the command itself has `set -e`
                    trace.left_out = trace.left_out or self._last_step_unless(failed[3])
            elif (broken := re.fullmatch(r"step (\d{1,6}) (\d{1,3})", note)) and int(broken[1]) < len(
                self._steps
            ):
                index = int(broken[1])
                # A failure passes through every later `&&` of its chain.
                if not (previous == index - 1 and self._steps[index - 1].operator == "&&"):
                    self._take_broken_chain(trace, index, int(broken[2]))
                previous = index
        return trace

    def _take_broken_chain(self, trace: Trace, index: int, status: int) -> None:
        steps, first, last = self._steps, index, index
        while first and steps[first - 1].operator in ("&&", "||"):
            first -= 1
        while last + 1 < len(steps) and steps[last].operator == "&&":
            last += 1
        if _BRANCH.match(steps[first].text) or _CONDITION.match(steps[index].text):
            return
        if all(_SETTING.fullmatch(step.text) for step in steps[index + 1 : last + 1]) and last > index:
            return  # a condition too, as in `nvidia-smi && export GPU=1`
        if steps[last].operator != "||":  # else the command deals with the failure itself
            trace.statuses.append([status])
        elif self._saves_status(steps[last]):
            trace.saved += 1
        skipped = steps[index + 1 : None if self._exits_after(steps[last]) else last + 1]
        trace.left_out = trace.left_out or next((step.text for step in skipped if _may_test(step)), "")

    def _last_step_unless(self, program: str) -> str:
        """The last step that may run tests, or nothing if `program` is in that step or a later one."""
        for step in reversed(self._steps):
            ours, theirs = (re.sub(r"[\s()]|\\\n|\b1(?=>)", "", text) for text in (step.text, program))
            if ours and (ours.endswith(theirs) or theirs.endswith(ours)):
                break
            if _may_test(step):
                return step.text
        return ""


def find_bash(path: str | None) -> str | None:
    return shutil.which("bash", path=path) or shutil.which("/bin/bash")


def _is_condition(text: str) -> bool:
    return bool(_CONDITION.match(re.sub(r"^(?:if|elif|while) +(?:! +)?", "", text)))


def _may_test(step: _Step) -> bool:
    return step.piped or not _RUNS_NO_TEST.fullmatch(step.text)


def _steps(command: str) -> Iterator[_Step]:
    start, piped, comment = 0, False, None
    for token in _TOKEN.finditer(command):
        if token["pipe"]:
            piped = True
        elif token["comment"]:
            comment = token.start()
        elif token["operator"] is not None:
            if text := command[start : token.start() if comment is None else comment].strip():
                yield _Step(text, token["operator"], token.start(), piped)
            start, piped, comment = token.end(), False, None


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
