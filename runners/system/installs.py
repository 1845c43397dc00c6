"""How the project is installed in the Python environments that its tests are likely to use."""

import ast
import configparser
import os
import re
import shutil
import site
import sys
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path

from gate.runners.system.startup.sitecustomize import (
    INSTALLED,
    ProjectPackages,
    name_of,
    normalised,
    source_of,
)

_GATE = "gpu_kernel_gate"
_SEES_ITS_BASE = re.compile(rb"include-system-site-packages *= *true")


def package_names(*folders: Path) -> list[str]:
    """The names that pyproject.toml, setup.cfg and setup.py in these folders give the project."""
    names = set()
    for folder, read in product(folders, (_pyproject_name, _setup_cfg_name, _setup_py_name)):
        with suppress(
            OSError, ValueError, LookupError, TypeError, AttributeError, SyntaxError, configparser.Error
        ):
            names.add(normalised(read(folder)))  # pip reports a bad file
    return sorted(names)


def _pyproject_name(folder: Path) -> str:
    settings = tomllib.loads((folder / "pyproject.toml").read_text("utf-8-sig"))
    name: str = (settings.get("project") or settings["tool"]["poetry"])["name"]
    return name


def _setup_cfg_name(folder: Path) -> str:
    settings = configparser.ConfigParser()
    settings.read(folder / "setup.cfg", "utf-8-sig")
    return settings["metadata"]["name"]


def _setup_py_name(folder: Path) -> str:
    """The file is never run, so the name must be a string, or a variable that is set to one."""
    nodes = list(ast.walk(ast.parse((folder / "setup.py").read_bytes())))
    variables = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
    calls = (node for node in nodes if isinstance(node, ast.Call))
    setups = (call for call in calls if ast.unparse(call.func).rpartition(".")[2] == "setup")
    given = {keyword.arg: keyword.value for call in setups for keyword in call.keywords}["name"]
    name: str = ast.literal_eval(variables.get(ast.unparse(given), given))
    return name


def pythons_activated_in(command: str) -> list[Path]:
    """The Python of each environment that a shell command activates, by its script or through conda."""
    words = [Path(os.path.expandvars(word)) for word in re.findall(r"[^\s'\";&|=()]+", command)]
    paths = [Path(os.path.expanduser(word)) for word in words]  # noqa: PTH111 - Path raises for ~nobody
    prefixes = [path.parent.parent for path in paths if path.match("bin/activate")]
    if any(path.name in ("conda", "mamba", "micromamba") for path in paths):
        prefixes += [path for path in paths if os.path.isdir(path / "conda-meta")]  # noqa: PTH112
        with suppress(OSError):
            listed = map(Path, (Path.home() / ".conda/environments.txt").read_text().splitlines())
            prefixes += [prefix for prefix in listed if Path(prefix.name) in words]
    return [prefix / "bin/python" for prefix in prefixes]


def site_folders(working_tree: Path) -> set[Path]:
    """The site-packages of gate, PATH, PYTHONPATH and the working tree's environments."""
    pythons = list(map(Path, filter(None, [sys.executable, shutil.which("python"), shutil.which("python3")])))
    pythons += [marker.parent / "bin/python" for marker in working_tree.glob("*/pyvenv.cfg")]
    folders = {folder for python in pythons for folder in sites_of(python, os.environ)}
    return folders | {Path(site.getusersitepackages())}


def sites_of(python: Path, variables: Mapping[str, str]) -> set[Path]:
    """The site-packages of one Python. Give its path as it was started, since a venv's is a link."""
    prefixes = {python.parent.parent}
    marker = python.parent.parent / "pyvenv.cfg"
    if not os.path.isfile(marker) or _SEES_ITS_BASE.search(marker.read_bytes()):  # noqa: PTH113
        prefixes.add(python.resolve().parent.parent)
    patterns = ("lib*/python*/*-packages", "local/lib*/python*/*-packages")  # Debian's pip uses the second
    folders = {folder for prefix, pattern in product(prefixes, patterns) for folder in prefix.glob(pattern)}
    search_path = map(Path, variables.get("PYTHONPATH", "").split(os.pathsep))
    return folders | {folder for folder in search_path if folder.name in INSTALLED}


def detached_installs(working_tree: Path, packages: ProjectPackages, sites: Iterable[Path]) -> Iterator[Path]:
    """The .dist-info of each install of the project that an edit in the working tree does not reach."""
    for dist_info in (info for folder in sites for info in folder.glob("*.dist-info")):
        folder, is_editable = source_of(dist_info)
        if folder and folder.is_relative_to(working_tree):
            is_detached = not is_editable
        else:
            is_detached = packages.owns(dist_info)
        if is_detached and name_of(dist_info) != _GATE:
            yield dist_info
