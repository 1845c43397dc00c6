"""CUDA through CuPy: `.cu` files compiled by NVRTC, and Python callables on CuPy arrays."""

import re
import shutil
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from gate.engine.api.declaration import Kernel
from gate.engine.errors import DeviceUnavailable
from gate.engine.hardware.devices import CUDA_ARCHITECTURE, Device
from gate.runners.backends import triton_compiler
from gate.runners.backends.base import BackendSpec, Compiler, Sanitizer
from gate.runners.backends.cuda import nvrtc
from gate.runners.system import hardware

if TYPE_CHECKING:
    from gate.runners.backends.cuda.executor import CudaExecutor

_SANITIZER_REPORT = re.compile(
    r"^========= (?!COMPUTE-SANITIZER|\w+ SUMMARY: 0 )(\S.*(?:\n=========  +\S.*){0,3})", re.M
)


def _sanitizer(tool: str) -> Sanitizer:
    if not (program := shutil.which("compute-sanitizer")):
        raise DeviceUnavailable("compute-sanitizer is not on PATH; it comes with the CUDA toolkit")
    options = ("--target-processes", "all", "--tool", tool, "--show-backtrace", "no")
    # Libraries probe the driver with calls that are meant to fail, and our own backend checks its calls.
    return Sanitizer(tool, (program, *options, "--report-api-errors", "no"), _SANITIZER_REPORT)


def _offline_compiler(kernel: Kernel, architecture: str) -> Compiler | None:
    """PyTorch calls an AMD card "cuda" too, so a Triton kernel is compiled for either vendor."""
    if kernel.source:
        return nvrtc.compile_for if CUDA_ARCHITECTURE.fullmatch(architecture) else None
    return partial(triton_compiler.compile_for, meets=nvrtc.meets) if kernel.arrays == "torch" else None


SPEC = BackendSpec(
    arrays=("cupy", "torch"),
    suffixes=(".cu",),
    canary="silu",
    control=lambda device: "matvec",
    gemm_suite="gate.kernels.cublas",
    sanitizer_tools=("memcheck", "racecheck", "synccheck"),
    sanitizer=_sanitizer,
    offline_compiler=_offline_compiler,
    pin=lambda device: {"CUDA_VISIBLE_DEVICES": hardware.cuda_name_of(device)},
    hide_cards={"CUDA_VISIBLE_DEVICES": ""},
)


def devices(target: Sequence[str] = ()) -> list[Device]:
    driver = hardware.nvml_driver_version()
    try:
        from gate.runners.backends.cuda import executor

        return [executor.describe(index) for index in range(executor.device_count())]
    except ImportError as error:
        if driver is None:
            raise DeviceUnavailable("no NVIDIA driver was found") from None
        extra = "cuda13" if int(driver.split(".")[0]) >= 580 else "cuda12"
        raise DeviceUnavailable(
            f"NVIDIA driver {driver} is here, but CuPy does not load ({str(error).strip()[:200]}); "
            f"install gate with its {extra} extra (cuda12 for cards before sm_75)"
        ) from None
    except RuntimeError as error:  # CuPy's errors for the driver and the runtime
        raise DeviceUnavailable(str(error) if driver else "no NVIDIA driver was found") from None


def open_device(target: Sequence[str], index: int, *, sanitized: bool) -> "CudaExecutor":
    from gate.runners.backends.cuda.executor import CudaExecutor

    return CudaExecutor(index, exact_allocations=sanitized)
