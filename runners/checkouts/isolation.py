"""Keeping a checkout's processes to its own code, so that base and head cannot be the same by accident."""

import os
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gate.engine.errors import InfrastructureError
from gate.runners.checkouts.startup import sitecustomize
from gate.runners.checkouts.startup.sitecustomize import OUTSIDE, counterpart

STARTUP = str(Path(sitecustomize.__file__).parent)
_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")
_CODE_SUFFIXES = (".py", ".sh", ".so", ".dylib")


def variables(checkout: Path, working_tree: Path) -> dict[str, str]:
    """Search paths that lead into the working tree lead into the checkout instead."""
    moved = {
        name: [
            str(counterpart(Path(entry), checkout, working_tree) or entry) if entry.startswith("/") else entry
            for entry in os.environ[name].split(os.pathsep)
        ]
        for name in _SEARCH_PATHS
        if os.environ.get(name)
    }
    moved["PYTHONPATH"] = [STARTUP, *moved.get("PYTHONPATH", [])]
    own = {"GATE_CHECKOUT": str(checkout), "GATE_WORKING_TREE": str(working_tree), "GATE_STARTUP": STARTUP}
    return {name: os.pathsep.join(entries) for name, entries in moved.items()} | own


def refuse_outside(paths: Iterable[Path], variables: dict[str, str]) -> None:
    """Raises Outage if one of these is the project's, but not the checkout's."""
    if "GATE_CHECKOUT" not in variables:
        return
    checkout, working_tree = Path(variables["GATE_CHECKOUT"]), Path(variables["GATE_WORKING_TREE"])
    for path in paths:
        if own := counterpart(path, checkout, working_tree):
            advice = "name it by a path from the project's root"
            name = own.relative_to(checkout) if own != checkout else "the project's folder"
            raise InfrastructureError(f"{name} {OUTSIDE}, so both sides would run it; {advice}")


def code_named_in(command: str) -> list[Path]:
    """The folders, programs and scripts that a shell command names by an absolute path."""
    words = shlex.shlex(command, posix=True, punctuation_chars=True)
    words.whitespace_split, words.commenters, named = True, "", set[str]()
    with suppress(ValueError):  # a quotation is not closed, which the shell will report
        named.update(word[word.index("/") :] for word in words if re.match(r"([\w-]+=)?/", word))
    named.update(re.findall(r"(?<![^\s'\"=])/[^\s'\";&|]+", command))  # inside `sh -c "..."`
    paths = [Path(name) for name in sorted(named) if os.path.exists(name)]  # noqa: PTH110
    return [path for path in paths if path.suffix in _CODE_SUFFIXES or os.access(path, os.X_OK)]
