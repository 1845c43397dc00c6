"""How a working tree differs from its commit, whatever git has been told to overlook.

An untracked source counts as a change. Build products, logs and notes do not.
"""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from pydantic import TypeAdapter

from gate.engine.records import Code
from gate.runners.config.schema import BenchCommand, Config, TestCommand
from gate.runners.system.git import (
    checked_out_commit,
    git,
    git_bytes,
    git_fields,
    registered_submodules,
    submodules,
    top_level,
)
from gate.runners.system.startup.sitecustomize import is_installed

Stamp = tuple[int, int]  # size, and time of the last write
_STAMPS = TypeAdapter(dict[str, Stamp])

MAX_FILES_NAMED = 100

_CODE = {
    *(".c", ".cc", ".cpp", ".cxx", ".c++", ".h", ".hh", ".hpp", ".hxx", ".h++"),
    *(".inc", ".inl", ".ipp", ".tpp"),
    *(".cu", ".cuh", ".ptx", ".hip", ".cl", ".metal", ".m", ".mm", ".s", ".asm", ".ll", ".mlir", ".def"),
    *(".comp", ".glsl", ".vert", ".frag", ".hlsl", ".hlsli", ".slang", ".wgsl", ".spvasm"),
    *(".py", ".pyx", ".pxd", ".rs", ".go", ".zig", ".swift", ".jl", ".mojo", ".f", ".f90", ".cuf"),
    *(".java", ".kt", ".cs", ".js", ".mjs", ".ts", ".lua", ".rb", ".pl", ".cmake", ".toml"),
}
_BUILD_SCRIPTS = {".sh", ".bash", ".mk", ".bzl", ".bazel", ".in", ".j2", ".jinja", ".tmpl", ".patch", ".ini"}
_BUILD_FILES = {"makefile", "gnumakefile", "cmakelists.txt", "cmakepresets.json", "meson.build", "setup.cfg"}
# Code may name these, but as outputs or as models, which no commit is expected to hold.
_NEVER_SOURCES = {".log", ".out", ".o", ".a", ".so", ".dylib", ".pyc", ".md", ".db", ".gguf", ".safetensors"}
_COMPILED = {
    ".o",
    ".a",
    ".dylib",
    ".spv",
    ".ptx",
    ".cubin",
    ".fatbin",
    ".hsaco",
    ".metallib",
    ".jar",
    ".wasm",
}
_SHARED_LIBRARY = re.compile(r"\.so(\.\d+)*$")
_CACHES = {".git", ".cache", ".triton", ".nv"}  # what they hold is looked up by a hash of its source
# Build systems and environments leave one of these at the top of a folder that is all theirs.
_MARKERS = ("CMakeCache.txt", "CACHEDIR.TAG", "meson-private", "pyvenv.cfg", "conda-meta", ".ninja_log")
_TOOL_FOLDERS = {"CMakeFiles", "__pycache__", "node_modules", "site-packages", ".ipynb_checkpoints", ".gate"}
# Each option overrides a setting that can hide a change. What is inside a submodule is looked at apart.
_DIFF = (
    *("-c", "core.fsmonitor=false", "-c", "diff.autoRefreshIndex=true"),
    *("diff", "--no-ext-diff", "--no-textconv", "--ignore-submodules=dirty"),
)


