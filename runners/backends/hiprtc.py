"""Compiling `.hip` files with hipRTC, which needs no card."""

import ctypes
import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from gate.engine.errors import InfrastructureError
from gate.runners.backends.base import KernelFault, Usage
from gate.runners.backends.compiling import CompileCheck
from gate.runners.backends.staging import ResolvedLaunch
from gate.runners.parsers.register_usage import reported_in
from gate.runners.system.text import read_source

# hipRTC has what these declare built in, and a ROCm with only its runtime lacks the files.
_BUILT_IN_HEADERS = ("hip/hip_runtime.h", "hip/hip_fp16.h")


def compile_for(check: CompileCheck) -> dict[str, Any]:
    kernel, architecture = check.declared.kernel, check.architecture
    missing = [need for need in kernel.needs if need != architecture]
    version = re.search(r"\d+\.\d+", Path(_library()._name).resolve().name)  # hiprtcVersion says 9.0 for all
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "hip").mkdir()
        for header in _BUILT_IN_HEADERS:
            Path(folder, header).touch()
        usage_of = partial(_compile, architecture=architecture, options=(*kernel.options, f"-I{folder}"))
        return check.of_source("rocm", f"hipRTC {version[0] if version else ''}".strip(), missing, usage_of)


def _rocm_folder() -> Path:
    return Path(os.environ.get("ROCM_PATH") or os.environ.get("CONDA_PREFIX") or "/opt/rocm")


@cache
def _library() -> ctypes.CDLL:
    for folder in (_rocm_folder() / "lib", Path("/opt/rocm/lib"), Path()):
        with suppress(OSError):
            return ctypes.CDLL(str(folder / "libhiprtc.so"))
    raise InfrastructureError("libhiprtc.so does not load; install ROCm 6 or later, and set ROCM_PATH to it")


def _compile(step: ResolvedLaunch, *, architecture: str, options: Sequence[str]) -> Usage:
    hiprtc, program, entry = _library(), ctypes.c_void_p(), str(step.entry)
    flags = [
        f"--offload-arch={architecture}",
        "-Rpass-analysis=kernel-resource-usage",
        *(f"-I{folder}" for folder in (step.source.parent, _rocm_folder() / "include")),
        *(f"-D{name}={value}" for name, value in step.defines),
        *options,
    ]
    text, name = read_source(step.source).encode(), step.source.name.encode()
    hiprtc.hiprtcCreateProgram(ctypes.byref(program), text, name, 0, None, None)
    try:
        hiprtc.hiprtcAddNameExpression(program, entry.encode())
        encoded = (ctypes.c_char_p * len(flags))(*map(str.encode, flags))
        failed, size = hiprtc.hiprtcCompileProgram(program, len(flags), encoded), ctypes.c_size_t()
        hiprtc.hiprtcGetProgramLogSize(program, ctypes.byref(size))
        hiprtc.hiprtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value + 1))
        report = log.value.decode(errors="replace")
        if failed:
            errors = [line.rpartition("/input/")[2] for line in report.splitlines() if "error:" in line]
            raise KernelFault("compile_error", "\n".join(errors[:5]) or f"hipRTC failed with status {failed}")
        hiprtc.hiprtcGetLoweredName(program, entry.encode(), ctypes.byref(symbol := ctypes.c_char_p()))
        wanted = f"/{(symbol.value or b'').decode()}"
    finally:
        hiprtc.hiprtcDestroyProgram(ctypes.byref(program))
    used = (c for c in reported_in(report) if c.test.endswith(wanted))
    return next((Usage(c.registers, c.spill_bytes, c.shared_bytes, c.occupancy) for c in used), Usage())
