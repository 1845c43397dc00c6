"""Compiling the Triton kernels that a PyTorch function launches, for a card that is not here.

The function is called on CPU tensors, and each launch only compiles. It changes Triton and PyTorch for the
rest of the process, so a worker that has done this runs no test.
"""

import math
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from types import SimpleNamespace
from typing import Any

from gate.engine.case import Case
from gate.engine.errors import InfrastructureError
from gate.engine.hardware.devices import CUDA_ARCHITECTURE
from gate.runners.backends import callables
from gate.runners.backends.base import Call, KernelFault, Usage, users_code
from gate.runners.backends.compiling import CompileCheck, absent_card, check_fits
from gate.runners.backends.tracebacks import describe

VARIABLES = {"TRITON_INTERPRET": "0"}  # Triton reads it when the suite defines a kernel
_TARGETS = re.compile(r"sm_(?:[789]\d|1\d\d)[af]?|gfx9(?:0[8a]|[45]\w)|gfx1(?:03|[12]\d)\w")
_MAX_THREADS = 1024  # in a block, on either vendor's cards


def compile_for(check: CompileCheck, meets: Callable[[str, str], bool] = str.__eq__) -> dict[str, Any]:
    """`meets` says whether an NVIDIA architecture meets a need."""
    architecture, kernel = check.architecture, check.declared.kernel
    card = absent_card(kernel.backend, architecture)
    if not CUDA_ARCHITECTURE.fullmatch(architecture):
        meets = str.__eq__
    missing = [need for need in kernel.needs if not meets(architecture, need)]
    if not _TARGETS.fullmatch(architecture):
        missing = ["an architecture that Triton supports"]

    def usages(call: Call) -> Iterator[Usage]:
        yield from _compiler_for(architecture).usages(call)

    result = replace(check, cases=_extremes(check.cases)).result("", card, missing, usages)
    triton = sys.modules.get("triton")
    return result | {"compiler": f"Triton {triton.__version__}" if triton else ""}


def _extremes(cases: list[Case]) -> list[Case]:
    """Triton compiles anew for most shapes. Blocks grow with the shape, so take each dimension's largest."""
    by_size = sorted(cases, key=lambda case: math.prod(case.shape.values()))
    largest = (max(by_size, key=lambda case: case.shape[dim]) for first in by_size[:1] for dim in first.shape)
    return list(dict.fromkeys(largest))


@dataclass
class _AbsentCard:
    """Stands in for Triton's driver, and holds what the current call has compiled."""

    architecture: str
    target: Any
    compiled: list[Usage] = field(default_factory=list)

    def usages(self, call: Call) -> list[Usage]:
        self.compiled = []
        try:
            with users_code():
                callables.timed(call, [buffer.view(call.data) for buffer in call.buffers])()
        except KernelFault as fault:
            if fault.kind == "crash":  # as when it asserts that its tensors are on a card
                raise KernelFault("unsupported", f"needs a card: {str(fault).splitlines()[0]}") from None
            raise
        if not self.compiled:
            raise KernelFault("unsupported", "needs a card: without one, it launches no Triton kernel")
        return self.compiled

    def compile(self, launch: Callable[[], Any]) -> Any:
        try:
            kernel = launch()
        except OSError as error:
            raise InfrastructureError(f"Triton could not compile: {error}") from None
        except Exception as error:
            cause = getattr(error.__cause__ or error, "error_message", None) or describe(error)
            raise KernelFault("compile_error", cause) from None
        threads = kernel.metadata.num_warps * self.target.warp_size
        if threads > _MAX_THREADS:
            limit = f"{self.architecture} allows {_MAX_THREADS}"
            raise KernelFault("launch_error", f"{kernel.name} has {threads} threads in a block, and {limit}")
        usage = (
            _amd_usage(kernel.asm["amdgcn"]) if "amdgcn" in kernel.asm else _nvidia_usage(kernel.asm["cubin"])
        )
        check_fits(
            kernel.name, usage := replace(usage, shared_bytes=kernel.metadata.shared), self.architecture
        )
        self.compiled.append(usage)
        return kernel


@cache
def _compiler_for(architecture: str) -> _AbsentCard:
    import torch

    try:
        from triton.backends.compiler import GPUTarget
        from triton.runtime import Autotuner, JITFunction, driver
    except ImportError:
        raise KernelFault("unsupported", "needs a card, since Triton 3 is not installed") from None

    properties = absent_card("", architecture).properties
    if nvidia := CUDA_ARCHITECTURE.fullmatch(architecture):
        target, torch.version.hip = GPUTarget("cuda", int(nvidia[1]), 32), None
    else:  # libraries choose their number of warps by torch.version.hip
        target = GPUTarget("hip", architecture, properties["subgroup_size"])
        torch.version.hip = torch.version.hip or "7.0"
    card, run = _AbsentCard(architecture, target), JITFunction.run
    limits = {"max_shared_mem": properties["max_shared_bytes"], "multiprocessor_count": 1}
    stand_in = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: limits),
    )

    def compile_only(function: Any, *args: Any, **keywords: Any) -> Any:
        return card.compile(lambda: run(function, *args, **keywords | {"warmup": True}))

    driver.set_active(stand_in)
    JITFunction.run, Autotuner.run = compile_only, _first_that_fits
    # No kernel writes its output. This fills new tensors, so that the host's code reads the same every time.
    torch.use_deterministic_algorithms(True, warn_only=True)
    return card


def _first_that_fits(tuner: Any, *args: Any, **keywords: Any) -> Any:
    """Only a card can say which of an autotuner's configurations is fastest."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    faults = []
    for config in tuner.prune_configs(keywords):
        if config.pre_hook:
            config.pre_hook(tuner.nargs | keywords | config.all_kwargs())
        try:
            tuner.best_config = config
            return tuner.fn.run(*args, **keywords, **config.all_kwargs())
        except KernelFault as fault:
            faults.append(fault)
    raise faults[0]


def _amd_usage(assembly: str) -> Usage:
    names = ("TotalNumVgprs|NumVgprs", "ScratchSize", "Occupancy")
    registers, spills, occupancy = (
        max(map(int, re.findall(rf"^; (?:{name}): (\d+)", assembly, re.M)), default=None) for name in names
    )
    return Usage(registers, spills, occupancy=occupancy)


@cache
def _nvidia_usage(cubin: bytes) -> Usage:
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    match = re.search(r"REG:(\d+) STACK:(\d+)", report)
    return Usage(int(match[1]), int(match[2])) if match else Usage()
