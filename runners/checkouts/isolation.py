"""Keeping a checkout's processes to its own code, so that base and head cannot be the same by accident."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from gate.engine.errors import Outage
from gate.runners.checkouts.startup import sitecustomize
from gate.runners.checkouts.startup.sitecustomize import OUTSIDE, counterpart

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
    moved["PYTHONPATH"] = [str(Path(sitecustomize.__file__).parent), *moved.get("PYTHONPATH", [])]
    own = {"GATE_CHECKOUT": str(checkout), "GATE_WORKING_TREE": str(working_tree)}
    return {name: os.pathsep.join(entries) for name, entries in moved.items()} | own


def refuse_outside(paths: Iterable[Path], variables: dict[str, str]) -> None:
    """Raises Outage if one of these is the project's, but not the checkout's."""
    if "GATE_CHECKOUT" not in variables:
        return
    checkout, working_tree = Path(variables["GATE_CHECKOUT"]), Path(variables["GATE_WORKING_TREE"])
    for path in paths:
        if own := counterpart(path, checkout, working_tree):
            advice = "name it by a path from the project's root"
            raise Outage(f"{own.relative_to(checkout)} {OUTSIDE}, so both sides would run it; {advice}")


def code_named_in(command: str) -> list[Path]:
    """The programs and scripts that a shell command names by an absolute path."""
    paths = [Path(word) for word in re.findall(r"(?<![^\s'\"=])/[^\s'\";&|]+", command) if len(word) < 255]
    return [p for p in paths if p.is_file() and (p.suffix in _CODE_SUFFIXES or os.access(p, os.X_OK))]