@dataclass(frozen=True)
class Sources:
    """Tells a project's sources from its other untracked files."""

    root: Path  # the project's
    config: Config
    products: Mapping[str, Stamp]  # what earlier builds and tests wrote, by its path from the top

    @cached_property
    def top(self) -> Path:
        return top_level(self.root) or self.root

    def among_untracked(self, loaded: Collection[Path]) -> list[Path]:
        """The untracked files that the tests may depend on. `loaded` are known to have been read."""
        unknown = [
            self.top / name
            for name, stamp in stamps(self.root).items()
            if self.products.get(name) != stamp and not self.is_result_file(self.top / name)
        ]
        sure = {path for path in unknown if path in loaded or _is_source(path)}
        others = [path for path in unknown if path not in sure and self._may_be_an_input(path)]
        return sorted(sure.union(self._named(others)))

    def products_since(self, before: Mapping[str, Stamp]) -> dict[str, Stamp]:
        """A source that was there before stays one when it is written, as by `touch` or a formatter."""
        products = {}
        for name, stamp in stamps(self.root).items():
            known = name in self.products
            rewritten = stamp != before.get(name) and (known or not _is_source(self.top / name))
            if name not in before or rewritten or self.products.get(name) == stamp:
                products[name] = stamp
        return products

    def binaries(self, *, trusts_cargo: bool) -> dict[str, Stamp]:
        """A stamp for each compiled file that no commit holds, ignored or not, by its path from the top."""
        tracked = set(git_fields(self.top, "ls-files", "-z", "--recurse-submodules"))
        found, visited = {}, set()
        for folder, subfolders, files in os.walk(self.top, followlinks=True):
            here = Path(folder)
            is_cargos = {"CACHEDIR.TAG", ".rustc_info.json"} <= set(files)
            if (resolved := here.resolve()) in visited or (trusts_cargo and is_cargos):
                subfolders.clear()
                continue
            visited.add(resolved)
            subfolders[:] = [name for name in sorted(subfolders) if self._may_hold_a_build(here / name)]
            for path in (here / name for name in sorted(files)):
                name = path.relative_to(self.top).as_posix()
                if name not in tracked and _is_compiled(path) and not self._is_outside_the_commit(path):
                    with suppress(OSError):
                        found[name] = stamp_of(path.stat())
        return found

    def _may_hold_a_build(self, folder: Path) -> bool:
        if folder.name in _TOOL_FOLDERS | _CACHES or self._is_outside_the_commit(folder):
            return False
        if folder.is_symlink():  # it may lead to a build on a scratch disk, or to a huge data set
            is_named = any(folder.name in test.command for test in self.config.test)
            if not (is_named or any(os.path.lexists(folder / marker) for marker in _MARKERS)):
                return False
        return not (os.access(folder, os.X_OK) and is_installed(Path(folder.name), folder.parent))

    def is_result_file(self, path: Path) -> bool:
        """Only an exact name counts, since a pattern could match a source too."""
        return any(path == self.root / name for name in self._result_files)

    @cached_property
    def _result_files(self) -> list[str]:
        commands: list[TestCommand | BenchCommand] = [*self.config.test, *self.config.bench]
        return [command.result_file for command in commands if command.result_file]

    @cached_property
    def _outside_the_commit(self) -> set[Path]:
        """The assets and result files, which gate.toml itself says are untracked."""
        patterns = [*self.config.assets, *self._result_files]
        return {path for pattern in patterns for path in self.root.glob(pattern)}

    def _is_outside_the_commit(self, path: Path) -> bool:
        return not self._outside_the_commit.isdisjoint({path, *path.parents})

    def _may_be_an_input(self, path: Path) -> bool:
        if path.suffix.lower() in _NEVER_SOURCES or self._is_outside_the_commit(path):
            return False
        is_a_run_file = path.suffix == ".json" and b'"committed_at"' in _start_of(path)
        return path.is_file() and not (_is_a_program(path) or is_a_run_file)

    def _named(self, paths: list[Path]) -> list[Path]:
        """Those that a build or test command or the committed code names, as in `#include "table.dat"`."""
        commands = "\n".join([*self.config.build, *(test.command for test in self.config.test)])
        named = set(re.findall(r"[\w.+-]+", re.sub(r"(>|\btee|\s-o)\s*(-a\s+)?\S+", " ", commands)))
        if suffixes := sorted({path.suffix[1:] for path in paths if path.suffix[1:].isalnum()}):
            quoted = rf"""[[:alnum:]_.+-]+\.({"|".join(suffixes)})["'>]"""
            search = ("grep", "--no-color", "--no-line-number", "--no-column", "-I", "-h", "-o", "-E", quoted)
            code = (f":(icase)*{suffix}" for suffix in sorted(_CODE - {".toml"}))
            matches = git(self.top, *search, "--", *code, "*CMakeLists.txt") or ""
            named.update(match[:-1] for match in matches.split("\n"))
        return [path for path in paths if path.name in named]


def stamps(root: Path) -> dict[str, Stamp]:
    """A stamp for each file that git neither tracks nor ignores, in submodules too, outside build folders."""
    by_name: dict[str, Stamp] = {}
    if top := top_level(root):
        for path in _untracked(top):
            with suppress(OSError):
                stamp = (0, 0) if path.is_dir() else stamp_of(path.lstat())
                by_name[path.relative_to(top).as_posix()] = stamp
    return by_name


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns


