"""Drawing random cases with Hypothesis.

Hypothesis mixes constants from imported modules into the integers that it draws, which would tie a seed to
the project's code. It leaves booleans alone, so every choice here is made from booleans.
"""

import math
import threading
from collections.abc import Sequence
from typing import TypeVar

import hypothesis
from hypothesis import strategies as st

from gate.engine.case import LAYOUTS, Case, Profile
from gate.engine.ops.base import Dim, Op
from gate.engine.ops.edges import around_powers_of_two
from gate.reference.block_formats import Format

Choice = TypeVar("Choice")
SPARE_BITS = 2  # with these, no choice is over a quarter more likely than another
_drawing = threading.Lock()  # Hypothesis seeds the global generators while it runs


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
    steps = op.steps(fmt)
    shape = {dim.name: _size(draw, dim, steps[dim.name], profile.reach) for dim in op.dims}
    return Case(
        op=op.name,
        type=fmt.name,
        shape=_within_budget(shape, steps, profile),
        params={name: _choose(draw, values) for name, values in op.params.items()},
        layout=_choose(draw, LAYOUTS),
        profile=_choose(draw, op.distributions),
        seed=_choose(draw, range(1 << 4)),  # so that a small op has enough distinct cases
    )


def _within_budget(shape: dict[str, int], steps: dict[str, int], profile: Profile) -> dict[str, int]:
    while math.prod(shape.values()) > profile.max_work:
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
