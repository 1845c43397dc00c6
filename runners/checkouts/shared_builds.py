"""Catching a benchmark command that runs a build from outside its checkout, where both sides share it."""

import os
import re
import stat
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from gate.engine.errors import InfrastructureError

MAX_FILES = 2000  # that are looked at in each folder
_ABSOLUTE_PATH = re.compile(r"(?<![\w.$})*/])(?:~|\$HOME|\$\{HOME\})?/[\w./+-]++(?![$`{])")


def refuse_shared_build(command: str, variables: Mapping[str, str], *, started_ns: int) -> None:
    """Raises Outage if the command names a program that was built after this side was checked out.

    A program that the command built itself, after `started_ns`, is this side's own.
    """
    if "GATE_CHECKOUT" not in variables:
        return
    checked_out_ns = Path(variables["GATE_CHECKOUT"], ".git").stat().st_mtime_ns
    for named in _ABSOLUTE_PATH.findall(command):
        path = Path(re.sub(r"^\$\{?HOME\}?", "~", named)).expanduser()
        if any(checked_out_ns <= built_ns < started_ns for built_ns in _build_times_ns(path)):
            raise InfrastructureError(
                f"both sides would run the same build of {path.name}; build inside the project"
            )


def _build_times_ns(path: Path) -> Iterator[int]:
    if Path(tempfile.gettempdir()).is_relative_to(path) or Path.home().is_relative_to(path):
        return
    inside = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    for file in (path, *islice(inside, MAX_FILES)):
        with suppress(OSError):
            found = file.stat()
            if stat.S_ISREG(found.st_mode) and found.st_mode & stat.S_IXUSR:
                yield found.st_ctime_ns
