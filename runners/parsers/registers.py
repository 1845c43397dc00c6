"""Registers and spills, as compilers report them in a build's output."""

import re
from collections.abc import Iterator

from gate.engine.records import Compilation

MAX_FUNCTIONS = 20_000

# nvcc -Xptxas -v, and clang -Rpass-analysis=kernel-resource-usage for AMD cards
_FUNCTION = re.compile(
    r"Compiling entry function '(\w{1,2000})' for '(\w{1,20})'|Function Name: (\w{1,2000})"
)
_REGISTERS = re.compile(r"Used (\d{1,9}) registers|\bVGPRs: (\d{1,9})")
_SPILLS = re.compile(r"(\d{1,9}) bytes spill stores|ScratchSize \[bytes/lane\]: (\d{1,9})")


def reported_in(output: str) -> list[Compilation]:
    return list(_functions(output))


def most_in(output: str) -> tuple[int | None, int | None]:
    """The most registers, and the most spilled bytes, of any function."""
    registers, spills = (
        max((int(found[1] or found[2]) for found in pattern.finditer(output)), default=None)
        for pattern in (_REGISTERS, _SPILLS)
    )
    return registers, spills


def _functions(output: str) -> Iterator[Compilation]:
    starts = list(_FUNCTION.finditer(output))[:MAX_FUNCTIONS]
    for start, end in zip(starts, [*(one.start() for one in starts[1:]), None], strict=False):
        report = output[start.end() : end]
        yield Compilation(
            test=f"build/{start[1] or start[3]}",
            architecture=start[2] or "amdgcn",
            status="compiles",
            registers=_number(_REGISTERS, report),
            spill_bytes=_number(_SPILLS, report),
        )


def _number(pattern: re.Pattern[str], report: str) -> int | None:
    found = pattern.search(report)
    return int(found[1] or found[2]) if found else None
