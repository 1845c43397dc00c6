"""Drawing cases with Hypothesis.

The list of cases for an op and type: fixed edges, then a seeded Hypothesis search.

The list is drawn before anything runs and knows nothing of kernels, so every backend gets the same one.
"""

import hashlib
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import hypothesis
from hypothesis import strategies as st
from hypothesis.internal.conjecture.providers import HypothesisProvider

from gate.engine.case import LAYOUTS, Case, Profile
from gate.engine.ops.base import Dim, Op, around_powers_of_two
from gate.reference.block_formats import Format


def sizes(dim: Dim, step: int, reach: int) -> st.SearchStrategy[int]:
    """Whole steps: a few, about a power of two, or any number. Most of the last have a partial tile."""
    most = max(2, dim.high * reach // step)
    near_powers = [count for count in around_powers_of_two(2, most) if count <= most]
    counts = st.integers(1, min(9, most)) | st.sampled_from(near_powers) | st.sampled_from(range(1, most + 1))
    return counts.map(lambda count: count * step)


def cases(op: Op, fmt: Format, profile: Profile) -> st.SearchStrategy[Case]:
    steps = op.steps(fmt)
    shapes = st.tuples(*(sizes(dim, steps[dim.name], profile.reach) for dim in op.dims))
    params = st.tuples(*(st.sampled_from(values) for values in op.params.values()))
    return st.builds(
        Case,
        op=st.just(op.name),
        type=st.just(fmt.name),
        shape=shapes.map(lambda drawn: _within_budget(dict(zip(steps, drawn, strict=True)), steps, profile)),
        params=params.map(lambda drawn: dict(zip(op.params, drawn, strict=True))),
        layout=st.sampled_from(LAYOUTS),
        profile=st.sampled_from(op.profiles),
        seed=st.integers(0, 2**32 - 1),
    )


def _within_budget(shape: dict[str, int], steps: dict[str, int], profile: Profile) -> dict[str, int]:
    while math.prod(shape.values()) > profile.max_work:
        longest = max(shape, key=lambda dim: shape[dim] // steps[dim])
        if shape[longest] == steps[longest]:
            break
        shape[longest] = shape[longest] // steps[longest] // 2 * steps[longest]
    return shape


_drawing = threading.Lock()


@contextmanager
def _without_local_constants() -> Iterator[None]:
    """Hypothesis mixes in constants from imported modules, which ties a seed to the project's code.

    It has no setting for this. tests/engine/test_search.py fails if the hook moves.
    """
    with _drawing, mock.patch.object(HypothesisProvider, "_maybe_draw_constant", lambda *a, **k: None):
        yield


def draw(strategy: st.SearchStrategy[Case], *, count: int, seed: int) -> list[Case]:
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

    with _without_local_constants():
        collect()
    return drawn


@dataclass(frozen=True)
class PlannedCase:
    case: Case
    repeats: int = 1


def plan(op: Op, fmt: Format, profile: Profile, seed: int) -> list[PlannedCase]:
    # Hypothesis is slow to import, and helpers do most drawing

    own_seed = _mix(seed, op.name, fmt.name)
    drawn = draw(cases(op, fmt, profile), count=profile.searched_cases, seed=own_seed)
    searched = (PlannedCase(replace(case, seed=_mix(own_seed, case.seed, i))) for i, case in enumerate(drawn))
    return [*edges(op, fmt, profile, own_seed), *searched]


def _mix(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])


def edges(op: Op, fmt: Format, profile: Profile, seed: int) -> Iterator[PlannedCase]:
    steps = op.steps(fmt)
    for index, edge in enumerate(op.edges(fmt, profile.full)):
        shape = {
            dim: -(-size // step) * step for (dim, step), size in zip(steps.items(), edge.sizes, strict=True)
        }
        own_seed = _mix(seed, "edge", index)
        params = {name: values[_mix(own_seed, name) % len(values)] for name, values in op.params.items()}
        case = Case(op.name, fmt.name, shape, params, edge.layout, edge.profile, own_seed)
        yield PlannedCase(case, 1 if edge.repeats == 1 else edge.repeats * profile.repeat_factor)
