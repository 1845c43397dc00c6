"""Telling which files are suites, without running them or importing the engine."""

import ast
import os
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import pytest

CONFIG_FILE = "gate.toml"
SUITE_FILE = "gate_suite.py"
_DECLARING = ("check", "kernel", "program")


@dataclass(frozen=True)
class FoundSuite:
    path: Path  # a suite, or a gate.toml that is in error
    folder: Path  # one in which `gate run` would use the same project


def suite_at(path: Path, session: pytest.Session) -> FoundSuite | None:
    if path.name == CONFIG_FILE:
        return _for_config(path, session)
    if path.suffix != ".py":
        return None
    for folder in path.parents:
        if _configured_suite(folder) == path:
            return FoundSuite(path, folder)
    named = session.isinitpath(path)
    if path.name == SUITE_FILE and (named or not _configured_suite(path.parent)):
        return FoundSuite(path, path.parent)
    return FoundSuite(path, session.config.invocation_params.dir) if named and _is_suite(path) else None


def beside_testpaths(config: pytest.Config) -> list[Path]:
    """The project's suite, if `testpaths` would keep a plain `pytest` from it."""
    suite = _configured_suite(config.rootpath) or config.rootpath / SUITE_FILE
    reached = any(
        suite.is_relative_to(folder := _normal(config.rootpath / arg)) and _is_reached(suite, folder, config)
        for arg in config.args
    )
    return [suite] if suite.is_file() and not reached else []


def _for_config(path: Path, session: pytest.Session) -> FoundSuite | None:
    """The suite that a gate.toml names, unless pytest will come across that file by itself."""
    suite = _configured_suite(path.parent)
    if suite is None:
        return None
    if suite != path and (session.isinitpath(suite) or _is_reached(suite, path.parent, session.config)):
        return None
    return FoundSuite(suite, path.parent)


def _is_reached(path: Path, folder: Path, config: pytest.Config) -> bool:
    if not path.is_relative_to(folder):
        return False
    between = path.relative_to(folder).parts[:-1]
    return not any(fnmatch(name, pattern) for name in between for pattern in config.getini("norecursedirs"))


def _configured_suite(folder: Path) -> Path | None:
    """The suite that the folder's gate.toml names, or that file itself if it is in error."""
    path = folder / CONFIG_FILE
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises in a folder that we may not enter)
        return None
    import tomllib

    from gate.runners.system.text import read_source

    try:
        names = [value for key, value in tomllib.loads(read_source(path)).items() if key.lower() == "suite"]
        suite = _normal(folder / names[0].replace("\\", "/")) if names else None
        return suite if suite is None or suite.is_file() else path
    except (OSError, ValueError, AttributeError, RecursionError):
        return path


def _normal(path: Path) -> Path:
    return Path(os.path.normpath(path))


def _is_suite(path: Path) -> bool:
    """Whether a file uses gate.kernel or gate.program, and holds none of pytest's own tests."""
    try:
        source = path.read_bytes()
        if b"gate" not in source or path.name == "conftest.py":
            return False
        nodes = list(ast.walk(ast.parse(source)))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return False
    aliases = {
        name.asname or name.name
        for node in nodes
        if isinstance(node, ast.Import)
        for name in node.names
        if name.name == "gate"
    }
    return any(_declares(node, aliases) for node in nodes) and not any(map(_is_test, nodes))


def _declares(node: ast.AST, aliases: set[str]) -> bool:
    if isinstance(node, ast.ImportFrom):
        return (node.module, node.level) == ("gate", 0) and any(n.name in _DECLARING for n in node.names)
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return node.value.id in aliases and node.attr in _DECLARING
    return False


def _is_test(node: ast.AST) -> bool:
    if isinstance(node, ast.ClassDef):
        return node.name.startswith("Test")
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return False
    is_a_kernel = any(ast.unparse(d).startswith(("gate.kernel(", "kernel(")) for d in node.decorator_list)
    return node.name.startswith("test") and not is_a_kernel


def has_pytest_tests(suite: Path) -> bool:
    try:
        return any(map(_is_test, ast.parse(suite.read_bytes()).body))
    except (OSError, SyntaxError, ValueError, RecursionError):  # loading the suite will report it
        return False
