"""An op's outputs as one array, so that bounds, findings and saved cases need not know how many there are.

A single output keeps its shape. Several are flattened and put side by side, behind the first axis if they
share it: a long case can then repeat a few rows of them all.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from gate.engine.case import Case
from gate.engine.ops.tensor import Tensor
from gate.reference.floats import Array, Interval


@dataclass(frozen=True)
class OutputShapes:
    shapes: dict[str, tuple[int, ...]]
    rows: int | None  # of the joined array; None for a single output, which is not reshaped

    @classmethod
    def of(cls, outputs: Mapping[str, Tensor], case: Case) -> "OutputShapes":
        shapes = {name: tensor.shape(case) for name, tensor in outputs.items()}
        first, *others = shapes.values()
        if first and not others:
            return cls(shapes, None)
        first_axes = {tuple(tensor.axes[:1]) for tensor in outputs.values()}
        return cls(shapes, first[0] if first and len(first_axes) == 1 else 1)

    @property
    def joined_shape(self) -> tuple[int, ...]:
        if self.rows is None:
            return next(iter(self.shapes.values()))
        return self.rows, sum(map(math.prod, self.shapes.values())) // self.rows

    def join(self, arrays: Sequence[Array]) -> Array:
        if self.rows is None:
            return arrays[0]
        with np.errstate(invalid="ignore"):  # poison is a signalling NaN
            return np.concatenate([np.reshape(array, (self.rows, -1)) for array in arrays], axis=1)

    def join_bounds(self, intervals: Sequence[Interval]) -> Interval:
        if self.rows is None:
            return intervals[0]
        parts = zip(*((each.answer, each.low, each.high) for each in intervals), strict=True)
        return Interval(*map(self.join, parts))

    def split(self, joined: Array) -> dict[str, Array]:
        if self.rows is None:
            return dict.fromkeys(self.shapes, joined)
        ends = pairwise(
            accumulate((math.prod(shape) // self.rows for shape in self.shapes.values()), initial=0)
        )
        parts = zip(self.shapes.items(), ends, strict=True)
        return {name: joined[:, start:end].reshape(shape) for (name, shape), (start, end) in parts}

    def split_bounds(self, joined: Interval) -> dict[str, Interval]:
        if self.rows is None:
            return dict.fromkeys(self.shapes, joined)
        parts = [self.split(part) for part in (joined.answer, joined.low, joined.high)]
        return {name: Interval(*(part[name] for part in parts)) for name in self.shapes}
