"""Catching a Python that has lost the redirection, and would import an editable install's working tree."""

import os
import re
import shutil
import site
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from gate.engine.errors import InfrastructureError
from gate.runners.checkouts.isolation import STARTUP
from gate.runners.checkouts.startup.sitecustomize import OUTSIDE

_SETTING = re.compile(r"(?<![\w$])PYTHONPATH=")


def keeping_the_redirection(command: str, variables: dict[str, str]) -> str:
    """A command often sets PYTHONPATH afresh."""
    return _SETTING.sub('PYTHONPATH="$GATE_STARTUP":', command) if "GATE_STARTUP" in variables else command


def refuse_escapes(session: int, variables: dict[str, str]) -> None:
    """Raises Outage if a process under `session` is such a Python. One that is very short can be missed."""
    if "GATE_WORKING_TREE" not in variables or not _is_editable(Path(variables["GATE_WORKING_TREE"])):
        return
    with suppress(psutil.Error):
        for process in ((parent := psutil.Process(session)), *parent.children(recursive=True)):
            with suppress(psutil.Error):
                if Path(process.exe()).name.startswith("python") and _has_escaped(process):
                    raise InfrastructureError(
                        f"the project's editable install {OUTSIDE}, since a Python ran with -I or -E, or "
                        "with PYTHONPATH replaced; add to it instead, as in PYTHONPATH=tests:$PYTHONPATH"
                    )


def _has_escaped(process: psutil.Process) -> bool:
    variables = process.environ()
    if "GATE_CHECKOUT" not in variables:  # it is ending, or was given an environment of its own
        return False
    ignores_variables = any(re.fullmatch(r"-[a-zA-Z]*[IE][a-zA-Z]*", one) for one in process.cmdline()[1:2])
    return ignores_variables or STARTUP not in variables.get("PYTHONPATH", "").split(os.pathsep)


@cache
def _is_editable(working_tree: Path) -> bool:
    """Whether an environment that a command is likely to use points into the working tree."""
    programs = filter(None, [sys.executable, shutil.which("python"), shutil.which("python3")])
    prefixes = {Path(program).parent.parent for program in programs}
    prefixes |= {marker.parent for marker in working_tree.glob("*/pyvenv.cfg")}
    folders = [
        Path(site.getusersitepackages()),
        *(f for p in prefixes for f in p.glob("lib/python*/*-packages")),
    ]
    pointers = (
        file for folder in folders for kind in ("*.pth", "*editable*.py") for file in folder.glob(kind)
    )
    inside = re.compile(re.escape(os.fsencode(working_tree)) + rb"(?![\w.-])")
    with suppress(OSError):
        return any(inside.search(file.read_bytes()) for file in pointers)
    return False
