"""What the engine needs to know about an op."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gate.engine.case import NAN_VALUES, Case, Layout, Param, op_key
from gate.engine.ops.outputs import OutputShapes
from gate.engine.ops.tensor import PACKED
from gate.engine.ops.tensor import Tensor as Tensor
from gate.reference.block_formats import Format
from gate.reference.floats import Array, Interval
from gate.reference.precision import FLOAT_OPERANDS, Precision

Inputs = dict[str, Array]
Shape = Mapping[str, int]

PERIOD = 61  # a prime, so that an index that wraps at a power of two lands on different values
# The distribution of the largest cases of a suite's own op. They repeat a few rows, where built-in ops
# always do. An input of over MAX_STORED_ELEMENTS repeats its own first rows too.
REPEATING = "repeating"
MAX_STORED_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Dim:
    """One of an op's dimensions."""

    name: str
    high: int  # the largest size that the search draws; for a suite's own op, the largest of any case
    step: int = 1  # each size is a multiple of this
    packed: bool = False  # a whole number of the type's blocks
    # Where slices along this dimension are independent, a long case repeats this many of them.
    # That keeps its reference cheap and its saved file small.
    period: int | None = None


@dataclass(frozen=True)
class Edge:
    """A case that every run includes. Sizes follow the op's dimensions, and are rounded up to fit."""

    sizes: tuple[int, ...]
    distribution: str
    layout: Layout = "contiguous"
    repeats: int = 1  # more, where many threads cooperate and a race could show
    same_values: bool = False  # it has the seed of the edge before, so an input of the same shape is the same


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
    outputs: dict[str, Tensor]  # any that are also inputs, and so change in place, come first
    params: Mapping[str, Sequence[Param]] = field(default_factory=dict)  # simplest first
    opt_in: tuple[str, ...] = ()  # parameter values that a kernel gets only if it lists them
    types: tuple[str, ...] = ("F32",)  # every format, if empty
    operands: tuple[str, ...] = FLOAT_OPERANDS
    dtypes: tuple[str, ...] = ("f32", "f16", "bf16")  # for the tensors that name none
    is_own: bool = False  # a suite declared it
    is_node: bool = False  # see OpDescription
    # What the op defines and libraries disagree on. Each marks the outputs that a kernel may decline.
    conventions: Mapping[str, Callable[[Inputs], Array]] = field(default_factory=dict)

    distributions: tuple[str, ...]  # of values, simplest first: a failure shrinks toward the front
    tight_distribution: str | None = None  # tried as well on a shape whose bound is too wide to judge
    edges: Callable[[Format, bool], Iterable[Edge]]  # the flag asks for the full profile's edges too
    constrain: Callable[[Case], Case] = lambda case: case  # for dimensions that depend on each other
    # Shrinks a drawn shape to what the reference can afford
    affordable: Callable[[Shape, Format, bool], dict[str, int]] = lambda shape, fmt, full: dict(shape)
    # These two deal in float32 where an array is a narrower float. `random_inputs` and `bound` convert.
    fill: Callable[[Case, Format, np.random.Generator], Inputs]
    accepts: Callable[[Case, Format, Inputs, Precision], Interval | list[Interval]]  # one for each output
    benchmarks: BenchmarkShapes

    # Guesses that the diagnosis tests on a wrong output
    truncations: Truncations = lambda fmt, narrow: ()
    input_mistakes: InputMistakes = lambda case: ()

    # Hints for `gate init`. The aliases are regular expressions for the whole of a kernel's name.
    aliases: tuple[str, ...] = ()
    single_token_aliases: tuple[str, ...] = ()  # of kernels that take only a batch of one
    elementwise: bool = False

    @property
    def reads_packed(self) -> bool:
        return any(tensor.dtype == PACKED for tensor in self.inputs.values())

    def steps(self, fmt: Format) -> dict[str, int]:
        """The number that each dimension's size must be a multiple of."""
        return {dim.name: math.lcm(dim.step, fmt.block if dim.packed else 1) for dim in self.dims}

    @property
    def arrays(self) -> dict[str, Tensor]:
        """What a kernel gets, in order."""
        return self.inputs | self.outputs

    def with_dtype(self, dtype: str) -> "Op":
        """The same op, with this dtype for each tensor that names none."""

        def typed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return {name: replace(tensor, dtype=tensor.dtype or dtype) for name, tensor in tensors.items()}

        types = (dtype.upper(),) if self.types == ("F32",) else self.types
        changes = {"inputs": typed(self.inputs), "outputs": typed(self.outputs), "types": types}
        return replace(self, name=op_key(self.name, dtype), **changes)  # type: ignore[arg-type]

    def admits(self, case: Case) -> bool:
        """Whether no axis comes out empty, as `"cols - 1"` can."""
        return not self.is_own or all(min(t.shape(case), default=1) > 0 for t in self.arrays.values())

    def sample(self, case: Case) -> Case:
        """The part of a case that is generated and given a reference; the rest repeats it."""
        if self.is_own and case.profile != REPEATING:
            return case
        long = {d.name: d.period for d in self.dims if d.period and case.shape[d.name] > 16 * d.period}
        return case.resized(**long)

    def output_shapes(self, case: Case) -> OutputShapes:
        return OutputShapes.of(self.outputs, case)

    def viewed_inputs(self, case: Case) -> list[str]:
        """The inputs that have the case's layout, if that is a view: one of those that can, or all."""

        def is_able(name: str, tensor: Tensor) -> bool:
            if case.layout == "reversed":
                return len(tensor.axes) > (1 if tensor.dtype == PACKED else 0)
            if case.layout == "broadcast":
                return len(tensor.axes) > 1 and tensor.is_float and name not in self.outputs
            return case.layout == "transposed" and len(tensor.axes) > 1 and tensor.dtype != PACKED

        names = [name for name, tensor in self.inputs.items() if is_able(name, tensor)]
        return names[case.seed % (len(names) + 1) :][:1] or names

    def random_inputs(self, case: Case, fmt: Format) -> Inputs:
        """The inputs of a case's sample, as they are stored."""
        sample = self.sample(case)
        if case.profile == NAN_VALUES:
            sample = replace(sample, profile="ordinary")
        arrays = self.fill(sample, fmt, np.random.default_rng(case.seed))
        for name, tensor in self.inputs.items():
            if case.profile == NAN_VALUES and tensor.is_float:
                arrays[name] = np.full(arrays[name].shape, np.nan, np.float32)
            elif case.layout == "broadcast" and name in self.viewed_inputs(case):
                arrays[name] = arrays[name][:1].repeat(len(arrays[name]), axis=0)
        return {name: tensor.stored(arrays[name]) for name, tensor in self.inputs.items()}

    def widened(self, inputs: Inputs) -> Inputs:
        """Stored inputs, with each narrow float as float32."""
        elements = {name: tensor.element for name, tensor in self.inputs.items()}
        return {
            name: dtype.decode(inputs[name]) if dtype else inputs[name] for name, dtype in elements.items()
        }

    def bound(self, case: Case, fmt: Format, inputs: Inputs, precision: Precision) -> Interval:
        """What a kernel of this precision may return for a case's sample, with the outputs joined."""
        sample, arrays = self.sample(case), self.widened(inputs)
        shapes = self.output_shapes(sample)
        if case.profile == NAN_VALUES:
            return Interval.anything(shapes.joined_shape)
        accepted = self.accepts(sample, fmt, arrays, precision)
        intervals = []
        for tensor, interval in zip(
            self.outputs.values(), accepted if isinstance(accepted, list) else [accepted], strict=True
        ):
            # A built-in op's own bound covers the rounding to float32.
            if (dtype := tensor.element) and (self.is_own or dtype.is_narrow):
                interval = interval.stored_as(dtype)
            for convention in precision.declines:
                interval = interval.freed(self.conventions[convention](arrays))
            intervals.append(interval)
        return shapes.join_bounds(intervals)


def stored_shape(shape: tuple[int, ...], case: Case) -> tuple[int, ...]:
    """The part of an input of a sample that is generated. The rest repeats those rows."""
    if case.profile == REPEATING and math.prod(shape) > MAX_STORED_ELEMENTS:
        return (min(shape[0], PERIOD), *shape[1:])
    return shape
