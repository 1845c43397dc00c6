"""Narrowing a `[[test]]` command to some of its tests."""

import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

from gate.runners.config.schema import TestCommand, placeholder

MAX_TESTS = 200
_NOT_ONE_COMMAND = re.compile(r"[|&;<>`\n#]|\$\(")


def narrowed(test: TestCommand, names: Sequence[str]) -> TestCommand | None:
    """A command that runs these tests, and perhaps a few more. None if gate cannot write one."""
    if not 0 < len(names) <= MAX_TESTS:
        return None
    if test.rerun:
        return test.model_copy(
            update={"command": placeholder("tests").sub(lambda _: shlex.join(names), test.rerun)}
        )
    command = test.command.strip()
    if _NOT_ONE_COMMAND.search(command):
        return None
    words = command.split()
    programs = [PurePosixPath(word).name for word in words]
    select = next((_SELECTORS[program] for program in programs if program in _SELECTORS), None)
    if not (select and (arguments := select(names, words))):
        return None
    return test.model_copy(update={"command": f"{command} {shlex.join(arguments)}"})


def _functions(names: Sequence[str]) -> list[str]:
    """Each test's own name, without its module and parameters. Empty unless all are plain words."""
    found = list(dict.fromkeys(name.partition("[")[0].rpartition("::")[2] for name in names))
    return found if all(name.isidentifier() for name in found) else []


def _pytest(names: Sequence[str], words: Sequence[str]) -> list[str]:
    functions = _functions(names)
    return functions and ["-k", " or ".join(functions)]


def _cargo(names: Sequence[str], words: Sequence[str]) -> list[str]:
    functions = _functions(names) if "test" in words else []
    return functions if "--" in words or not functions else ["--", *functions]


def _ctest(names: Sequence[str], words: Sequence[str]) -> list[str]:
    return ["-R", _any_of(names)]


def _backend_ops(names: Sequence[str], words: Sequence[str]) -> list[str]:
    cases = [re.fullmatch(r"(\w+)\((.*)\)", name) for name in names]
    return ["-p", _any_of([case[2] for case in cases if case])] if all(cases) else []


def _any_of(texts: Sequence[str]) -> str:
    """A regular expression that CMake and C++ both read."""
    return "^(" + "|".join(re.sub(r"[][\\^$.|?*+(){}]", r"\\\g<0>", text) for text in texts) + ")$"


_SELECTORS: dict[str, Callable[[Sequence[str], Sequence[str]], list[str]]] = {
    "pytest": _pytest,
    "cargo": _cargo,
    "ctest": _ctest,
    "test-backend-ops": _backend_ops,
}
