"""The kinds of fault. A faulty kernel is named `kind.function`, and that name is its only label.

Suites named faulty*.py and held_out*.py hold faulty kernels, and correct*.py correct ones. Each faulty
kernel's docstring states its one fault. The kinds are model-labelled.
"""

from collections.abc import Callable
from typing import Any

import gate

Function = Callable[..., Any]

KINDS = (
    "tail",
    "launch_limit",
    "f16_overflow",
    "zero_scale",
    "rounding_mode",
    "uninitialised",
    "stride",
    "race",
    "subgroup_size",
    "driver_defect",
    "architecture",
    "index_overflow",
    "misaligned",
    "tanh_overflow",
    "mask_sentinel",
    "watchdog",
    "special_value",
    "formula",
)


def faulty(kind: str, *, backend: str = "cpu", **declaration: Any) -> Callable[[Function], Function]:
    """`gate.kernel` with a label. A `source` is relative to this folder."""
    if kind not in KINDS:
        raise ValueError(f"{kind!r} is no kind of fault; choose from {', '.join(KINDS)}")

    def declare(function: Function) -> Function:
        return gate.kernel(name=f"{kind}.{function.__name__}", backend=backend, **declaration)(function)

    return declare
