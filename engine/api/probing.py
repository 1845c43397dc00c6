"""Learning what a declaration leaves out, by running its reference on a few small cases.

A check's outputs are found this way: their number and axes, and which inputs change in place. For any op
with very large arrays, so is whether its rows are independent.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations, permutations, product

import numpy as np

from gate.engine.api.declaration import Limit
from gate.engine.api.own_op import OwnOp
from gate.engine.case import Case
from gate.engine.errors import UsageError
from gate.engine.ops.base import MAX_STORED_ELEMENTS, PERIOD
from gate.engine.ops.custom import OpDescription
from gate.engine.ops.custom_cases import MAX_ELEMENTS
from gate.engine.ops.tensor import PACKED, Axis, Tensor, extent, names_in
from gate.engine.text import counted
from gate.reference.block_formats import float_format
from gate.reference.floats import Array
from gate.reference.precision import Precision
from gate.reference.tracing.noise import Noise, TooLarge

SMALL_COUNTS = (2, 3, 5, 7, 11, 13)
OTHER_SIZES = (1, 133, 600)  # two are past the usual block sizes, so that rounding up to one shows
_FORMAT = float_format("F32")


@dataclass(frozen=True)
class _Observation:
    case: Case
    results: list[Array]
    changed: set[str]


def probed(op: OwnOp) -> OwnOp:
    description = _with_outputs(op) if op.description.is_check else op.description
    op = replace(op, description=description, is_probed=True)
    for dim in _row_dims(description):
        with suppress(Exception):  # if the reference is at fault, its tests will say so
            if _has_independent_rows(op, dim):
                step = next(known.step for known in description.dims if known.name == dim)
                return replace(op, description=description.with_period(dim, PERIOD * step))
    return op


def _case(op: OwnOp, **sizes: int) -> Case:
    """Small sizes that differ from each other, apart from those given."""
    description, shape = op.description, {}
    by_length = sorted(description.dims, key=lambda dim: dim.high)
    for dim in description.dims:
        limit = op.limits.get(dim.name, Limit())
        step = math.lcm(dim.step, limit.multiple_of)
        size = sizes.get(dim.name, SMALL_COUNTS[by_length.index(dim) % len(SMALL_COUNTS)] * step)
        shape[dim.name] = replace(limit, max=min(dim.high, limit.max or dim.high)).nearest(size, step) or step
    return Case(
        description.name, "F32", shape, {name: values[0] for name, values in description.params.items()}
    )


def _observations(op: OwnOp) -> list[_Observation]:
    base, description = _case(op), op.description
    cases = [base, *(_case(op, **{dim.name: size}) for dim in description.dims for size in OTHER_SIZES)]
    for name, values in description.params.items():
        cases += [replace(base, params=base.params | {name: value}) for value in values[1:]]
    built, observations, errors = op.build(), [], []
    for case in filter(built.admits, dict.fromkeys(cases)):
        try:
            before = op.arguments(case, _FORMAT, built.random_inputs(case, _FORMAT))
            after = {name: array.copy() for name, array in before.items()}
            with np.errstate(all="ignore"):
                results = op.trace(case, after, Noise(None, seed=0, rerun=0, max_elements=4 * MAX_ELEMENTS))
        except TooLarge:
            continue
        except Exception as error:  # the sizes may not suit it, and then others will
            errors.append(error)
            continue
        changed = {name for name in before if not np.array_equal(before[name], after[name], equal_nan=True)}
        observations.append(_Observation(case, results, changed))
    if not observations:
        raise errors[0] if errors else UsageError("no small case fits its axes and limits")
    return observations


def _with_outputs(op: OwnOp) -> OpDescription:
    observations, description = _observations(op), op.description
    first = observations[0].results
    if any([r.ndim for r in seen.results] != [r.ndim for r in first] for seen in observations):
        raise UsageError(
            "the number of its results or of their axes depends on the case; declare a check for each"
        )
    names = ["out"] if len(first) == 1 else [f"out{index}" for index in range(len(first))]
    declared = op.declared_results or dict.fromkeys(names)
    if len(declared) != len(first):
        raise UsageError(f"it returns {counted(len(first), 'array')}, and out= names {len(declared)}")
    results = {}
    for index, (name, given) in enumerate(declared.items()):
        if not isinstance(given, Tensor):
            axes = tuple(
                _axis(description, observations, name, index, axis) for axis in range(first[index].ndim)
            )
            given = Tensor(axes, given)
        results[name] = replace(
            given, dtype=given.dtype or (None if first[index].dtype.kind == "f" else "i64")
        )
    changed = set().union(*(seen.changed for seen in observations))
    return description.with_outputs(results, in_place=changed)


def _axis(
    description: OpDescription, observations: Sequence[_Observation], name: str, index: int, axis: int
) -> Axis:
    """The simplest expression that gives this axis's size in every observation."""
    seen = [(each.case.shape | each.case.params, each.results[index].shape[axis]) for each in observations]
    for candidate in _candidates(description, *seen[-1]):
        with suppress(ZeroDivisionError):
            if all(extent(candidate, sizes) == size for sizes, size in seen):
                return candidate
    example = f'out={{"{name}": gate.Tensor([...])}}'
    raise UsageError(
        f"gate cannot tell how axis {axis} of {name} follows from the sizes; give it as {example}"
    )


