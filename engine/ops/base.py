"""What the engine needs to know about an op."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from gate.engine.case import Case, Layout
from gate.reference.block_formats import Format
from gate.reference.floats import Array, Interval
from gate.reference.precision import FLOAT_OPERANDS, Precision

Inputs = dict[str, Array]
Shape = Mapping[str, int]

PERIOD = 61  # a prime, so that an index that wraps at a power of two lands on different values


@dataclass(frozen=True)
class Dim:
    """One of an op's dimensions."""

    name: str
    high: int  # the largest size that the search draws
    step: int = 1  # each size is a multiple of this
    packed: bool = False  # a whole number of the type's blocks
    # Where slices along this dimension are independent, a long case repeats this many of them.
    # That keeps its reference cheap and its saved file small.
    period: int | None = None


@dataclass(frozen=True)
class Tensor:
    """An array of an op. Use it in the `inputs` of `gate.op` for an array that is not float32.

    - `axes`: the name of each axis's dimension.
    - `dtype`: `"float32"`, `"int32"` or `"packed"`. A packed array reaches the kernel as rows of bytes in
      the case's type, and the reference gets it decoded. An int32 array needs the op's `fill`.
    """

    axes: tuple[str, ...]
    # Built-in ops also use "typed": elements of the case's type (float16 for F16, uint16 bits for BF16).
    dtype: str = "float32"

    def shape(self, case: Case) -> tuple[int, ...]:
        """The shape of this array's values in a case, before any packing."""
        return tuple(getattr(case, axis) for axis in self.axes)

    def layout(self, case: Case, fmt: Format) -> tuple[tuple[int, ...], str]:
        """The shape and NumPy dtype of this array in a case."""
        shape = self.shape(case)
        if self.dtype == "packed":
            return (*shape[:-1], fmt.row_bytes(shape[-1])), "uint8"
        if self.dtype == "typed":
            return shape, {"F32": "float32", "F16": "float16", "BF16": "uint16"}[fmt.name]
        return shape, self.dtype

    def values(self, array: Array, fmt: Format) -> Array:
        """The numbers that an array of this kind holds."""
        if self.dtype == "packed":
            return fmt.decode(array)
        if self.dtype == "typed":
            return fmt.decode(np.ascontiguousarray(array).view(np.uint8))
        return array


@dataclass(frozen=True)
class Edge:
    """A case that every run includes. Sizes follow the op's dimensions, and are rounded up to fit."""

    sizes: tuple[int, ...]
    distribution: str
    layout: Layout = "contiguous"
    repeats: int = 1  # more, where many threads cooperate and a race could show


@dataclass(frozen=True)
class BenchmarkShapes:
    """The sizes at which an op's kernels are timed, unless a `[[sweep]]` gives others."""

    gpu: Sequence[Shape]  # the smoke profile takes only the first
    cpu: Shape
    batches: Sequence[int] = (1, 8, 512)  # for an op that has a batch dimension


# Given the type and "f16" or "bf16": each answer that a kernel could give by converting toward zero.
Truncations = Callable[[Format, str], Iterable[Callable[[Inputs], Interval]]]
# Each mistake that equals a correct run on changed inputs: what the output then is, and the change.
InputMistakes = Callable[[Case], Iterable[tuple[str, Callable[[Inputs], Inputs]]]]


@dataclass(frozen=True, kw_only=True, eq=False)
class Op:
    """A computation that kernels implement, with all that gate needs to test, time and diagnose them."""

    name: str
    dims: tuple[Dim, ...]
    inputs: dict[str, Tensor]
    out: Tensor
    params: Mapping[str, Sequence[int | float | str]] = field(default_factory=dict)  # simplest first
    opt_in: tuple[str, ...] = ()  # parameter values that a kernel gets only if it lists them
    types: tuple[str, ...] = ("F32",)  # every format, if empty
    operands: tuple[str, ...] = FLOAT_OPERANDS

    distributions: tuple[str, ...]  # of values, simplest first: a failure shrinks toward the front
    tight_distribution: str | None = None  # tried as well on a shape whose bound is too wide to judge
    edges: Callable[[Format, bool], Iterable[Edge]]  # the flag asks for the full profile's edges too
    constrain: Callable[[Case], Case] = lambda case: case  # for dimensions that depend on each other
    fill: Callable[[Case, Format, np.random.Generator], Inputs]
    accepts: Callable[[Case, Format, Inputs, Precision], Interval]
    benchmarks: BenchmarkShapes

    # Guesses that the diagnosis tests on a wrong output
    truncations: Truncations = lambda fmt, narrow: ()
    input_mistakes: InputMistakes = lambda case: ()

    # Hints for `gate init`. The aliases are regular expressions, sought in a source's names.
    aliases: tuple[str, ...] = ()
    single_token_aliases: tuple[str, ...] = ()  # of kernels that take only a batch of one
    elementwise: bool = False

    @property
    def reads_packed(self) -> bool:
        return any(tensor.dtype == "packed" for tensor in self.inputs.values())

    def steps(self, fmt: Format) -> dict[str, int]:
        """The number that each dimension's size must be a multiple of."""
        return {dim.name: math.lcm(dim.step, fmt.block if dim.packed else 1) for dim in self.dims}

    def sample(self, case: Case) -> Case:
        """The part of a case that is generated and given a reference; the rest repeats it."""
        long = {d.name: d.period for d in self.dims if d.period and case.shape[d.name] > 16 * d.period}
        return case.resized(**long)
