"""A suite's own ops and block formats.

Each is split into a description, which the supervisor plans with, and code, which runs only in a
process that loads the suite and runs no kernel.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from gate.engine.case import Case, Param
from gate.engine.errors import UsageError
from gate.engine.ops.base import BenchmarkShapes, Dim, Edge, Inputs, Op, Shape, stored_shape
from gate.engine.ops.custom_cases import EdgePlanner, distributions_of, random_inputs
from gate.engine.ops.tensor import PACKED, Tensor
from gate.reference.block_formats import Format
from gate.reference.dtypes import FLOAT_DTYPES
from gate.reference.floats import Array, Interval
from gate.reference.precision import FLOAT_OPERANDS, PRODUCT_OPERANDS, Precision

GRADIENT = "grad_"  # in front of an output's name it makes an input, and in front of an input's an output
TIMED_ELEMENTS = {"gpu": 1 << 23, "cpu": 1 << 19}  # in all arrays of a check, whose timed case is judged too

Fill = Callable[[Case, np.random.Generator], Mapping[str, Any]]
Accepts = Callable[[Case, Format, Inputs, Precision], list[Interval]]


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
    inputs: dict[str, Tensor]  # the reference's
    results: dict[str, Tensor]  # what it returns
    params: dict[str, tuple[Param, ...]] = field(default_factory=dict)
    in_place: tuple[str, ...] = ()  # the inputs that it changes
    backward: tuple[str, ...] = ()  # the inputs whose gradients are judged
    is_check: bool = False
    # One of the many ops of a graph library. It gets fewer and smaller cases, and is timed only by name.
    # Its `dims` and `params` only guide those cases, so that it can take any node of a real model.
    is_node: bool = False

    @property
    def upstream(self) -> dict[str, Tensor]:
        """The gradient that flows into each float result."""
        floats = [name for name, tensor in self.results.items() if tensor.is_float and self.backward]
        return {GRADIENT + name: self.results[name] for name in floats}

    @property
    def outputs(self) -> dict[str, Tensor]:
        def plain(name: str) -> Tensor:
            return Tensor(self.inputs[name].axes, self.inputs[name].dtype)

        changed = {name: plain(name) for name in self.in_place}
        return changed | self.results | {GRADIENT + name: plain(name) for name in self.backward}

    def build(self, accepts: Accepts = _unavailable, fill: Fill | None = None) -> Op:
        varied = [name for name, tensor in self.inputs.items() if tensor.is_float or tensor.dtype == PACKED]
        distributions = distributions_of(varied)
        return Op(
            name=self.name,
            dims=self.dims,
            inputs=self.inputs | self.upstream,
            outputs=self.outputs,
            params=self.params,
            types=() if any(tensor.dtype == PACKED for tensor in self.inputs.values()) else ("F32",),
            dtypes=FLOAT_DTYPES,
            operands=PRODUCT_OPERANDS if self.is_node else FLOAT_OPERANDS,
            is_own=True,
            is_node=self.is_node,
            distributions=distributions,
            edges=partial(self._edges, distributions),
            affordable=lambda shape, fmt, full: self._planner(fmt.block, full=full).affordable(shape),
            fill=partial(self._fill, fill),
            accepts=accepts,
            benchmarks=self._benchmarks(),
        )

    def _planner(self, block: int = 1, *, full: bool = False) -> EdgePlanner:
        steps = {dim.name: math.lcm(dim.step, block if dim.packed else 1) for dim in self.dims}
        return EdgePlanner(self.dims, steps, self._elements, self._sampled_outputs, full, self.is_node)

    def _edges(self, distributions: tuple[str, ...], fmt: Format, full: bool) -> Iterator[Edge]:
        return self._planner(fmt.block, full=full).edges(distributions)

    def _benchmarks(self) -> BenchmarkShapes:
        largest = {dim.name: dim.high for dim in self.dims}
        if not (self.is_check or self.is_node):
            largest.pop("batch", None)
            return BenchmarkShapes(gpu=[largest], cpu=largest, batches=(1, 8))
        gpu, cpu = (self._planner().timed(largest, budget) for budget in TIMED_ELEMENTS.values())
        return BenchmarkShapes(gpu=[gpu], cpu=cpu)

    def _elements(self, shape: Shape) -> list[int]:
        """The size of each array, with each parameter at its largest."""
        numbers = {name: [v for v in values if type(v) is int] for name, values in self.params.items()}
        case = Case(self.name, "", dict(shape), {name: max(v) for name, v in numbers.items() if v})
        tensors = (*self.inputs.values(), *self.upstream.values(), *self.outputs.values())
        return [abs(math.prod(tensor.shape(case))) for tensor in tensors]

    def _sampled_outputs(self, shape: Shape) -> int:
        sample = {
            dim.name: min(shape[dim.name], 16 * dim.period if dim.period else dim.high) for dim in self.dims
        }
        return sum(self._elements(sample)[-len(self.outputs) :])

    def _fill(self, fill: Fill | None, case: Case, fmt: Format, rng: np.random.Generator) -> Inputs:
        given = fill(case, rng) if fill else {}
        if not isinstance(given, Mapping) or given.keys() - self.inputs.keys():
            raise UsageError(f"fill of {self.name} must return a dict with keys from {list(self.inputs)}")
        tensors = self.inputs | self.upstream
        shapes = {name: stored_shape(tensor.shape(case), case) for name, tensor in tensors.items()}
        arrays = random_inputs(tensors, shapes, case, fmt, plain={*self.upstream, *given})
        for name, values in given.items():
            shape, _ = tensors[name].layout(case, fmt)
            array = np.asarray(values, np.float32 if tensors[name].is_float else arrays[name].dtype)
            if array.shape != shape:
                raise UsageError(f"fill of {self.name} gave {name} the shape {array.shape}, not {shape}")
            arrays[name] = array[tuple(map(slice, arrays[name].shape))]
        return arrays

    def with_outputs(self, results: dict[str, Tensor], *, in_place: Collection[str]) -> "OpDescription":
        described = replace(self, results=results, in_place=tuple(n for n in self.inputs if n in in_place))
        if not described.outputs:
            raise UsageError("it has no output: nothing is returned, and no input is changed")
        gradients = [*described.upstream, *(GRADIENT + name for name in self.backward)]
        for name in (*results, *gradients):
            if not str(name).isidentifier() or name in self.inputs or (name in results and name in gradients):
                raise UsageError(f"{name!r} cannot name an output or a gradient: it is taken, or is no name")
        return described

    def with_period(self, name: str, period: int) -> "OpDescription":
        dims = tuple(replace(dim, period=period) if dim.name == name else dim for dim in self.dims)
        return replace(self, dims=dims)
