"""Detecting how a project is built, where its kernels are, and how its GLSL shaders are launched.

The results only go into drafts, so shaders are read with patterns and macros are not expanded.
"""

import keyword
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath

from gate.engine.api.custom_ops import RESERVED_NAMES
from gate.engine.ops.registry import BUILT_IN_OPS
from gate.reference.block_formats import GGUF_TYPES
from gate.runners.config.project import SOURCE_BACKENDS
from gate.scaffold.entry_points import WORTH_PARSING, EntryPoint, entry_points, words

MAX_FILES = 50_000
READ_BYTES = 256 << 10
MAX_PYTHON_BYTES = 16 << 20  # parsed in all
BLANK = "..."

_NOT_SOURCES = re.compile(r"\..*|(cmake-)?build([-_].*)?|target|dist|node_modules|venv|site-packages")
_CUDA_ENTRY = re.compile(r"\b__global__\b[^;{]{0,300}?\b(?!__launch_bounds__)([A-Za-z_]\w{0,80})\s*\(", re.A)
_CUDA_POINTER = re.compile(r"([^,*]{0,200})\*[\w\s]{0,60}?\b([A-Za-z_]\w{0,60})\s{0,9}", re.A)
_QUANTIZED_TYPE = re.compile("|".join(n for n in GGUF_TYPES if n not in ("F32", "F16", "BF16")), re.I)
# Words in a kernel's name that say how it computes, and not what. Any other word may make it another op.
_NEUTRAL_WORD = re.compile(
    r"kernel|main|shader|cuda|gpu|vk|vulkan|metal|fwd|forward|naive|simple|plain|fast|tiled|shared|online"
    r"|warp|subgroup|rows?|inplace|vectori[sz]ed|half|float|(b?f|fp|float)(16|32)|v?[0-9]+"
)
_CTEST = re.compile(r"\b(enable_testing\s*\(|include\s*\(\s*CTest\b)", re.I)
_COMMENT = re.compile(r"//.*|/\*(?s:.*?)(?:\*/|\Z)")
_BLOCK = re.compile(r"\blayout\s{0,9}\(([^()]{0,200})\)([\w\s]{0,200})\{([^{}]{0,4000})\}", re.A)
_MEMBER = re.compile(r"\b([A-Za-z_]\w{0,60})\s{0,9}(?:\[\w{0,60}\]\s{0,9})?[,;]", re.A)


@dataclass(frozen=True)
class Binding:
    """A shader's buffer, or a parameter of a CUDA kernel."""

    name: str
    written: bool
    is_array: bool = True


@dataclass(frozen=True)
class ShaderInterface:
    buffers: tuple[Binding, ...]  # by binding
    push_constants: tuple[str, ...]
    has_uniform_block: bool
    local_size: tuple[int | None, ...]  # along x, y and z. None where only the host code knows it
    has_size_constants: bool  # specialisation constants set it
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
        local_size=tuple(_local_size(axis, text) for axis in "xyz"),
        has_size_constants=bool(re.search(r"\blocal_size_[xyz]_id\b", text)),
        by_workgroup="gl_WorkGroupID" in text and "gl_GlobalInvocationID" not in text,
        includes=tuple(re.findall(r'#[ \t]{0,9}include[ \t]{0,9}["<]([\w./-]{1,200})[">]', text, re.A)),
    )


def _local_size(axis: str, text: str) -> int | None:
    if f"local_size_{axis}" not in text:
        return None if "local_size" not in text and axis == "x" else 1  # an include may have it
    if size := _number(f"local_size_{axis}", text):
        return size
    # As in llama.cpp, a named constant may share the id, and so give the usual size.
    index = _number(f"local_size_{axis}_id", text)
    shared = re.search(rf"\bconstant_id ?= ?{index} ?\)[\w ]{{1,80}}= ?([0-9]{{1,9}})u?;", text)
    return int(shared[1]) if shared else None


