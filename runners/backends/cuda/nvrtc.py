"""CUDA's needs, which are architectures: `sm_75` means that one or any later.

Compiling a `.cu` file with NVRTC, which needs no GPU.

Compiling a kernel for a card that is not here.
"""

import json
import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from gate.engine.api.declaration import Kernel
from gate.engine.api.kernel import DeclaredKernel
from gate.engine.api.launch import calling
from gate.engine.case import Case
from gate.engine.cases.guarded_buffers import lay_out
from gate.engine.cases.vectors import VectorFactory
from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.hardware.devices import CUDA_ARCHITECTURE, Device
from gate.engine.ops.registry import Catalog
from gate.runners.backends.base import NO_BYTES, Call, KernelFault
from gate.runners.backends.compile_cache import fingerprint, kept, stamp
from gate.runners.backends.staging import ResolvedLaunch, Staging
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


# What a launch function is told of the absent card: the least that every card has.
_PROPERTIES = {
    "subgroup_size": 32,
    "multiprocessors": 1,
    "max_grid": [2**31 - 1, 65_535, 65_535],
    "max_block": [1024, 1024, 64],
    "max_shared_bytes": 48 << 10,
}


def meets(architecture: str, need: str) -> bool:
    have, wanted = CUDA_ARCHITECTURE.fullmatch(architecture), CUDA_ARCHITECTURE.fullmatch(need)
    if not wanted or not have:
        raise UsageError(
            f"unknown CUDA need {need if have else architecture!r}; name an architecture such as sm_75"
        )
    ours, theirs = int(have[1]), int(wanted[1])
    if wanted[2] == "a":  # features of exactly that architecture
        return ours == theirs
    return ours >= theirs and (wanted[2] != "f" or ours // 10 == theirs // 10)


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
    registers: int | None
    spill_bytes: int | None


@cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        advice = "install gate with its cuda12, cuda13 or nvrtc extra"
        raise InfrastructureError(
            f"NVRTC is not installed ({str(error).splitlines()[0][:200]}); {advice}"
        ) from None
    return nvrtc


def version() -> str:
    _, major, minor = _library().nvrtcVersion()
    return f"NVRTC {major}.{minor}"


def architectures() -> list[str]:
    return [f"sm_{number}" for number in _library().nvrtcGetSupportedArchs()[1]]


@cache
def _include_folders() -> list[str]:
    from cuda.pathfinder import find_nvidia_header_directory

    found = (find_nvidia_header_directory(name) for name in ("cudart", "cccl", "nvcc"))
    return list(dict.fromkeys(folder for folder in found if folder))


@cache
def _identity() -> tuple[object, ...]:
    """All that goes into every compile: the library, and this module's own flags."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = load_nvidia_dynamic_lib("nvrtc").abs_path
    return version(), library and stamp(library), stamp(__file__)


def compile_source(
    source: Path, entry: str, *, architecture: str, defines: Sequence[tuple[str, str]], options: Sequence[str]
) -> Compiled:
    _library()

    def compile_it() -> bytes:
        compiled = _compile(source, entry, architecture, defines, options)
        return (
            json.dumps([compiled.symbol, compiled.registers, compiled.spill_bytes]).encode()
            + b"\n"
            + compiled.cubin
        )

    toolkit = list(map(Path, _include_folders()))
    files = partial(fingerprint, source, options, start=Path.cwd(), toolkit=toolkit)
    settings = (_identity(), entry, architecture, tuple(defines), tuple(options))
    facts, _, cubin = kept(source, settings, files, compile_it).partition(b"\n")
    return Compiled(cubin, *json.loads(facts))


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
    _, program = nvrtc.nvrtcCreateProgram(
        read_source(source).encode(), bytes(source), len(_HEADERS), *headers
    )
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
    return Compiled(cubin, symbol, *_resources(log, symbol))


def _fetch(program: Any, size_of: Any, copy: Any) -> bytes:
    buffer = bytearray(size_of(program)[1])
    copy(program, buffer)
    return bytes(buffer)


def _errors(log: str, entry: str, source: Path) -> str:
    lines = [line for line in log.strip("\0").splitlines() if re.search(r"error( #[\w-]+)?\s*:|fatal", line)]
    if lines and all("__nv_name_map" in line for line in lines):
        return f"{source.name} has no kernel named {entry}; name it with gate.Launch(entry=...)"
    return "\n".join(lines[:5])


def _resources(log: str, symbol: str) -> tuple[int | None, int | None]:
    report = log.partition(f"Function properties for {symbol}\n")[2]
    registers, spills = (
        re.search(r"Used (\d+) registers", report),
        re.search(r"(\d+) bytes spill stores", report),
    )
    return (int(registers[1]) if registers else None), (int(spills[1]) if spills else None)


def compile_for(
    architecture: str, declared: DeclaredKernel, catalog: Catalog, cases: list[Case]
) -> dict[str, Any]:
    """Compile every variant that these cases would launch, and return the fields of a Compilation."""
    kernel = declared.kernel
    if missing := missing_features(kernel, architecture):
        return {"status": "needs", "reason": f"needs {', '.join(missing)}"}
    device = Device(
        "cuda",
        0,
        architecture,
        "gpu",
        0,
        0,
        architecture=architecture,
        features=(architecture,),
        properties=_PROPERTIES,
    )
    target, compiler = nvrtc_target(kernel, architecture), version()
    try:
        with calling(device):
            variants = {
                (s.source, s.entry or kernel.name, s.defines) for s in _steps(declared, catalog, cases)
            }
        compiled = [
            compile_source(source, entry, architecture=target, defines=defines, options=kernel.options)
            for source, entry, defines in sorted(variants)
        ]
    except KernelFault as fault:
        status = "needs" if fault.kind == "unsupported" else "compile_error"
        return {"status": status, "reason": str(fault), "compiler": compiler}
    usage = {
        name: max((asdict(one)[name] for one in compiled if asdict(one)[name] is not None), default=None)
        for name in ("registers", "spill_bytes")
    }
    return {"status": "compiles", "compiler": compiler, **usage}


def _steps(declared: DeclaredKernel, catalog: Catalog, cases: list[Case]) -> list[ResolvedLaunch]:
    """Raises the kernel's refusal only if it declines every case."""
    steps: list[ResolvedLaunch] = []
    refusal = KernelFault("unsupported", "its limits admit no case")
    for case in cases:
        vectors = VectorFactory(catalog, case.op, case.type)
        data = vectors.of(case).frame().data if declared.prepare else NO_BYTES
        try:
            steps += Staging(
                Call(declared, case, lay_out(vectors.op, vectors.fmt, case), data, nullcontext)
            ).steps
        except KernelFault as fault:
            if fault.kind != "unsupported":
                raise
            refusal = fault
    if not steps:
        raise refusal
    return steps
