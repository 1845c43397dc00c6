"""What a project's files suggest about how it is built and where its kernels are."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath

from gate.runners.text import decode

MOST_FILES = 50_000
READ_BYTES = 256 << 10

_NOT_SOURCES = re.compile(r"\..*|(cmake-)?build([-_].*)?|target|dist|node_modules|venv|site-packages")
_BACKENDS = {
    ".cu": "cuda",
    **dict.fromkeys((".comp", ".glsl", ".spv"), "vulkan"),
    ".hip": "rocm",
    ".metal": "metal",
    ".cl": "opencl",
    ".wgsl": "webgpu",
}
_CUDA_ENTRY = re.compile(r"\b__global__\b[^;{]{0,300}?\b(?!__launch_bounds__)([A-Za-z_]\w{0,80})\s*\(", re.A)
# op: a pattern for the names that kernels of it go by
_OPS = {
    "dequantize": "dequant",
    "quantize": "quant",
    "matmul": "mat_?mul|mul_?mat|gemm|gemv|mat_?vec|mmv|mmq",
    "softmax": "soft_?max",
    "rms_norm": "rms",
    "gelu": "gelu",
    "silu": "silu|swish",
    "rope": "rope",
    "attention": "attention|attn",
    "convert": "convert",
}


@dataclass(frozen=True)
class Source:
    path: str  # from the project's root
    backend: str
    entry: str = ""  # the first kernel in a CUDA file

    @property
    def name(self) -> str:
        """A Python identifier, whatever the file is called."""
        words = re.sub(r"\W+", "_", self.entry or PurePosixPath(self.path).stem, flags=re.A).strip("_")
        return f"{self.backend}_{words[:60]}".rstrip("_")

    @property
    def op(self) -> str | None:
        """A guess from its names."""
        names = (self.entry, PurePosixPath(self.path).name)
        return next((op for name in names for op, like in _OPS.items() if re.search(like, name, re.I)), None)


@dataclass(frozen=True)
class Survey:
    ggml: bool
    cargo: bool
    cmake: bool
    pytest: bool
    sources: list[Source]

    @property
    def backends(self) -> list[str]:
        return sorted({source.backend for source in self.sources})


def survey(root: Path) -> Survey:
    cmake = (root / "CMakeLists.txt").is_file()
    ggml_headers = ("ggml/include/ggml.h", "include/ggml.h")
    sources = (_source(path, root) for path in islice(_files(root), MOST_FILES) if path.suffix in _BACKENDS)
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


def _source(path: Path, root: Path) -> Source | None:
    """None for a file that only holds code for others to include, or that cannot be read."""
    name, backend, text = path.relative_to(root).as_posix(), _BACKENDS[path.suffix], _head(path)
    if backend == "cuda":
        entry = _CUDA_ENTRY.search(re.sub(r"//.*", "", text))
        return Source(name, backend, entry[1]) if entry else None
    if path.suffix == ".glsl" and "local_size" not in text:
        return None
    return Source(name, backend) if text else None


def _uses_pytest(root: Path) -> bool:
    marks = ("pytest.ini", "conftest.py", "test_*.py", "test*/test_*.py")
    configured = any("pytest" in _head(root / name) for name in ("pyproject.toml", "setup.cfg", "tox.ini"))
    return configured or any(any(root.glob(mark)) for mark in marks)


def _head(path: Path) -> str:
    with suppress(OSError):
        if path.is_file():  # opening a pipe would block
            with path.open("rb") as file:
                return decode(file.read(READ_BYTES))
    return ""
