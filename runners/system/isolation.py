"""Keeping a checkout's processes to its own code, so that base and head cannot be the same by accident.

Search paths, Python's imports and cargo's build folder are redirected into the checkout. Each `refuse_`
function raises InfrastructureError for one way around that.
"""

import os
import re
import shlex
import stat
import tempfile
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from gate.engine.errors import InfrastructureError
from gate.runners.system.installs import detached_installs, site_folders
from gate.runners.system.startup import sitecustomize
from gate.runners.system.startup.sitecustomize import OUTSIDE, counterpart, name_of, packages_in, source_of

STARTUP = str(Path(sitecustomize.__file__).parent)
SHARED_CARGO_VARIABLE = "GATE_SHARED_CARGO_FOLDERS"
MAX_FILES = 2000  # that are looked at in each folder
FILE_TIME_LAG_NS = 10_000_000  # file times come from a clock that moves once in each kernel tick

_ESCAPED = (
    "since a Python ran with -I or -E, or with PYTHONPATH replaced; "
    "add to it instead, as in PYTHONPATH=tests:$PYTHONPATH"
)
_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")
_CODE_SUFFIXES = (".py", ".sh", ".so", ".dylib")
_PYTHONPATH_ASSIGNMENT = re.compile(r"(?<![\w$])PYTHONPATH=")
_CARGO_VARIABLES = {"target-dir": "CARGO_TARGET_DIR", "build-dir": "CARGO_BUILD_BUILD_DIR"}
_ABSOLUTE_PATH = re.compile(r"(?<![\w.$})*/])(?:~|\$HOME|\$\{HOME\})?/[\w./+-]++(?![$`{])")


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
    markers = {
        "GATE_CHECKOUT": str(checkout),
        "GATE_WORKING_TREE": str(working_tree),
        "GATE_STARTUP": STARTUP,
    }
    return {name: os.pathsep.join(entries) for name, entries in moved.items()} | markers


def refuse_outside(paths: Iterable[Path], variables: dict[str, str]) -> None:
    """Refuse a file of the project that lies outside this checkout."""
    if "GATE_CHECKOUT" not in variables:
        return
    checkout, working_tree = Path(variables["GATE_CHECKOUT"]), Path(variables["GATE_WORKING_TREE"])
    for path in paths:
        if expected := counterpart(path, checkout, working_tree):
            advice = "name it by a path from the project's root"
            name = expected.relative_to(checkout) if expected != checkout else "the project's folder"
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


def keeping_the_redirection(command: str, variables: dict[str, str]) -> str:
    """The command, with our start-up folder put first wherever it sets PYTHONPATH."""
    if "GATE_STARTUP" not in variables:
        return command
    return _PYTHONPATH_ASSIGNMENT.sub('PYTHONPATH="$GATE_STARTUP":', command)


def has_escaped(arguments: Sequence[str], variables: Mapping[str, str]) -> bool:
    """Whether a Python that was started in a checkout, with these, has lost the redirection."""
    if "GATE_CHECKOUT" not in variables:  # it is ending, or was given an environment of its own
        return False
    ignores_variables = any(re.fullmatch(r"-[a-zA-Z]*[IE][a-zA-Z]*", word) for word in arguments[1:2])
    return ignores_variables or STARTUP not in variables.get("PYTHONPATH", "").split(os.pathsep)


def refuse_editable_install(sites: Iterable[Path], variables: Mapping[str, str]) -> None:
    """Refuse a Python that has escaped, if its environment or a likely one points into the working tree."""
    working_tree = Path(variables["GATE_WORKING_TREE"])
    folders, patterns = {*sites, *site_folders(working_tree)}, ("*.pth", "*editable*.py")
    pointers = (file for folder in folders for pattern in patterns for file in folder.glob(pattern))
    inside = re.compile(re.escape(os.fsencode(working_tree)) + rb"(?![\w.-])")
    with suppress(OSError):
        if any(inside.search(file.read_bytes()) for file in pointers):
            raise InfrastructureError(f"the project's editable install {OUTSIDE}, {_ESCAPED}")


