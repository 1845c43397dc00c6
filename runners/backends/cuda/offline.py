"""Compiling a kernel for a card that is not here."""

from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

from gate.engine.cases import Case
from gate.engine.catalog import Catalog
from gate.engine.context import calling
from gate.engine.devices import Device
from gate.engine.frames import lay_out
from gate.engine.problems import VectorFactory
from gate.engine.suite import DeclaredKernel
from gate.runners.backends.base import Call, KernelFault
from gate.runners.backends.cuda import architectures, nvrtc
from gate.runners.backends.staging import ResolvedLaunch, Staging
from gate.runners.wire import NO_BYTES

# What a launch function is told of the absent card: the least that every card has.
_PROPERTIES = {
    "subgroup_size": 32,
    "multiprocessors": 1,
    "max_grid": [2**31 - 1, 65_535, 65_535],
    "max_block": [1024, 1024, 64],
    "max_shared_bytes": 48 << 10,
}


def compile_for(
    architecture: str, declared: DeclaredKernel, catalog: Catalog, cases: list[Case]
) -> dict[str, Any]:
    """Compile every variant that these cases would launch, and return the fields of a Compilation."""
    kernel = declared.kernel
    if missing := architectures.missing_features(kernel, architecture):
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
    target, compiler = architectures.target(kernel, architecture), nvrtc.version()
    try:
        with calling(device):
            variants = {
                (s.source, s.entry or kernel.name, s.defines) for s in _steps(declared, catalog, cases)
            }
        compiled = [
            nvrtc.compile_source(source, entry, architecture=target, defines=defines, options=kernel.options)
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
