"""The edge cases and input values of a suite's own op, from nothing but its dimensions and tensors.

A distribution such as `offset:x` makes one input unusual, and leaves the others ordinary. A fault often
needs that: when all inputs grow or shrink together, their errors cancel or the answer leaves its range.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, islice

import numpy as np

from gate.engine.case import NAN_VALUES, Case
from gate.engine.ops.base import MAX_STORED_ELEMENTS, REPEATING, Dim, Edge, Inputs, Shape
from gate.engine.ops.distributions import by_row, marked_columns, random_values, signs
from gate.engine.ops.edges import PAST_INDEX_LIMIT, around_powers_of_two, in_other_layouts
from gate.engine.ops.tensor import PACKED, Tensor, extent
from gate.reference.block_formats import Format, WeightDistribution, random_weights
from gate.reference.floats import Array

# In "heavy", the last row and column are large enough to show in a half-precision sum.
FOR_ALL_INPUTS = ("ordinary", "heavy", "exact", "one_sign", "tiny", "zero_blocks")
FOR_ONE_INPUT = ("sparse", "spike", "outliers", "offset", "large", "tiny", "zero_blocks")
_WEIGHTS: dict[str, WeightDistribution] = {
    "exact": "exact",
    "outliers": "outliers",
    "one_sign": "extreme_codes",
    "tiny": "subnormal",
    "zero_blocks": "zero_blocks",
}

# The elements of all of a case's arrays together. A traced reference takes a microsecond or so for each.
USUAL_ELEMENTS = 1 << 17
DRAWN_ELEMENTS = 1 << 19
LARGE_ELEMENTS = 1 << 20
MAX_ELEMENTS = 1 << 22  # for one dimension's largest size, with the others as small as they go
FULL_FACTOR = 16
BRIEF_DIVISOR = 8
WORK_PER_ELEMENT = 32  # limits the product of the dimensions, as in a matmul
TRIPLES: Sequence[Sequence[int]] = ((33, 65, 17), (65, 17, 33), (16, 32, 64))
PAIRS: Sequence[Sequence[int]] = ((17, 17), (64, 129), (129, 64), (33, 257), (257, 33))


def distributions_of(varied: Sequence[str]) -> tuple[str, ...]:
    """`varied` are the inputs that gate may give unusual values."""
    return (*FOR_ALL_INPUTS, *(f"{kind}:{name}" for name in varied for kind in FOR_ONE_INPUT))


@dataclass(frozen=True)
class EdgePlanner:
    dims: Sequence[Dim]
    steps: Shape
    elements: Callable[[Shape], list[int]]  # of each array
    sampled_outputs: Callable[[Shape], int]  # the elements that a reference computes, if rows may repeat
    full: bool
    is_brief: bool = False

    @property
    def _factor(self) -> float:
        """Multiplies each budget."""
        return (FULL_FACTOR if self.full else 1) / (BRIEF_DIVISOR if self.is_brief else 1)

    def edges(self, distributions: Sequence[str]) -> Iterator[Edge]:
        return islice(self._all_edges(distributions), 0, None, 2 if self.is_brief and not self.full else 1)

    def _all_edges(self, distributions: Sequence[str]) -> Iterator[Edge]:
        names = [dim.name for dim in self.dims]
        yield from self._one_at_a_time()
        for nth, pair in enumerate(combinations(names, 2)):
            for sizes in PAIRS:
                yield self._edge(self._small(nth) | dict(zip(pair, sizes, strict=True)), "heavy", keep=pair)
        for nth, triple in enumerate(combinations(names, 3)):
            for sizes in TRIPLES:
                yield self._edge(
                    self._small(nth) | dict(zip(triple, sizes, strict=True)), "heavy", keep=triple
                )
        for dim in self.dims:  # a long one, with the others past a tile of 16; then long sums of one sign
            for size in sorted({(1 << (dim.high - 1).bit_length()) // 2 + 1, dim.high}):
                yield self._edge(self._all(17) | {dim.name: size}, "heavy", LARGE_ELEMENTS * 2, [dim.name])
            yield self._edge(self._all(2) | {dim.name: dim.high}, "one_sign", LARGE_ELEMENTS, [dim.name])
        longest = max(self.dims, key=lambda dim: dim.high).name
        for distribution in distributions:
            yield self._edge(self._all(9), distribution, USUAL_ELEMENTS // 4)
            yield self._edge(self._all(3) | {longest: 777}, distribution, USUAL_ELEMENTS // 4)
        shapes = [self._all(2), self._all(5), *(self._all(3) | {name: 130} for name in names)]
        yield from in_other_layouts("ordinary", *(self._edge(shape).sizes for shape in shapes))
        yield from self._in_sequence()
        largest = {dim.name: dim.high for dim in self.dims}
        yield Edge(self._edge(largest, budget=LARGE_ELEMENTS).sizes, "ordinary", repeats=4)
        if self.full and not self.is_brief:
            yield from self._past_the_index_limit()

    def _one_at_a_time(self) -> Iterator[Edge]:
        for dim in self.dims:
            step = self.steps[dim.name]
            limit = max(1, dim.high // step)
            counts = sorted({*range(1, 10), *around_powers_of_two(16, limit), 48, 96, 320, limit - 1, limit})
            for nth, count in enumerate(count for count in counts if 0 < count <= limit):
                shape = self._small(nth) | {dim.name: count * step}
                yield self._edge(shape, "heavy", keep=[dim.name], limit=MAX_ELEMENTS)

    def _in_sequence(self) -> Iterator[Edge]:
        """Calls that share their other inputs, as one token and a prompt share weights. Then stale NaN."""
        for dim in self.dims:
            for nth, size in enumerate((1, 33, 1)):
                sizes = self._edge(self._all(4) | {dim.name: size}).sizes
                yield Edge(sizes, "ordinary", same_values=nth > 0)
        yield self._edge(self._all(64), NAN_VALUES)
        yield self._edge(self._all(5))

    def _past_the_index_limit(self) -> Iterator[Edge]:
        """All of `dims` at once if the reference can afford that, or else all but one of them."""
        largest = self._rounded({dim.name: dim.high for dim in self.dims})
        for shape in [largest, *(self._rounded(largest | {dim.name: 3}) for dim in self.dims)]:
            elements = max(self.elements(shape))
            if elements > MAX_STORED_ELEMENTS and self.sampled_outputs(shape) <= MAX_ELEMENTS * FULL_FACTOR:
                its_dims = [name for name in shape if max(self.elements(shape | {name: 1})) < elements]
                longest = max(its_dims or shape, key=shape.__getitem__)
                shape[longest] = math.ceil(shape[longest] * min(1, PAST_INDEX_LIMIT / elements))
                yield Edge(tuple(self._rounded(shape).values()), REPEATING)
                return

    def affordable(self, shape: Shape) -> dict[str, int]:
        """A drawn shape says little of its cost, since a parameter or a constant may size an axis too."""
        return self._within(shape, DRAWN_ELEMENTS * self._factor)

    def timed(self, shape: Shape, budget: int) -> dict[str, int]:
        """Halve the longest dimension until the arrays fit."""
        shape = self._rounded(shape)
        while sum(self.elements(shape)) > budget:
            longest = max(shape, key=lambda name: shape[name] // self.steps[name])
            if shape[longest] == self.steps[longest]:
                break
            shape = self._rounded(shape | {longest: shape[longest] // 2})
        return shape

    def _all(self, size: int) -> dict[str, int]:
        return {dim.name: max(size, min(size, 2) * self.steps[dim.name]) for dim in self.dims}

    def _small(self, variety: int) -> dict[str, int]:
        return {
            dim.name: (1 + (variety + nth) % 3) * self.steps[dim.name] for nth, dim in enumerate(self.dims)
        }

    def _rounded(self, shape: Shape) -> dict[str, int]:
        counts = {
            d.name: min(-(-shape[d.name] // self.steps[d.name]), d.high // self.steps[d.name])
            for d in self.dims
        }
        return {name: max(1, count) * self.steps[name] for name, count in counts.items()}

    def _edge(
        self,
        shape: Shape,
        distribution: str = "ordinary",
        budget: int = USUAL_ELEMENTS,
        keep: Sequence[str] = (),
        limit: int | None = None,
    ) -> Edge:
        """Shrink the dimensions outside `keep` to the budget, and only then those in it, to the limit."""
        shape = self._within(shape, budget * self._factor, keep)
        return Edge(tuple(self._within(shape, (limit or budget) * self._factor).values()), distribution)

    def _within(self, shape: Shape, budget: float, keep: Sequence[str] = ()) -> dict[str, int]:
        """Halve the longest dimension until the arrays fit. A halved size is odd, so it keeps a tail."""
        shape = self._rounded(shape)
        while sum(self.elements(shape)) > budget or math.prod(shape.values()) > WORK_PER_ELEMENT * budget:
            counts = {name: shape[name] // self.steps[name] for name in shape if name not in keep}
            longest = max(counts, key=counts.__getitem__, default=None)
            if longest is None or counts[longest] == 1:
                break
            half = counts[longest] // 2
            shape[longest] = (half + 1 if half > 2 and half % 2 == 0 else half) * self.steps[longest]
        return shape


def random_inputs(
    tensors: Mapping[str, Tensor],
    shapes: Mapping[str, tuple[int, ...]],
    case: Case,
    fmt: Format,
    *,
    plain: set[str],
) -> Inputs:
    """Values for each of `tensors`. Those named in `plain` are always ordinary.

    Each input has a generator of its own, so it keeps its values when only other inputs change size.
    """
    kind, _, target = case.profile.partition(":")
    arrays: Inputs = {}
    for index, (name, tensor) in enumerate(tensors.items()):
        rng = np.random.default_rng([case.seed, index])
        distribution = kind if target in ("", name) and name not in plain else "ordinary"
        shape = shapes[name]
        rows, cols = math.prod(shape[:-1]), math.prod(shape[-1:])
        if tensor.dtype == PACKED:
            packed = random_weights(fmt, rows, cols, _WEIGHTS.get(distribution, "ordinary"), rng)
            arrays[name] = packed.reshape(*shape[:-1], -1)
        elif tensor.is_float:
            arrays[name] = _in_range(tensor, _floats(distribution, shape, rng), distribution, rng)
        else:
            arrays[name] = _integers(tensor, shape, case, distribution, rng)
    if kind == "spike" and target in arrays and tensors[target].is_float:
        _align_with_spikes(arrays, tensors, target, case)
    return arrays


def _floats(distribution: str, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    rows, cols = matrix = math.prod(shape[:-1]), math.prod(shape[-1:])
    values: Array = random_values(
        distribution if distribution in ("outliers", "zero_blocks") else "", *matrix, rng
    )
    if distribution == "heavy" and len(shape) > 1:
        values[rng.integers(2) :: 2, -1] = min(math.sqrt(cols), 32)
        for axis in (axis for axis, size in enumerate(shape[:-1]) if size > 8):
            np.moveaxis(values.reshape(shape), axis, 0)[-1, ..., :-1] *= 3
    elif distribution == "exact":
        values = rng.integers(1, 5, matrix) * signs(matrix, rng) / 4
    elif distribution == "one_sign":
        values = rng.uniform(0.5, 1.5, matrix)
    elif distribution == "sparse":
        values = values * (marked_columns(rows, cols, rng) | (rng.random(matrix) < 2 / cols))
    elif distribution == "spike":  # exp overflows unless the row's maximum is found
        values = values + marked_columns(rows, cols, rng) * by_row((12, 200, 40), rows, rng)
    elif distribution == "offset":
        values = values + by_row((100, -1000, 10, -100, 1000), rows, rng)
    elif distribution == "large":  # a square overflows float16
        values = values * by_row((30, 1000, 300), rows, rng)
    elif distribution == "tiny":
        values = values * by_row((1e-3, 1e-2, 1e-5, 1e-4, 1e-7, 1e-15), rows, rng)
    return values.astype(np.float32).reshape(shape)


def _in_range(tensor: Tensor, values: Array, distribution: str, rng: np.random.Generator) -> Array:
    """Fold values in at a single end. Between two ends, ordinary values are uniform."""
    low, high = tensor.low, tensor.high
    if low is not None and high is not None:
        if distribution in ("ordinary", "heavy", "offset"):
            return np.asarray(rng.uniform(low, high, values.shape))
        return np.asarray(np.clip(values if low < 0 < high else np.copysign(values, low + high), low, high))
    if low is not None:
        return np.asarray(np.maximum(values, low) if low < 0 else low + np.abs(values))
    if high is not None:
        return np.asarray(np.minimum(values, high) if high > 0 else high - np.abs(values))
    return values


def _integers(
    tensor: Tensor, shape: tuple[int, ...], case: Case, distribution: str, rng: np.random.Generator
) -> Array:
    dtype = tensor.element
    assert dtype
    low = int(tensor.low if tensor.low is not None else dtype.lowest if tensor.below is None else 0)
    high = int(dtype.largest if tensor.high is None else tensor.high)
    if tensor.below is not None:
        high = max(low, min(high, extent(tensor.below, case.shape | case.params) - 1))
    values = rng.integers(low, high, math.prod(shape), dtype.storage, endpoint=True)
    if distribution == "one_sign":  # all alike: the most collisions, or the largest code
        values[:] = high
    elif low < 0 and tensor.below is not None:  # a negative index is a special one, as for padding
        special = rng.random(len(values)) < 0.25
        values = np.where(special, low, rng.integers(0, high, len(values), dtype.storage, endpoint=True))
    values[-1] = high
    if len(values) > 2:
        values[0] = low
    return values.reshape(shape)


def _align_with_spikes(arrays: Inputs, tensors: Mapping[str, Tensor], spiked: str, case: Case) -> None:
    """In every other row, an index names the spike, as a label names the logit of a trained model."""
    values, axes = arrays[spiked], tensors[spiked].axes
    for name, tensor in tensors.items():
        if axes and tensor.below == axes[-1] and arrays[name].shape == values.shape[:-1]:
            rows = slice(case.seed % 2, None, 2)
            arrays[name].reshape(-1)[rows] = values.reshape(-1, values.shape[-1]).argmax(axis=1)[rows]