def refuse_installed_copy(sites: Iterable[Path], variables: Mapping[str, str]) -> None:
    """Refuse a Python that has escaped, if its environment has the project, and not from this side."""
    side = Path(variables["GATE_CHECKOUT"]).parent
    for dist_info in detached_installs(Path(variables["GATE_WORKING_TREE"]), packages_in(variables), sites):
        if not (source_of(dist_info)[0] or dist_info.resolve()).is_relative_to(side):
            raise InfrastructureError(f"the installed {name_of(dist_info)} {OUTSIDE}, {_ESCAPED}")


def cargo_variables(checkout: Path, root: Path, env: Mapping[str, str]) -> dict[str, str]:
    """If a setting leads out of this side's folder, cargo builds in `target` under the project's root."""
    settings = [(name, Path(env[name])) for name in _CARGO_VARIABLES.values() if name in env]
    settings += _cargo_settings(checkout, env)
    side = checkout.parent
    shared = [(name, path) for name, path in settings if not (root / path).resolve().is_relative_to(side)]
    if not shared:
        return {}
    private = {name: str(root / "target") for name, _ in shared}
    return private | {SHARED_CARGO_VARIABLE: "\n".join(str(folder) for _, folder in shared)}


def refuse_shared_cargo_folder(command: str, variables: Mapping[str, str]) -> None:
    """Refuse a command that names cargo's shared build folder, whose contents belong to neither side."""
    for folder in variables.get(SHARED_CARGO_VARIABLE, "").splitlines():
        if folder in command:
            name = Path(folder).name
            raise InfrastructureError(f"a command names cargo's shared folder {name}; use $CARGO_TARGET_DIR")


def _cargo_settings(checkout: Path, env: Mapping[str, str]) -> Iterator[tuple[str, Path]]:
    from gate.runners.system.git import git_fields  # every worker imports this module, and needs no records

    committed = git_fields(checkout, "ls-files", "-z", "--", "*.cargo/config", "*.cargo/config.toml")
    folders = [(checkout / name).parent for name in committed]
    folders += [parent / ".cargo" for parent in checkout.parents]
    folders.append(Path(env.get("CARGO_HOME") or Path.home() / ".cargo"))
    for file in (folder / name for folder in folders for name in ("config", "config.toml")):
        with suppress(OSError, ValueError, TypeError, AttributeError):  # cargo reports a bad file itself
            build = tomllib.loads(file.read_text(encoding="utf-8-sig")).get("build", {})
            for key in _CARGO_VARIABLES.keys() & build.keys():
                yield _CARGO_VARIABLES[key], file.parent.parent / build[key]


def refuse_shared_build(command: str, variables: Mapping[str, str], *, started_ns: int) -> None:
    """Refuse a command that names a program that was built after this side was checked out.

    A program that the command built itself, after `started_ns`, is this side's own.
    """
    if "GATE_CHECKOUT" not in variables:
        return
    checked_out_ns = Path(variables["GATE_CHECKOUT"], ".git").stat().st_mtime_ns
    for named in _ABSOLUTE_PATH.findall(command):
        path = Path(re.sub(r"^\$\{?HOME\}?", "~", named)).expanduser()
        if any(checked_out_ns <= built_ns < started_ns for built_ns in _build_times_ns(path)):
            advice = "build inside the project"
            raise InfrastructureError(f"both sides would run the same build of {path.name}; {advice}")


def _build_times_ns(path: Path) -> Iterator[int]:
    if Path(tempfile.gettempdir()).is_relative_to(path) or Path.home().is_relative_to(path):
        return
    inside = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    for file in (path, *islice(inside, MAX_FILES)):
        with suppress(OSError):
            status = file.stat()
            if stat.S_ISREG(status.st_mode) and status.st_mode & stat.S_IXUSR:
                yield status.st_ctime_ns
