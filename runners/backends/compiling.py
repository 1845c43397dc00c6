"""What the compile checks share: a kernel's launches, and the Compilation that their usage adds up to."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from gate.engine.api.kernel import DeclaredKernel
from gate.engine.api.launch import calling
from gate.engine.case import Case
from gate.engine.cases.guarded_buffers import lay_out
from gate.engine.cases.vectors import VectorFactory
from gate.engine.hardware import cards
from gate.engine.hardware.devices import AMD_ARCHITECTURE, Device
from gate.engine.ops.registry import Catalog
from gate.runners.backends.base import NO_BYTES, Call, KernelFault, Usage
from gate.runners.backends.staging import ResolvedLaunch, Staging


def absent_card(backend: str, architecture: str) -> Device:
    """What a launch function is told when there is no card."""
    is_wave64 = AMD_ARCHITECTURE.fullmatch(architecture) and not architecture.startswith("gfx1")
    properties = {
        "subgroup_size": 64 if is_wave64 else 32,
        "multiprocessors": 1,
        "max_grid": [2**31 - 1, 65_535, 65_535],
        "max_block": [1024, 1024, 64],
        "max_shared_bytes": cards.shared_bytes_of(architecture) or 48 << 10,
    }
    card = Device(backend, 0, architecture, "gpu", memory_bytes=0, max_array_bytes=0, properties=properties)
    return replace(card, architecture=architecture, features=(architecture,))


def check_fits(name: str, usage: Usage, architecture: str) -> None:
    limit = cards.shared_bytes_of(architecture)
    if limit and (usage.shared_bytes or 0) > limit:
        message = (
            f"{name} needs {usage.shared_bytes:,} bytes of shared memory, and {architecture} has {limit:,}"
        )
        raise KernelFault("launch_error", message)


@dataclass(frozen=True)
class CompileCheck:
    """One test, for one architecture."""

    architecture: str
    declared: DeclaredKernel
    catalog: Catalog
    cases: list[Case]

    def result(
        self, compiler: str, card: Device, missing: list[str], usage_of: Callable[[Call], Iterable[Usage]]
    ) -> dict[str, Any]:
        """Compile all that the cases launch, and return the fields of a Compilation."""
        try:
            if missing:
                raise KernelFault("unsupported", f"needs {', '.join(missing)}")
            with calling(card):
                used = list(self._usages(usage_of))
        except KernelFault as fault:
            status = "needs" if fault.kind == "unsupported" else "compile_error"
            return {"status": status, "reason": str(fault), "compiler": compiler}

        def extreme(choose: Callable[..., int | None], name: str) -> int | None:
            return choose((n for usage in used if (n := getattr(usage, name)) is not None), default=None)

        most = {name: extreme(max, name) for name in ("registers", "spill_bytes", "shared_bytes")}
        return {"status": "compiles", "compiler": compiler, "occupancy": extreme(min, "occupancy"), **most}

    def of_source(
        self, backend: str, compiler: str, missing: list[str], usage_of: Callable[[ResolvedLaunch], Usage]
    ) -> dict[str, Any]:
        """The same for a CUDA or HIP file, whose launches may add dynamic shared memory."""
        variants: dict[object, Usage] = {}

        def usages(call: Call) -> Iterator[Usage]:
            for step in Staging(call).steps:
                step = replace(step, entry=step.entry or self.declared.kernel.name)
                if (key := (step.source, step.entry, step.defines)) not in variants:
                    variants[key] = usage_of(step)
                static = variants[key].shared_bytes or 0
                usage = replace(variants[key], shared_bytes=static + step.shared_bytes)
                check_fits(str(step.entry), usage, self.architecture)
                yield usage

        return self.result(compiler, absent_card(backend, self.architecture), missing, usages)

    def _usages(self, usage_of: Callable[[Call], Iterable[Usage]]) -> Iterator[Usage]:
        """Raises KernelFault if the kernel declines every case."""
        refusal: KernelFault | None = KernelFault("unsupported", "its limits admit no case")
        for case in self.cases:
            vectors = VectorFactory(self.catalog, case.op, case.type)
            reads_inputs = self.declared.prepare or not self.declared.kernel.source
            data = vectors.of(case).frame().data if reads_inputs else NO_BYTES
            try:
                yield from usage_of(
                    Call(self.declared, case, lay_out(vectors.op, vectors.fmt, case), data, nullcontext)
                )
                refusal = None
            except KernelFault as fault:
                if fault.kind != "unsupported":
                    raise
                refusal = refusal and fault
        if refusal:
            raise refusal
