"""Detecting how a project is built, where its kernels are, and how its GLSL shaders are launched.

The results only go into drafts, so shaders are read with patterns and macros are not expanded.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath

from gate.engine.ops.registry import BUILT_IN_OPS
from gate.runners.config.project import SOURCE_BACKENDS

MAX_FILES = 50_000
READ_BYTES = 256 << 10

_NOT_SOURCES = re.compile(r"\..*|(cmake-)?build([-_].*)?|target|dist|node_modules|venv|site-packages")
_CUDA_ENTRY = re.compile(r"\b__global__\b[^;{]{0,300}?\b(?!__launch_bounds__)([A-Za-z_]\w{0,80})\s*\(", re.A)
_COMMENT = re.compile(r"//.*|/\*(?s:.*?)(?:\*/|\Z)")
_BLOCK = re.compile(r"\blayout\s{0,9}\(([^()]{0,200})\)([\w\s]{0,200})\{([^{}]{0,4000})\}", re.A)
_MEMBER = re.compile(r"\b([A-Za-z_]\w{0,60})\s{0,9}(?:\[\w{0,60}\]\s{0,9})?[,;]", re.A)


@dataclass(frozen=True)
class Binding:
    name: str
    written: bool


@dataclass(frozen=True)
class ShaderInterface:
    buffers: tuple[Binding, ...]  # by binding
    push_constants: tuple[str, ...]
    has_uniform_block: bool
    local_size: int | None
    local_size_id: int | None  # the specialisation constant that sets it
    by_workgroup: bool  # it finds its work from the workgroup's index, and not the invocation's
    includes: tuple[str, ...]


def interface_of(text: str) -> ShaderInterface:
    text = _COMMENT.sub("", text)
    buffers: dict[int, Binding] = {}
    push_constants: list[str] = []
    has_uniform_block = False
    for layout, qualifiers, body in _BLOCK.findall(text):
        members, words, binding = _MEMBER.findall(body), qualifiers.split(), _number("binding", layout)
        if "push_constant" in layout:
            push_constants = members
        elif "uniform" in words:
            has_uniform_block = True
        elif binding is not None and members:
            buffers.setdefault(binding, Binding(members[-1], written="readonly" not in words))
    return ShaderInterface(
        buffers=tuple(buffers[binding] for binding in sorted(buffers)),
        push_constants=tuple(push_constants),
        has_uniform_block=has_uniform_block,
        local_size=_number("local_size_x", text),
        local_size_id=_number("local_size_x_id", text),
        by_workgroup="gl_WorkGroupID" in text and "gl_GlobalInvocationID" not in text,
        includes=tuple(re.findall(r'#[ \t]{0,9}include[ \t]{0,9}["<]([\w./-]{1,200})[">]', text, re.A)),
    )


def _number(key: str, text: str) -> int | None:
    match = re.search(rf"\b{key}\s{{0,9}}=\s{{0,9}}([0-9]{{1,9}})", text)
    return int(match[1]) if match else None


@dataclass(frozen=True)
class KernelSource:
    path: str  # from the project's root
    backend: str
    entry: str = ""  # the first kernel in a CUDA file
    shader: ShaderInterface | None = None
    include_folders: tuple[str, ...] = ()  # from its own folder

    @property
    def name(self) -> str:
        """A Python identifier, whatever the file is called."""
        words = re.sub(r"\W+", "_", self.entry or PurePosixPath(self.path).stem, flags=re.A).strip("_")
        return f"{self.backend}_{words[:60]}".rstrip("_")

    @property
    def op(self) -> str | None:
        """A guess: the op whose alias comes first in its entry point's name, or else in its file's."""
        names = f"{self.entry} {PurePosixPath(self.path).name}"
        matches = [
            (match.start(), op.name)
            for op in BUILT_IN_OPS.values()
            for alias in op.aliases
            if (match := re.search(alias, names, re.I))
        ]
        return min(matches)[1] if matches else None


@dataclass(frozen=True)
class Survey:
    """The build systems and kernel sources that a project has."""

    ggml: bool
    cargo: bool
    cmake: bool
    pytest: bool
    sources: list[KernelSource]

    @property
    def backends(self) -> list[str]:
        return sorted({source.backend for source in self.sources})

    @property
    def has_glsl(self) -> bool:
        return any(source.shader for source in self.sources)


def survey(root: Path) -> Survey:
    cmake = (root / "CMakeLists.txt").is_file()
    ggml_headers = ("ggml/include/ggml.h", "include/ggml.h")
    files = list(islice(_files(root), MAX_FILES))
    by_name: dict[str, list[Path]] = {}
    for path in files:
        by_name.setdefault(path.name, []).append(path)
    sources = (_source(path, root, by_name) for path in files if path.suffix in SOURCE_BACKENDS)
    return Survey(
        ggml=cmake and any((root / header).is_file() for header in ggml_headers),
        cargo=(root / "Cargo.toml").is_file(),
        cmake=cmake,
        pytest=_uses_pytest(root),
        sources=[source for source in sources if source],
    )


def _files(root: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if not _NOT_SOURCES.fullmatch(name))
        yield from (Path(folder, name) for name in sorted(names))


def _source(path: Path, root: Path, by_name: dict[str, list[Path]]) -> KernelSource | None:
    """None for a file that only holds code for others to include, or that cannot be read."""
    name, backend, text = path.relative_to(root).as_posix(), SOURCE_BACKENDS[path.suffix], _read_start(path)
    if backend == "cuda":
        entry = _CUDA_ENTRY.search(re.sub(r"//.*", "", text))
        return KernelSource(name, backend, entry[1]) if entry else None
    if not text or (path.suffix == ".glsl" and "local_size" not in text):
        return None
    if path.suffix not in (".comp", ".glsl"):
        return KernelSource(name, backend)
    shader = interface_of(text)
    folders = (_include_folder(include, path.parent, by_name) for include in shader.includes)
    distinct = tuple(dict.fromkeys(folder for folder in folders if folder))
    return KernelSource(name, backend, shader=shader, include_folders=distinct)


def _include_folder(include: str, beside: Path, by_name: dict[str, list[Path]]) -> str | None:
    """The nearest folder that has the file, unless it is the shader's own."""
    parts = PurePosixPath(include).parts
    namesakes = by_name.get(PurePosixPath(include).name, [])
    paths = [path for path in namesakes if path.parts[-len(parts) :] == parts]
    folders = [os.path.relpath(path.parents[len(parts) - 1], beside) for path in paths]
    return None if "." in folders else min(folders, key=len, default=None)


def _uses_pytest(root: Path) -> bool:
    marks = ("pytest.ini", "conftest.py", "test_*.py", "test*/test_*.py")
    settings = ("pyproject.toml", "setup.cfg", "tox.ini")
    configured = any("pytest" in _read_start(root / name) for name in settings)
    return configured or any(any(root.glob(mark)) for mark in marks)


def _read_start(path: Path) -> str:
    with suppress(OSError):
        if path.is_file():  # opening a pipe would block
            with path.open("rb") as file:
                return file.read(READ_BYTES).decode("utf-8-sig", "replace")
    return ""
