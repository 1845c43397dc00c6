"""The folder in which gate keeps work between jobs, and what must be equal for that work to hold."""

import hashlib
import os
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from gate.engine.errors import UsageError
from gate.runners.system.environment import matches

CACHE_VARIABLE = "GATE_CACHE_DIR"  # "off" keeps nothing from one command to the next
PROJECT_VARIABLE = "GATE_PROJECT_CACHE_DIR"  # a sandbox or a runner names one project's folder
SIZE_VARIABLE = "GATE_CACHE_GB"
DEFAULT_GB = 10
MAX_AGE_S = 7 * 86_400  # no key can cover all that a build reads

# These differ from job to job, and only say where scratch files and sockets are.
_PASSING = (
    "TMPDIR",
    "DISPLAY",
    "XDG_*",
    "*_CACHE_DIR",
    "GATE_WORKING_TREE",
    "GATE_COMPILED",
    "GATE_LOCK_DIR",
)
_TOOLS = ("cc", "c++", "gcc", "clang", "ld", "nvcc", "hipcc", "glslc", "cmake", "cargo", "rustc", "python3")
_PACKAGE_LISTS = ("/etc/ld.so.cache", "/var/lib/dpkg/status", "/var/lib/rpm", "/var/lib/pacman/local")


def cache_root() -> Path | None:
    if named := os.environ.get(CACHE_VARIABLE):
        return None if named.lower() == "off" else Path(named).absolute()
    with suppress(RuntimeError):  # there is no home folder
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpu-kernel-gate")
    return None


def project_cache(repository: str) -> Path | None:
    if named := os.environ.get(PROJECT_VARIABLE):
        return None if named.lower() == "off" else Path(named)
    root = cache_root()
    return root and root / "projects" / digest(repository.lower())[:32]


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()


def machine_key(env: Mapping[str, str]) -> str:
    """A digest of gate, the variables, and the installed compilers and packages."""
    variables = {name: env[name] for name in env if not matches(name, _PASSING)}
    return digest(_gate_files(), sorted(variables.items()), list(map(stamp, _installed())))


def _installed() -> Iterator[Path]:
    """Installing or upgrading anything writes into one of these."""
    folders = [
        Path(entry)
        for name in ("PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH")
        for entry in os.environ.get(name, "").split(os.pathsep)
        if entry.startswith("/")
    ]
    yield from folders
    home = Path(os.environ.get("HOME", "/"))
    for prefix in (Path(sys.prefix), home / ".local", *(folder.parent for folder in folders)):
        for packages in sorted(prefix.glob("lib/python3*/*-packages")):
            yield from sorted(packages.glob("*.dist-info"))
    tools = (*_TOOLS, os.environ.get("CC", ""), os.environ.get("CXX", ""))
    yield from (Path(path) for tool in tools if (path := shutil.which(tool)))
    yield from map(Path, _PACKAGE_LISTS)
    yield from sorted(Path(os.environ.get("RUSTUP_HOME") or home / ".rustup").glob("toolchains/*"))


@cache
def _gate_files() -> str:
    """gate's version does not change while it is installed from git, but its files do."""
    from gate import engine, reference, runners

    files = (path for part in (engine, reference, runners) for path in Path(part.__path__[0]).rglob("*.py"))
    return digest([hashlib.sha256(path.read_bytes()).digest() for path in sorted(files)])


def stamp(path: Path) -> tuple[str, int, int]:
    with suppress(OSError):
        status = path.stat()
        return str(path), status.st_size, status.st_mtime_ns
    return str(path), 0, 0


def max_bytes() -> int:
    given = os.environ.get(SIZE_VARIABLE) or str(DEFAULT_GB)
    with suppress(ValueError, OverflowError):
        if float(given) >= 0:
            return int(float(given) * 1e9)
    raise UsageError(f"{SIZE_VARIABLE} is {given!r}; it must be a number of gigabytes")


def is_recent(made_s: float) -> bool:
    return 0 <= time.time() - made_s < MAX_AGE_S


def size_of(entry: Path) -> int:
    inside = (Path(folder, name) for folder, _, names in os.walk(entry) for name in names)
    return sum(path.lstat().st_size for path in (entry, *inside))


def make_room(project: Path) -> None:
    """Remove the builds and results that were used longest ago."""
    total, limit = 0, max_bytes()
    entries = [*project.glob("builds/*"), *project.glob("results/*")]
    for entry in sorted(entries, key=lambda entry: -stamp(entry)[2]):
        with suppress(OSError):  # another job is doing the same
            if (total := total + size_of(entry)) > limit:
                remove(entry)


def remove(entry: Path) -> None:
    """It is renamed first, so that no job finds half of it."""
    doomed = entry.rename(entry.with_name(f"removed-{os.getpid()}-{time.monotonic_ns()}"))
    if doomed.is_dir():
        shutil.rmtree(doomed, ignore_errors=True)
    else:
        doomed.unlink()