def usable_name(name: str) -> str:
    """A name that an op's input or parameter may have."""
    return (
        f"{name}_" if keyword.iskeyword(name) or name in (*RESERVED_NAMES, "case", "gate", "args") else name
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
    parameters: tuple[Binding, ...] = ()  # of its CUDA kernel

    @property
    def name(self) -> str:
        """A Python identifier, whatever the file is called."""
        name = re.sub(r"\W+", "_", self.entry or PurePosixPath(self.path).stem, flags=re.A).strip("_")
        return f"{self.backend}_{name[:60]}".rstrip("_")

    @property
    def quantized_type(self) -> str | None:
        match = _QUANTIZED_TYPE.search(f"{self.entry} {PurePosixPath(self.path).stem}")
        return match[0].upper() if match else None

    @property
    def op(self) -> str | None:
        """The op that its entry point is named after, or its file if the entry point's name says nothing."""
        subject = _subject(self.entry) or _subject(PurePosixPath(self.path).stem)
        for op in BUILT_IN_OPS.values():
            takes_type = not (op.types and self.quantized_type) or self.quantized_type in op.types
            if takes_type and any(re.fullmatch(alias, subject) for alias in op.aliases):
                return op.name
        return None


def _subject(name: str) -> str:
    return "".join(
        word for word in words(_QUANTIZED_TYPE.sub("_", name)) if not _NEUTRAL_WORD.fullmatch(word)
    )


@dataclass(frozen=True)
class Survey:
    """The build systems and kernel sources that a project has."""

    ggml: bool
    cargo: bool
    cmake: bool
    pytest: bool
    sources: list[KernelSource]
    entry_points: list[EntryPoint]
    test_suites: list[str]  # of "ctest", "cargo" and "pytest", those that have tests

    @property
    def backends(self) -> list[str]:
        backends = {source.backend for source in self.sources}
        return sorted(backends | {"cuda"} if self.entry_points else backends)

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
    cargo = (root / "Cargo.toml").is_file()
    has_tests = {
        "ctest": bool(_CTEST.search(re.sub(r"#.*", "", _read_start(root / "CMakeLists.txt")))),
        "cargo": cargo and any("test]" in _read_start(path) for path in files if path.suffix == ".rs"),
        "pytest": any(re.fullmatch(r"test_.*\.py|.*_test\.py", name) for name in by_name),
    }
    paths = {path.relative_to(root).as_posix() for path in files}
    return Survey(
        ggml=cmake and any((root / header).is_file() for header in ggml_headers),
        cargo=cargo,
        cmake=cmake,
        pytest=has_tests["pytest"] or _uses_pytest(root),
        sources=[source for source in sources if source],
        entry_points=entry_points(_python_texts(root, files), paths),
        test_suites=[name for name, is_there in has_tests.items() if is_there],
    )


def _python_texts(root: Path, files: list[Path]) -> Iterator[tuple[str, str]]:
    left = MAX_PYTHON_BYTES
    for path in files:
        text = _read_start(path) if path.suffix == ".py" and left > 0 else ""
        if text and (path.name == "__init__.py" or WORTH_PARSING.search(text)):
            left -= len(text)
            yield path.relative_to(root).as_posix(), text


def _files(root: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if not _NOT_SOURCES.fullmatch(name))
        yield from (Path(folder, name) for name in sorted(names))


def _source(path: Path, root: Path, by_name: dict[str, list[Path]]) -> KernelSource | None:
    """None for a file that only holds code for others to include, or that cannot be read."""
    name, backend, text = path.relative_to(root).as_posix(), SOURCE_BACKENDS[path.suffix], _read_start(path)
    if backend == "cuda":
        text = _COMMENT.sub("", text)
        if not (entry := _CUDA_ENTRY.search(text)):
            return None
        return KernelSource(name, backend, entry[1], parameters=_cuda_parameters(text[entry.end() :]))
    if not text or (path.suffix == ".glsl" and "local_size" not in text):
        return None
    if path.suffix not in (".comp", ".glsl"):
        return KernelSource(name, backend)
    shader = interface_of(text)
    folders = (_include_folder(include, path.parent, by_name) for include in shader.includes)
    distinct = tuple(dict.fromkeys(folder for folder in folders if folder))
    return KernelSource(name, backend, shader=shader, include_folders=distinct)


def _cuda_parameters(text: str) -> tuple[Binding, ...]:
    """From the text that follows the opening parenthesis."""
    parameters = []
    for declared in text[:4000].partition(")")[0].split(","):
        if pointer := _CUDA_POINTER.fullmatch(declared):
            parameters.append(Binding(pointer[2], written="const" not in pointer[1].split()))
        elif names := re.findall(r"[A-Za-z_]\w*", declared, re.A)[1:]:
            parameters.append(Binding(names[-1], written=False, is_array=False))
    return tuple(parameters)


def _include_folder(include: str, beside: Path, by_name: dict[str, list[Path]]) -> str | None:
    """The nearest folder that has the file, unless it is the shader's own."""
    parts = PurePosixPath(include).parts
    namesakes = by_name.get(PurePosixPath(include).name, [])
    paths = [path for path in namesakes if path.parts[-len(parts) :] == parts]
    folders = [os.path.relpath(path.parents[len(parts) - 1], beside) for path in paths]
    return None if "." in folders else min(folders, key=len, default=None)


def _uses_pytest(root: Path) -> bool:
    settings = ("pyproject.toml", "setup.cfg", "tox.ini")
    configured = any("pytest" in _read_start(root / name) for name in settings)
    return configured or any((root / name).is_file() for name in ("pytest.ini", "conftest.py"))


def _read_start(path: Path) -> str:
    with suppress(OSError):
        if path.is_file():  # opening a pipe would block
            with path.open("rb") as file:
                return file.read(READ_BYTES).decode("utf-8-sig", "replace")
    return ""
