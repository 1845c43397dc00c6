"""Each backend's entry in the contract suite.

An entry writes a suite with a silu kernel named `silu`. That is right at every width but those in
FAULTY_COLS. If the backend takes `needs`, the suite also has `needy`, which needs `absent_feature`.
"""

import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.support import stand_in, toolchains
from tests.support.project import Project

# The width at which the kernel has each kind of fault. Sources get these as macros, in capitals.
FAULTY_COLS = {"wrong_value": 11, "stray_write": 12, "changed_input": 13, "crash": 14, "timeout": 15}
MACROS = {kind.upper(): cols for kind, cols in FAULTY_COLS.items()}
KERNELS = Path(__file__).with_name("kernels")

HEADER = f"""
import ctypes, time
import numpy as np
import gate

MACROS, KERNELS = {MACROS!r}, {str(KERNELS)!r}
BAD_ADDRESS = np.uint64(16)
"""
CPU = """
def silu(case, x, out):
    out[:] = x / (1 + np.exp(-x.astype(np.float64)))
    if case.cols == MACROS["WRONG_VALUE"]:
        out[0, 0] += 1
    if case.cols == MACROS["STRAY_WRITE"]:
        ctypes.memset(out.ctypes.data + out.nbytes, 0, 4)
    if case.cols == MACROS["CHANGED_INPUT"]:
        x[0, 0] += 1
    if case.cols == MACROS["CRASH"]:
        ctypes.string_at(0)
    if case.cols == MACROS["TIMEOUT"]:
        time.sleep(600)

def declare(**keywords):
    gate.kernel(op="silu", backend="cpu", **keywords)(silu)
"""
CUDA = """
def silu(case, x, out):
    args = [x, out, x.size, case.cols, BAD_ADDRESS]
    return gate.Launch(entry="silu", grid=-(-x.size // 64), block=64, args=args, defines=MACROS)

def declare(**keywords):
    gate.kernel(op="silu", backend="cuda", source=f"{KERNELS}/silu.cu", **keywords)(silu)
"""
VULKAN = """
def silu(case, x, out):
    grid = (65535, 30000) if case.cols == MACROS["TIMEOUT"] else -(-x.size // 64)
    return gate.Launch(grid=grid, args=[x, out, x.size, case.cols, BAD_ADDRESS], defines=MACROS)

def declare(**keywords):
    gate.kernel(op="silu", backend="vulkan", source=f"{KERNELS}/silu.comp", **keywords)(silu)
"""
TORCH = """
import torch

def silu(case, x, out):
    out.copy_(torch.nn.functional.silu(x))
    if case.cols == MACROS["WRONG_VALUE"]:
        out[0, 0] += 1
    if case.cols == MACROS["STRAY_WRITE"]:
        out.as_strided([out.numel() + 1], [1])[-1] = 0
    if case.cols == MACROS["CHANGED_INPUT"]:
        x[0, 0] += 1
    if case.cols == MACROS["CRASH"]:
        ctypes.string_at(0)
    if case.cols == MACROS["TIMEOUT"]:
        time.sleep(600)

def declare(**keywords):
    gate.kernel(op="silu", backend={backend!r}, arrays="torch", **keywords)(silu)
"""
PROGRAM = """
def declare(**keywords):
    gate.program(command=["./silu"], op="silu", backend="cpu", **keywords)
"""


@dataclass(frozen=True, kw_only=True)
class ContractEntry:
    source: str  # of the suite. With `absent_feature`, it defines declare(**keywords)
    set_up: Callable[[Project], None] = lambda project: None  # it skips the test if a tool is missing
    absent_feature: str | None
    timing_method: str
    backend: str | None = None  # for an adapter, the backend that it is tested on
    architecture: str | None = None  # one that its offline compiler takes

    def write_suite(self, project):
        declarations = f'declare(name="silu")\ndeclare(name="needy", needs={self.absent_feature!r})'
        return project.write(
            "gate_suite.py", HEADER + self.source + (declarations if self.absent_feature else "")
        )


def _compile_c(output, *options):
    macros = [f"-D{name}={value}" for name, value in MACROS.items()]
    subprocess.run(
        [toolchains.program("cc"), *macros, *options, "-o", output, KERNELS / "silu.c", "-lm"], check=True
    )


def _use_the_card(project):
    toolchains.cuda_gpu()
    del project.env["CUDA_VISIBLE_DEVICES"]


def _use_lavapipe(project):
    project.env |= toolchains.new_mesa() | toolchains.with_glslc()


def _stand_in_for_the_card(project):
    toolchains.torch()
    project.env |= stand_in.environment(project.root.parent)


def _build_the_program(project):
    _compile_c(project.root / "silu", "-DPROGRAM")


def _replace_ggmls_silu(project):
    (project.root / "build").symlink_to(toolchains.llama_cpp())
    _compile_c(project.root / "silu.so", "-shared", "-fPIC")
    project.env["LD_PRELOAD"] = str(project.root / "silu.so")


ENTRIES = {
    "cpu": ContractEntry(source=CPU, absent_feature="avx9000", timing_method="wall clock"),
    "cuda": ContractEntry(
        source=CUDA,
        set_up=_use_the_card,
        absent_feature="sm_990",
        timing_method="CUDA graph",
        architecture="sm_80",
    ),
    "vulkan": ContractEntry(
        source=VULKAN,
        set_up=_use_lavapipe,
        absent_feature="subgroupSize1000",
        timing_method="Vulkan timestamps",
        architecture="gfx1030",
    ),
    **{
        backend: ContractEntry(
            source=TORCH.format(backend=backend),
            set_up=_stand_in_for_the_card,
            absent_feature="gfx9999",
            timing_method="wall clock around a batch",
        )
        for backend in ("rocm", "xpu", "mps")
    },
    "program": ContractEntry(
        source=PROGRAM,
        set_up=_build_the_program,
        absent_feature="wmma",
        timing_method="wall clock around the request",
        backend="cpu",
    ),
    "ggml": ContractEntry(
        source='import gate.ggml\ngate.ggml.declare("build")\n',
        set_up=_replace_ggmls_silu,
        absent_feature=None,  # its kernels have no needs, since libggml is asked about each case
        timing_method="wall clock around a ggml graph",
        backend="ggml-cpu",
    ),
}
