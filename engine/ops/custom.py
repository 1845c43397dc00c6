"""A suite's own ops and block formats.

Each is split into a description, which the supervisor plans with, and code, which runs only in a
process that loads the suite and runs no kernel.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import Any, NoReturn

import numpy as np

from gate.engine.case import Case
from gate.engine.errors import UsageError
from gate.engine.ops.base import BenchmarkShapes, Dim, Edge, Inputs, Op, Tensor
from gate.engine.ops.distributions import random_values
from gate.engine.ops.edges import around_powers_of_two, in_other_layouts
from gate.reference.block_formats import Format, WeightDistribution, random_weights
from gate.reference.floats import Array, Interval
from gate.reference.ops.custom import Answer, bound
from gate.reference.precision import Precision

# distribution of float inputs: distribution of packed ones
DISTRIBUTIONS: dict[str, WeightDistribution] = {
    "ordinary": "ordinary",
    "outliers": "outliers",
    "large": "ordinary",
    "tiny": "subnormal",
    "zero_blocks": "zero_blocks",
}


def _unavailable(*_: object) -> NoReturn:
    raise RuntimeError("a suite's own code runs only in the process that computes its references")


@dataclass(frozen=True)
class FormatDescription:
    name: str
    block: int
    block_bytes: int
    mixes: int = 1

    def build(
        self, decode: Callable[[Array], Array] = _unavailable, encode: Callable[[Array], Array] = _unavailable
    ) -> Format:
        decode = partial(_checked, decode, f"decode of {self.name}", self.block, None)
        encode = partial(_checked, encode, f"encode of {self.name}", self.block_bytes, "uint8")
        return Format(self.name, self.block, self.block_bytes, decode, encode_blocks=encode, mixes=self.mixes)


def _checked(
    function: Callable[[Array], Array], what: str, width: int, dtype: str | None, blocks: Array
) -> Array:
    result = np.asarray(function(blocks))
    if result.shape != (len(blocks), width) or (dtype and result.dtype != dtype):
        raise UsageError(
            f"{what} gave {result.dtype} {result.shape}, not {dtype or 'floats'} {(len(blocks), width)}"
        )
    return result


@dataclass(frozen=True)
class OpDescription:
    name: str
    dims: tuple[Dim, ...]
    inputs: dict[str, Tensor]
    out: Tensor
    params: dict[str, tuple[int | float | str, ...]] = field(default_factory=dict)

    def build(
        self, reference: Callable[..., Answer] = _unavailable, fill: Callable[..., Any] | None = None
    ) -> Op:
        largest = {dim.name: dim.high for dim in self.dims if dim.name != "batch"}
        return Op(
            name=self.name,
            dims=self.dims,
            inputs=self.inputs,
            out=self.out,
            params=self.params,
            types=() if any(tensor.dtype == "packed" for tensor in self.inputs.values()) else ("F32",),
            distributions=tuple(DISTRIBUTIONS),
            edges=self._edges,
            fill=partial(self._fill, fill),
            accepts=partial(self._accepts, reference),
            benchmarks=BenchmarkShapes(gpu=[largest], cpu=largest, batches=(1, 8)),
        )

    def _edges(self, fmt: Format, full: bool) -> Iterator[Edge]:
        """Each dimension in turn takes its edges, while the others stay small."""
        steps = [dim.step * (fmt.block if dim.packed else 1) for dim in self.dims]

        def capped(counts: Iterable[int]) -> tuple[int, ...]:
            sizes = zip(counts, steps, self.dims, strict=False)
            return tuple(min(count * step, dim.high) for count, step, dim in sizes)

        for index, dim in enumerate(self.dims):
            limit = max(1, dim.high // steps[index])
            counts = sorted({*range(1, 10), *around_powers_of_two(16, limit), limit})
            for nth, count in enumerate(count for count in counts if count <= limit):
                sizes = [count if other == index else 1 + (nth + other) % 3 for other in range(len(steps))]
                yield Edge(capped(sizes), "ordinary")
        for distribution in DISTRIBUTIONS:
            yield Edge(capped(repeat(3)), distribution)
            yield Edge(capped(repeat(9)), distribution, repeats=4)
        yield from in_other_layouts("ordinary", capped(repeat(2)), capped(repeat(5)))

    def _fill(
        self, fill: Callable[..., Any] | None, case: Case, fmt: Format, rng: np.random.Generator
    ) -> Inputs:
        given = fill(case, rng) if fill else {}
        if not isinstance(given, Mapping) or given.keys() - self.inputs.keys():
            raise UsageError(f"fill of {self.name} must return a dict with keys from {list(self.inputs)}")
        arrays = {}
        for name, tensor in self.inputs.items():
            shape, dtype = tensor.layout(case, fmt)
            rows, cols = int(np.prod(shape[:-1])), getattr(case, tensor.axes[-1])
            if name in given:
                arrays[name] = np.asarray(given[name], dtype)
                if arrays[name].shape != shape:
                    raise UsageError(
                        f"fill of {self.name} gave {name} the shape {arrays[name].shape}, not {shape}"
                    )
            elif tensor.dtype == "packed":
                packed = random_weights(fmt, rows, cols, DISTRIBUTIONS[case.profile], rng)
                arrays[name] = packed.reshape(shape)
            elif dtype == "float32":
                arrays[name] = random_values(case.profile, rows, cols, rng).reshape(shape)
            else:
                raise UsageError(f"{self.name} needs fill= to generate its {dtype} input {name}")
        return arrays

    def _accepts(
        self, reference: Callable[..., Answer], case: Case, fmt: Format, arrays: Inputs, precision: Precision
    ) -> Interval:
        values = [tensor.values(arrays[name], fmt) for name, tensor in self.inputs.items()]
        answer = reference(case, *(v.astype(np.float64) if v.dtype.kind == "f" else v for v in values))
        shape = self.out.shape(case)
        if not isinstance(answer, Answer) or np.shape(answer.value) != shape:
            raise UsageError(
                f"the reference of {self.name} must return gate.Answer(value, ...) with shape {shape}"
            )
        return bound(answer, [v for v in values if v.dtype.kind == "f"], precision)
