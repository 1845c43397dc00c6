"""Importing a suite."""

import hashlib
import importlib
import os
import re
import sys
import types
from contextlib import suppress
from pathlib import Path

from gate.engine.declaration import Kernel
from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.programs import Program
from gate.engine.suite import Suite, collecting
from gate.runners import backends
from gate.runners.checkouts.isolation import refuse_outside
from gate.runners.checkouts.startup.sitecustomize import INSTALLED, was_refused
from gate.runners.text import read_source
from gate.runners.tracebacks import describe

_OURS = Path(backends.__file__).parents[2]  # gate declares the bundled and libggml kernels


def load_suite(name: str) -> Suite:
    """Load a file by its absolute path, or an installed module by its name.

    "module:argument" calls that module's `declare(argument)`, as for a libggml build.
    """
    try:
        with collecting() as suite:
            if Path(name).is_absolute():
                _run_file(Path(name))
            else:
                module, _, argument = name.partition(":")
                imported = importlib.import_module(module)
                if argument:
                    imported.declare(argument)
    except BaseException as error:  # a suite may even call sys.exit()
        raise (InfrastructureError if was_refused(error) else UsageError)(describe(error)) from None
    # A module declares its kernels when it is imported, and a project may import the bundled ones again.
    for module in [module for module in sys.modules if module.startswith("gate.kernels")]:
        del sys.modules[module]
    for declared in suite.kernels.values():
        backends.check(declared.kernel)
        _check_match(declared.kernel, suite)
    check_isolation(suite)
    return suite


def _check_match(kernel: Kernel, suite: Suite) -> None:
    for type in kernel.types if kernel.matches else ():
        if f"{kernel.matches}[{type}]" not in suite.kernels or kernel.matches == kernel.id:
            other = f"{kernel.matches}[{type}]"
            raise UsageError(f"{kernel.declared_at}: it matches {other}, which is no other kernel here")


def _run_file(path: Path) -> None:
    # Python's bytecode cache can miss an edit made within a second, and would dirty the checkout.
    sys.dont_write_bytecode = True
    sys.path[:0] = dict.fromkeys([str(path.parent), str(Path.cwd())])
    module = types.ModuleType(path.stem if path.stem not in sys.modules else f"{path.stem}_suite")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(read_source(path), path, "exec"), module.__dict__)


def loaded_files(suite: Suite, root: Path) -> dict[str, str]:
    """The SHA-256 of each module, kernel source, program and shared library that came from the project."""
    modules = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    paths = {Path(name) for name in modules if isinstance(name, str)} | _libraries() | _programs(suite)
    paths = {path for path in paths if path.is_relative_to(root) and not INSTALLED & set(path.parts)}
    return {
        path.relative_to(root).as_posix() if path.is_relative_to(root) else f"../{path.name}": _sha256(path)
        for path in sorted(paths | _sources(suite))
        if os.path.isfile(path)  # noqa: PTH113
    }


def check_isolation(suite: Suite) -> None:
    """In a checkout, imports are redirected. This covers whatever the project loads by its path."""
    if "GATE_CHECKOUT" in os.environ:
        programs = {path for path in _programs(suite) if os.path.isfile(path)}  # noqa: PTH113
        sources = {path for path in _sources(suite) if not path.is_relative_to(_OURS)}
        libraries = {path for path in _libraries() if ".so" in path.suffixes}
        refuse_outside(libraries | programs | sources, dict(os.environ))


def _libraries() -> set[Path]:
    with suppress(OSError):  # macOS does not list a process's libraries
        return set(map(Path, set(re.findall(r" (/.*)", os.fsdecode(Path("/proc/self/maps").read_bytes())))))
    return set()


def _programs(suite: Suite) -> set[Path]:
    routes = {declared.kernel.route for declared in suite.kernels.values()}
    programs = [Program.of(route.target) for route in routes if route.module == "program"]
    return {Path(os.path.normpath(Path(one.folder, word))) for one in programs for word in one.command}


def _sources(suite: Suite) -> set[Path]:
    kernels = [declared.kernel for declared in suite.kernels.values()]
    return {
        Path(name) for one in kernels for name in (one.source, one.declared_at.rpartition(":")[0]) if name
    }


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
