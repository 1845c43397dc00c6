"""How the project is installed in the Python environments that its tests are likely to use."""

import os
import shutil
import site
import sys
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from gate.runners.system.startup.sitecustomize import INSTALLED, name_of, normalised, source_of

_GATE = "gpu_kernel_gate"


def package_names(*folders: Path) -> list[str]:
    """The names that pyproject.toml in these folders gives the project."""
    names = set()
    for folder in folders:
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):  # pip reports a bad file
            settings = tomllib.loads((folder / "pyproject.toml").read_text("utf-8-sig"))
            names.add(normalised((settings.get("project") or settings["tool"]["poetry"])["name"]))
    return sorted(names)


def site_folders(working_tree: Path, programs: Iterable[Path] = ()) -> set[Path]:
    """The site-packages of gate, PATH, PYTHONPATH, the working tree's environments and these programs."""
    pythons = map(Path, filter(None, [sys.executable, shutil.which("python"), shutil.which("python3")]))
    prefixes = {program.parent.parent for program in (*pythons, *programs)}
    prefixes |= {marker.parent for marker in working_tree.glob("*/pyvenv.cfg")}
    folders = {folder for prefix in prefixes for folder in prefix.glob("lib/python*/*-packages")}
    search_path = map(Path, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    folders.update(folder for folder in search_path if folder.name in INSTALLED)
    return folders | {Path(site.getusersitepackages())}


def detached_installs(working_tree: Path, names: list[str], sites: Iterable[Path]) -> Iterator[Path]:
    """The .dist-info of each install of the project that an edit in the working tree does not reach."""
    for dist_info in (info for folder in sites for info in folder.glob("*.dist-info")):
        folder, is_editable = source_of(dist_info)
        if folder and folder.is_relative_to(working_tree):
            is_detached = not is_editable
        else:
            is_detached = name_of(dist_info) in names
        if is_detached and name_of(dist_info) != _GATE:
            yield dist_info
