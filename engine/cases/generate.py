"""The list of cases for an op and type: fixed edges, then a seeded Hypothesis search.

Hypothesis mixes constants from imported modules into the integers that it draws, which would tie a seed to
the project's code. It leaves booleans alone, so every choice here is made from booleans.
"""

import hashlib
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import hypothesis
from hypothesis import strategies as st

from gate.engine.case import ROW_LAYOUTS, VIEWS, Case, Profile
from gate.engine.ops.base import Dim, Op
from gate.engine.ops.edges import around_powers_of_two
from gate.reference.block_formats import Format

Choice = TypeVar("Choice")
SPARE_BITS = 2  # with these, no choice is over a quarter more likely than another
OWN_OP_COST = 16
NODE_DIVISOR = 4  # a graph library has hundreds of tests, and tracing a large case takes up to seconds
_drawing = threading.Lock()  # Hypothesis seeds the global generators while it runs


@dataclass(frozen=True)
class PlannedCase:
    case: Case
    repeats: int = 1


def plan(op: Op, fmt: Format, profile: Profile, seed: int) -> list[PlannedCase]:
    op_seed = _mix(seed, op.name, fmt.name)
    count = profile.searched_cases // (NODE_DIVISOR if op.is_node and profile.full else 1)
    drawn = draw_cases(cases(op, fmt, profile), count=count, seed=op_seed)
    searched = (PlannedCase(replace(case, seed=_mix(op_seed, case.seed, i))) for i, case in enumerate(drawn))
    return [*edges(op, fmt, profile, op_seed), *searched]


def _mix(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])


def edges(op: Op, fmt: Format, profile: Profile, seed: int) -> Iterator[PlannedCase]:
    steps, listed = op.steps(fmt), list(op.edges(fmt, profile.full))
    strided = [edge for edge in listed if edge.layout == "strided"]
    listed += [replace(edge, layout=view) for view in VIEWS for edge in strided]
    case_seed = seed
    for index, edge in enumerate(listed):
        sizes = dict(zip(steps, edge.sizes, strict=True))
        shape = {dim: -(-sizes[dim] // step) * step for dim, step in steps.items()}
        case_seed = case_seed if edge.same_values else _mix(seed, "edge", index)
        params = {name: values[_mix(case_seed, name) % len(values)] for name, values in op.params.items()}
        case = Case(op.name, fmt.name, shape, params, edge.layout, edge.distribution, case_seed)
        yield PlannedCase(case, 1 if edge.repeats == 1 else edge.repeats * profile.repeat_factor)


def _choose(draw: st.DrawFn, choices: Sequence[Choice]) -> Choice:
    bits = range(len(choices).bit_length() + SPARE_BITS)
    return choices[sum(draw(st.booleans()) << bit for bit in bits) % len(choices)]


def _size(draw: st.DrawFn, dim: Dim, step: int, reach: int) -> int:
    """A few steps, about a power of two, or any number. Most of the last kind leave a partial tile."""
    max_count = max(2, dim.high * reach // step)
    near_powers = [count for count in around_powers_of_two(2, max_count) if count <= max_count]
    few, any_number = range(1, min(9, max_count) + 1), range(1, max_count + 1)
    kinds: list[Sequence[int]] = [few, near_powers, any_number, few, near_powers]
    return _choose(draw, _choose(draw, kinds)) * step


@st.composite
def cases(draw: st.DrawFn, op: Op, fmt: Format, profile: Profile) -> Case:
    steps, reach, max_work = op.steps(fmt), profile.reach, profile.max_work
    if op.is_own:  # its sizes end at `dims`, and its reference runs many times
        reach, max_work = 1, max_work // OWN_OP_COST
    shape = {dim.name: _size(draw, dim, steps[dim.name], reach) for dim in op.dims}
    return Case(
        op=op.name,
        type=fmt.name,
        shape=op.affordable(_within_budget(shape, steps, max_work), fmt, profile.full),
        params={name: _choose(draw, values) for name, values in op.params.items()},
        layout=_choose(draw, ROW_LAYOUTS),
        profile=_choose(draw, op.distributions),
        seed=_choose(draw, range(1 << 4)),  # so that a small op has enough distinct cases
    )


def _within_budget(shape: dict[str, int], steps: dict[str, int], max_work: int) -> dict[str, int]:
    while math.prod(shape.values()) > max_work:
        longest = max(shape, key=lambda dim: shape[dim] // steps[dim])
        if shape[longest] == steps[longest]:
            break
        shape[longest] = shape[longest] // steps[longest] // 2 * steps[longest]
    return shape


def draw_cases(strategy: st.SearchStrategy[Case], *, count: int, seed: int) -> list[Case]:
    drawn: list[Case] = []

    # Each setting that matters is given, since the project's own Hypothesis profile may be loaded.
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        phases=[hypothesis.Phase.generate],
        backend="hypothesis",
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def collect(case: Case) -> None:
        drawn.append(case)

    with _drawing:
        collect()
    return drawn
