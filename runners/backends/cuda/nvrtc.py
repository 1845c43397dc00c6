"""Compiling `.cu` files with NVRTC, which needs no GPU, and matching a kernel's needs to an architecture."""

import json
import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from gate.engine.api.declaration import Kernel
from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.hardware.devices import CUDA_ARCHITECTURE
from gate.runners.backends.base import KernelFault, Usage
from gate.runners.backends.compile_cache import build_id, cached, fingerprint
from gate.runners.backends.compiling import CompileCheck
from gate.runners.backends.staging import ResolvedLaunch
from gate.runners.system.text import read_source

# NVRTC has no C library. These stand in for the headers that kernels include for a few types.
_STDINT = "#pragma once\n" + "".join(
    f"typedef {sign} {base} {prefix}int{bits}_t;\n"
    for bits, base in ((8, "char"), (16, "short"), (32, "int"), (64, "long long"))
    for sign, prefix in (("signed", ""), ("unsigned", "u"))
)
_FLOAT = """#define FLT_MAX 3.402823466e+38f
#define FLT_MIN 1.175494351e-38f
#define FLT_EPSILON 1.192092896e-07f
"""
_MATH = """#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#define M_PI 3.14159265358979323846
"""
_HEADERS = {
    "stdint.h": _STDINT + "typedef unsigned long long uintptr_t;\n",
    "cstdint": "#include <stdint.h>\n",
    "float.h": _FLOAT,
    "cfloat": "#include <float.h>\n",
    "math.h": _MATH,
    "cmath": "#include <math.h>\n",
    **dict.fromkeys(("stddef.h", "cstddef", "stdio.h", "cstdio"), ""),
}


def meets(architecture: str, need: str) -> bool:
    """`sm_75` is met by that or any later architecture, `sm_90a` by that alone, `sm_100f` by its family."""
    card, wanted = CUDA_ARCHITECTURE.fullmatch(architecture), CUDA_ARCHITECTURE.fullmatch(need)
    if not wanted or not card:
        name = need if card else architecture
        raise UsageError(f"unknown CUDA need {name!r}; name an architecture such as sm_75")
    actual, minimum = int(card[1]), int(wanted[1])
    if wanted[2] == "a":
        return actual == minimum
    return actual >= minimum and (wanted[2] != "f" or actual // 10 == minimum // 10)


def missing_features(kernel: Kernel, architecture: str) -> list[str]:
    return [need for need in kernel.needs if not meets(architecture, need)]


def nvrtc_target(kernel: Kernel, architecture: str) -> str:
    """What to compile for. Features of one architecture alone must be asked for by their suffix."""
    suffix = next((need[-1] for need in kernel.needs if need[-1] in "af"), "")
    return architecture.rstrip("af") + suffix


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    symbol: str  # the entry's name after mangling
    usage: Usage


@cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        advice = "install gate with its cuda12, cuda13 or nvrtc extra"
        cause = str(error).splitlines()[0][:200]
        raise InfrastructureError(f"NVRTC is not installed ({cause}); {advice}") from None
    return nvrtc


def version() -> str:
    _, major, minor = _library().nvrtcVersion()
    return f"NVRTC {major}.{minor}"


def architectures() -> list[str]:
    return [f"sm_{number}" for number in _library().nvrtcGetSupportedArchs()[1]]


@cache
def _include_folders() -> list[str]:
    from cuda.pathfinder import find_nvidia_header_directory

    folders = (find_nvidia_header_directory(name) for name in ("cudart", "cccl", "nvcc"))
    return list(dict.fromkeys(folder for folder in folders if folder))


@cache
def _compiler_id() -> tuple[object, ...]:
    """All that goes into every compile: the library, and this module's own flags."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = load_nvidia_dynamic_lib("nvrtc").abs_path
    return version(), library and build_id(library), build_id(__file__)


def compile_source(
    source: Path, entry: str, *, architecture: str, defines: Sequence[tuple[str, str]], options: Sequence[str]
) -> Compiled:
    _library()

    def build() -> bytes:
        compiled = _compile(source, entry, architecture, defines, options)
        header = json.dumps([compiled.symbol, *astuple(compiled.usage)])
        return header.encode() + b"\n" + compiled.cubin

    toolkit = list(map(Path, _include_folders()))
    files = partial(fingerprint, source, options, start=Path.cwd(), toolkit=toolkit)
    settings = (_compiler_id(), entry, architecture, tuple(defines), tuple(options))
    header, _, cubin = cached(source, settings, files, build).partition(b"\n")
    symbol, *usage = json.loads(header)
    return Compiled(cubin, symbol, Usage(*usage))


def _compile(
    source: Path, entry: str, architecture: str, defines: Sequence[tuple[str, str]], options: Sequence[str]
) -> Compiled:
    nvrtc = _library()
    if architecture.rstrip("af") not in architectures():
        advice = "CUDA 13 starts at sm_75, and older cards need gate's cuda12 extra"
        raise InfrastructureError(f"{version()} cannot compile for {architecture}; {advice}")
    flags = [
        f"--gpu-architecture={architecture}",
        "--ptxas-options=--verbose",
        *(f"--include-path={folder}" for folder in (source.parent, *_include_folders())),
        *(f"--define-macro={name}={value}" for name, value in defines),
        *options,
    ]
    headers = [text.encode() for text in _HEADERS.values()], [name.encode() for name in _HEADERS]
    text = read_source(source).encode()
    _, program = nvrtc.nvrtcCreateProgram(text, bytes(source), len(_HEADERS), *headers)
    try:
        nvrtc.nvrtcAddNameExpression(program, entry.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise KernelFault("compile_error", _errors(log, entry, source) or status.name)
        symbol = nvrtc.nvrtcGetLoweredName(program, entry.encode())[1].decode()
        cubin = _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return Compiled(cubin, symbol, _usage(log, symbol))


def _fetch(program: Any, size_of: Any, copy: Any) -> bytes:
    buffer = bytearray(size_of(program)[1])
    copy(program, buffer)
    return bytes(buffer)


def _errors(log: str, entry: str, source: Path) -> str:
    lines = [line for line in log.strip("\0").splitlines() if re.search(r"error( #[\w-]+)?\s*:|fatal", line)]
    if lines and all("__nv_name_map" in line for line in lines):
        return f"{source.name} has no kernel named {entry}; name it with gate.Launch(entry=...)"
    return "\n".join(lines[:5])


def _usage(log: str, symbol: str) -> Usage:
    report = log.partition(f"Function properties for {symbol}\n")[2].partition("Function properties")[0]
    patterns = (r"Used (\d+) registers", r"(\d+) bytes spill stores", r"(\d+) bytes smem")
    return Usage(*(int(match[1]) if (match := re.search(pattern, report)) else None for pattern in patterns))


def compile_for(check: CompileCheck) -> dict[str, Any]:
    kernel = check.declared.kernel
    target = nvrtc_target(kernel, check.architecture)

    def usage_of(step: ResolvedLaunch) -> Usage:
        settings: dict[str, Any] = {
            "architecture": target,
            "defines": step.defines,
            "options": kernel.options,
        }
        return compile_source(step.source, str(step.entry), **settings).usage

    return check.of_source("cuda", version(), missing_features(kernel, check.architecture), usage_of)
