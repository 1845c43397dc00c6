"""Making a failing case small.

Hypothesis shrinks only what it drew itself, while a failure may come from a fixed edge or a saved file.
So this walks each dimension upward from its smallest size, which also finds the true minimum of
conditions such as "not a multiple of 256".
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from gate.engine.api.declaration import Kernel, Limit
from gate.engine.case import LAYOUTS, ROW_LAYOUTS, Case
from gate.engine.ops.base import Op
from gate.engine.ops.edges import around_powers_of_two


def shrink(case: Case, op: Op, kernel: Kernel, steps: dict[str, int], fails: Callable[[Case], bool]) -> Case:
    """The simplest case found for which `fails` holds.

    Each case for which `fails` returns True is simpler than the one before.
    """
    tried = {case}
    strides = {
        dim: math.lcm(step, kernel.limits.get(dim, Limit()).multiple_of) for dim, step in steps.items()
    }

    def still_fails(candidate: Case) -> bool:
        new = candidate not in tried
        tried.add(candidate)
        return new and fails(candidate)

    while True:
        start = case
        for dim in sorted(strides, key=lambda dim: -start.shape[dim] // strides[dim]):
            case = _shrink_dim(case, dim, strides[dim], still_fails)
        while simpler := next(filter(still_fails, _simpler(case, op)), None):
            case = simpler
        if case == start:
            return case


def _shrink_dim(case: Case, dim: str, step: int, fails: Callable[[Case], bool]) -> Case:
    def failing_case(count: int) -> Case | None:
        # A new size gets new values, and a fault may need rare ones: the smallest get a second draw.
        seeds = (case.seed, case.seed ^ 2) if count <= 2 else (case.seed,)
        resized = case.resized(**{dim: count * step})
        return next(filter(fails, (replace(resized, seed=seed) for seed in seeds)), None)

    passing, failing = 0, case.shape[dim] // step
    ladder = iter(sorted({*range(1, 10), *around_powers_of_two(16, failing)}))
    while failing - passing > 1:
        rung = next(ladder, failing)
        count = rung if rung < failing else (passing + failing) // 2
        if smaller := failing_case(count):
            case, failing = smaller, count
        else:
            passing = count
    return case


def _simpler(case: Case, op: Op) -> Iterator[Case]:
    for layout in ROW_LAYOUTS[: LAYOUTS.index(case.layout)]:
        yield replace(case, layout=layout)
    for distribution in op.distributions[:2]:
        if distribution == case.profile:
            break
        yield replace(case, profile=distribution)
    for name, values in op.params.items():
        if case.params[name] != values[0]:
            yield replace(case, params=case.params | {name: values[0]})
