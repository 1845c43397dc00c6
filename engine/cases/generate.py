"""The list of cases for an op and type: fixed edges, then a seeded Hypothesis search."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gate.engine.case import Case, Profile
from gate.engine.ops.base import Op
from gate.reference.block_formats import Format


@dataclass(frozen=True)
class PlannedCase:
    case: Case
    repeats: int = 1


def plan(op: Op, fmt: Format, profile: Profile, seed: int) -> list[PlannedCase]:
    from gate.engine.cases.strategies import cases, draw_cases  # Hypothesis is slow to import

    op_seed = _mix(seed, op.name, fmt.name)
    drawn = draw_cases(cases(op, fmt, profile), count=profile.searched_cases, seed=op_seed)
    searched = (PlannedCase(replace(case, seed=_mix(op_seed, case.seed, i))) for i, case in enumerate(drawn))
    return [*edges(op, fmt, profile, op_seed), *searched]


def _mix(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])


def edges(op: Op, fmt: Format, profile: Profile, seed: int) -> Iterator[PlannedCase]:
    steps = op.steps(fmt)
    for index, edge in enumerate(op.edges(fmt, profile.full)):
        sizes = dict(zip(steps, edge.sizes, strict=True))
        shape = {dim: -(-sizes[dim] // step) * step for dim, step in steps.items()}
        case_seed = _mix(seed, "edge", index)
        params = {name: values[_mix(case_seed, name) % len(values)] for name, values in op.params.items()}
        case = Case(op.name, fmt.name, shape, params, edge.layout, edge.distribution, case_seed)
        yield PlannedCase(case, 1 if edge.repeats == 1 else edge.repeats * profile.repeat_factor)
