"""Finding the libraries of a libggml build in a build folder or an install prefix."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from gate.engine.errors import UsageError
from gate.runners.system.text import read_source

# Where libggml lies in the folder that the user names, and where its backends lie from there.
_LIBRARY_FOLDERS = (".", "bin", "lib", "lib64", "lib/*-linux-*", "src", "ggml/src", "build/bin", "build/src")
_BACKEND_FOLDERS = (".", "ggml-*", "ggml", "ggml/*")
_MODULE_FOLDERS = ("bin", "libexec")  # an install may keep dynamically loaded backends apart
_MAX_DEPTH = 3  # of libggml in those folders

_LIBRARY = re.compile(r"libggml(?:-(?P<part>[\w.+-]+?))?(?:(?:\.\d+)*\.dylib|\.so(?:\.\d+)*)")
_ALIASES = {"hip": "rocm", "mtl": "metal", "htp": "hexagon"}  # a file and its registry may differ in name
RPC = "ggml-rpc"  # it forwards to other machines, and has no kernels of its own


@dataclass(frozen=True)
class Build:
    main: Path  # libggml, which holds the registry of backends
    base: Path  # libggml-base, which holds types and graphs; in a build without one, libggml
    backends: dict[str, list[Path]]  # several files, where a backend is built for several CPUs

    def header(self, name: str) -> Path | None:
        """A header of the build: from its install prefix, or from the source tree that CMake was given."""
        for folder in self.main.parents[:_MAX_DEPTH]:
            roots = [folder]
            if (cache := folder / "CMakeCache.txt").is_file():
                roots += map(
                    Path, re.findall("^CMAKE_HOME_DIRECTORY:INTERNAL=(.+)", read_source(cache), re.M)
                )
            for root, inside in product(roots, ("include", "ggml/include")):
                if (root / inside / name).is_file():
                    return root / inside / name
        return None


def backend_name(spelling: str) -> str:
    name = re.sub(r"[^\w.+]", "", spelling.lower().partition("-")[0])
    return f"ggml-{_ALIASES.get(name, name)}"


def find_build(folder: Path) -> Build:
    if not folder.is_dir():
        if folder.exists():
            raise UsageError(f"{folder} is a file; name the build folder that holds libggml")
        raise UsageError(f"{folder} is not there; build libggml in it, or add `build` steps to gate.toml")
    homes = _folders(folder, _LIBRARY_FOLDERS)
    home = next((home for home in homes if "" in _libraries([home])), None)
    if home is None:
        advice = "name llama.cpp's build folder or install prefix, built with -DBUILD_SHARED_LIBS=ON"
        if any((home / "libggml.a").exists() for home in homes):
            advice = "this build is static, so configure it with -DBUILD_SHARED_LIBS=ON"
        raise UsageError(f"{folder} holds no libggml.so or libggml.dylib: {advice}")
    parts = _libraries([*_folders(home, _BACKEND_FOLDERS), *_folders(folder, _MODULE_FOLDERS)])
    main = parts.pop("")
    base = parts.pop("base", main)
    backends: dict[str, list[Path]] = {}
    for part, path in parts.items():
        backends.setdefault(backend_name(part), []).append(path)
    return Build(main, base, backends)


def is_ggml_library(path: Path) -> bool:
    return _LIBRARY.fullmatch(path.name) is not None


def _folders(root: Path, patterns: Iterable[str]) -> list[Path]:
    paths = [path for p in patterns for path in (sorted(root.glob(p)) if "*" in p else [root / p])]
    return [path for path in paths if path.is_dir()]


def _libraries(folders: Iterable[Path]) -> dict[str, Path]:
    """Each library by what follows "libggml-". The shortest name links to the version that was built last."""
    libraries: dict[str, Path] = {}
    for folder in folders:
        for path in sorted(folder.glob("libggml*"), key=lambda path: (len(path.name), path.name)):
            if (match := _LIBRARY.fullmatch(path.name)) and path.is_file():
                libraries.setdefault(match["part"] or "", path.resolve())
    return libraries