def _candidates(description: OpDescription, sizes: Mapping[str, object], size: int) -> Iterator[Axis]:
    names = [dim.name for dim in description.dims]
    names += [name for name, values in description.params.items() if all(type(v) is int for v in values)]
    written = [
        axis for tensor in description.inputs.values() for axis in tensor.axes if isinstance(axis, str)
    ]
    yield from dict.fromkeys([*written, *names])
    yield size
    terms = list(dict.fromkeys([*names, *(f"({axis})" for axis in written if axis not in names)]))
    for a, b in combinations(terms, 2):
        yield from (f"{a} * {b}", f"{a} + {b}")
    for a, b in permutations(terms, 2):
        yield from (f"{a} - {b}", f"{a} - {b} + 1", f"{a} // {b}", f"-(-{a} // {b})")
    yield from (" * ".join(three) for three in combinations(terms, 3))
    terms += [f"({a} * {b})" for a, b in combinations(names, 2)]
    for term in terms:
        value = max(1, extent(term, sizes))
        yield from (f"{size // value} * {term}", f"{term} + {size - value}", f"{term} - {value - size}")
    for term, divisor in product(terms, [*range(2, 9), *(1 << bit for bit in range(4, 11))]):
        yield from (f"{term} // {divisor}", f"-(-{term} // {divisor})")


def _row_dims(description: OpDescription) -> list[str]:
    """The dimension that a long case could repeat, if the op is large enough to need one."""
    tensors = [*description.inputs.values(), *description.outputs.values()]
    largest = _case_of_largest(description)
    if max(math.prod(tensor.shape(largest)) for tensor in tensors) <= MAX_STORED_ELEMENTS:
        return []

    def is_row(name: str) -> bool:
        elsewhere = [axis for tensor in tensors for axis in (*tensor.axes[1:], tensor.below or 1)]
        firsts = [tensor.axes[0] for tensor in tensors if tensor.axes and tensor.axes[0] != name]
        leads = all(tuple(tensor.axes[:1]) == (name,) for tensor in description.outputs.values())
        return leads and not any(name in names_in(axis) for axis in (*elsewhere, *firsts))

    packs = {tensor.axes[-1] for tensor in tensors if tensor.dtype == PACKED}
    return [dim.name for dim in description.dims if dim.name not in packs and is_row(dim.name)]


def _case_of_largest(description: OpDescription) -> Case:
    params = {name: values[-1] for name, values in description.params.items()}
    return Case(description.name, "F32", {dim.name: dim.high for dim in description.dims}, params)


def _has_independent_rows(op: OwnOp, dim: str) -> bool:
    """Whether repeating the inputs' rows only repeats the answer's."""
    built, step = op.build(), _case(op, **{dim: 1}).shape[dim]
    short, long = (_case(op, **{dim: count * step}) for count in (PERIOD, 2 * PERIOD + 7))
    inputs, rows = built.random_inputs(short, _FORMAT), np.arange(long.shape[dim]) % short.shape[dim]
    repeated = {n: a[rows] if tuple(built.inputs[n].axes[:1]) == (dim,) else a for n, a in inputs.items()}
    answer, longer = (
        built.bound(*pair, Precision()).answer
        for pair in ((short, _FORMAT, inputs), (long, _FORMAT, repeated))
    )
    return (
        len(longer) > len(answer) and bool(answer.any()) and np.allclose(answer[rows], longer, 1e-9, 0, True)
    )
