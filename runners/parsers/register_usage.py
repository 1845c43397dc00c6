"""Registers and spills, as compilers report them in a build's output."""

import re

from gate.engine.records import Compilation

MAX_FUNCTIONS = 20_000

# nvcc -Xptxas -v, and clang -Rpass-analysis=kernel-resource-usage for AMD cards
_FUNCTION = re.compile(
    r"Compiling entry function '(\w{1,2000})' for '(\w{1,20})'|Function Name: (\w{1,2000})"
)
_REGISTERS = re.compile(r"Used (\d{1,9}) registers|\bVGPRs: (\d{1,9})")
_SPILLS = re.compile(r"(\d{1,9}) bytes spill stores|ScratchSize \[bytes/lane\]: (\d{1,9})")
_SHARED = re.compile(r"(\d{1,9}) bytes smem|LDS Size \[bytes/block\]: (\d{1,9})")
_OCCUPANCY = re.compile(r"Occupancy \[waves/SIMD\]: (\d{1,9})")


def reported_in(output: str) -> list[Compilation]:
    """One for each function that the compiler reports on."""
    starts = list(_FUNCTION.finditer(output))[:MAX_FUNCTIONS]
    ends = [*(start.start() for start in starts[1:]), None]
    return [
        Compilation(
            test=f"build/{start[1] or start[3]}",
            architecture=start[2] or "amdgcn",
            status="compiles",
            registers=_number(_REGISTERS, output[start.end() : end]),
            spill_bytes=_number(_SPILLS, output[start.end() : end]),
            shared_bytes=_number(_SHARED, output[start.end() : end]),
            occupancy=_number(_OCCUPANCY, output[start.end() : end]),
        )
        for start, end in zip(starts, ends, strict=False)
    ]


def most_in(output: str) -> tuple[int | None, int | None]:
    """The most registers, and the most spilled bytes, of any function."""
    registers, spills = (
        max((int(match[1] or match[2]) for match in pattern.finditer(output)), default=None)
        for pattern in (_REGISTERS, _SPILLS)
    )
    return registers, spills


def _number(pattern: re.Pattern[str], report: str) -> int | None:
    match = pattern.search(report)
    return int(match[1] or match[2]) if match else None