def read_products(path: Path) -> dict[str, Stamp]:
    try:
        return _STAMPS.validate_python(json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return {}


def write_products(path: Path, products: Mapping[str, Stamp]) -> None:
    path.write_text(json.dumps(products), encoding="utf-8")


def _untracked(top: Path) -> Iterator[Path]:
    @cache
    def is_generated(folder: Path) -> bool:
        if folder == top:
            return False
        if folder.name in _TOOL_FOLDERS or is_generated(folder.parent):
            return True
        # After a build in the source tree, the marker lies among the project's own files.
        marked = any(os.path.lexists(folder / marker) for marker in _MARKERS)
        return marked and not git(folder, "ls-files", "--", ":(exclude).gitignore", ":(exclude).gitkeep")

    for name in git_fields(
        top, "-c", "core.fsmonitor=false", "ls-files", "-z", "--others", "--exclude-standard"
    ):
        if not is_generated((top / name).parent):
            yield top / name
    for name in submodules(top, "HEAD"):
        if checked_out_commit(top / name):
            yield from _untracked(top / name)


def _is_source(path: Path) -> bool:
    if path.is_dir():  # git lists another repository as one folder
        return os.path.lexists(path / ".git")
    if path.suffix.lower() in _CODE | _BUILD_SCRIPTS or path.name.lower() in _BUILD_FILES:
        return True
    return _start_of(path).startswith(b"#!")


def _is_a_program(path: Path) -> bool:
    return os.access(path, os.X_OK) and b"\0" in _start_of(path)


def _is_compiled(path: Path) -> bool:
    return path.suffix in _COMPILED or _SHARED_LIBRARY.search(path.name) is not None or _is_a_program(path)


def _start_of(path: Path) -> bytes:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(1024)
    return b""


@dataclass(frozen=True)
class _TreeDiff:
    paths: list[Path]
    content: bytes  # tells one edit from another


def with_uncommitted(code: Code, sources: Sources) -> Code:
    top = sources.top
    loaded = [sources.root / name for name in code.files if not name.startswith("../")]
    differences = [
        *_tracked(top, sources),
        *(_of_file(path, top) for path in sources.among_untracked(loaded)),
    ]
    paths = {path.relative_to(top).as_posix() for difference in differences for path in difference.paths}
    names = [*sorted(paths), *(name for name in code.files if name.startswith("../"))]
    content = b"".join(difference.content for difference in differences)
    fields = {
        "dirty": bool(names),
        "dirty_files": [os.fsencode(name).decode(errors="replace") for name in names[:MAX_FILES_NAMED]],
        "changes": hashlib.sha256(content).hexdigest() if content else "",
    }
    return code.model_copy(update=fields)


def _tracked(top: Path, sources: Sources) -> Iterator[_TreeDiff]:
    """`top` is that of the repository, or of a submodule."""
    listed = git(top, *_DIFF, "--name-only", "--no-renames", "-z", "HEAD")
    if listed is None:  # a repository that git cannot read is not known to be clean
        yield _TreeDiff([top], b"")
        return
    changed = (top / name for name in listed.split("\0") if name)
    if paths := [path for path in changed if not sources.is_result_file(path)]:
        yield _TreeDiff(paths, git_bytes(top, *_DIFF, "--binary", "HEAD") or b"")
    overlooked, left_out = _overlooked(top)
    yield from (_of_file(top / name, top) for name in overlooked)
    for name, pinned in submodules(top, "HEAD").items():
        if commit := checked_out_commit(top / name):
            if commit != pinned:
                yield _TreeDiff([top / name], commit.encode())
            yield from _tracked(top / name, sources)
        elif name not in left_out and (name in registered_submodules(top) or any((top / name).glob("*"))):
            yield _of_file(top / name, top)


def _overlooked(top: Path) -> tuple[list[str], set[str]]:
    """The changed files that are assume-unchanged or skip-worktree, and what a sparse checkout lacks."""
    sparse = git(top, "config", "--type=bool", "core.sparseCheckout") == "true"
    changed, left_out = [], set()
    for entry in git_fields(top, "ls-files", "-v", "--stage", "-z"):
        fields, _, name = entry.partition("\t")
        tag, mode, blob, _ = fields.split()
        if not (tag == "S" or tag.islower()):
            continue
        if sparse and tag.upper() == "S" and not os.path.lexists(top / name):
            left_out.add(name)
        elif mode != "160000" and not _has_blob(top, name, blob):
            changed.append(name)
    return changed, left_out


def _has_blob(top: Path, name: str, blob: str) -> bool:
    if (top / name).is_symlink():
        return git(top, "cat-file", "blob", blob) == str((top / name).readlink())
    return git(top, "hash-object", "--", name) == blob


def _of_file(path: Path, top: Path) -> _TreeDiff:
    content = os.fsencode(path.relative_to(top))
    with suppress(OSError), path.open("rb") as file:
        content += hashlib.file_digest(file, "sha256").digest()
    return _TreeDiff([path], content)
