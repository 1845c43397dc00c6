"""What the engine needs to know about an op."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle

import numpy as np

from gate.engine.case import Case, Layout
from gate.reference.block_formats import Format
from gate.reference.floats import Array, Interval
from gate.reference.precision import FLOAT_OPERANDS, Precision

Inputs = dict[str, Array]

PAST_GRID_LIMIT = 65_537  # CUDA allows 65,535 blocks in y and z, and many Vulkan drivers as few in x
PAST_INDEX_LIMIT = 2**31 + 2**20  # elements; the full profile goes there when memory allows
PERIOD = 61  # a prime, so that an index that wraps at a power of two lands on different values


@dataclass(frozen=True)
class Dim:
    name: str
    high: int  # the largest size that the search draws
    step: int = 1
    packed: bool = False  # a whole number of the type's blocks
    # Where slices along this dimension are independent, a long case repeats this many of them.
    # That keeps its reference cheap and its saved file small.
    period: int | None = None


@dataclass(frozen=True)
class Tensor:
    """An array's axes, by dimension or parameter name.

    Its dtype is NumPy's, or "packed" for rows of bytes in the case's type, or "typed" for one
    element of that type (float16 for F16, and the bits as uint16 for BF16).
    """

    axes: tuple[str, ...]
    dtype: str = "float32"

    def layout(self, case: Case, fmt: Format) -> tuple[tuple[int, ...], str]:
        """The shape and NumPy dtype of this array in a case."""
        shape = tuple(getattr(case, axis) for axis in self.axes)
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
    profile: str
    layout: Layout = "contiguous"
    repeats: int = 1  # more, where many threads cooperate and a race could show


@dataclass(frozen=True, kw_only=True, eq=False)
class Op:
    name: str
    dims: tuple[Dim, ...]
    inputs: dict[str, Tensor]
    out: Tensor
    profiles: tuple[str, ...]  # simplest first: a failure shrinks toward the front
    edges: Callable[[Format, bool], Iterable[Edge]]  # the flag asks for the full profile's edges too
    fill: Callable[[Case, Format, np.random.Generator], Inputs]
    accepts: Callable[[Case, Format, Inputs, Precision], Interval]
    params: Mapping[str, Sequence[int | float | str]] = field(default_factory=dict)  # simplest first
    types: tuple[str, ...] = ("F32",)  # every format, if empty
    operands: tuple[str, ...] = FLOAT_OPERANDS
    sharp_profile: str | None = None  # tried as well on a shape whose bound is too wide to judge
    opt_in: tuple[str, ...] = ()  # values of parameters that only a kernel that lists them gets
    mend: Callable[[Case], Case] = lambda case: case  # for dimensions that depend on each other

    @property
    def reads_packed(self) -> bool:
        return any(tensor.dtype == "packed" for tensor in self.inputs.values())

    def steps(self, fmt: Format) -> dict[str, int]:
        return {dim.name: int(np.lcm(dim.step, fmt.block if dim.packed else 1)) for dim in self.dims}

    def sample(self, case: Case) -> Case:
        """The part of a case that is generated and given a reference; the rest repeats it."""
        long = {d.name: d.period for d in self.dims if d.period and case.shape[d.name] > 16 * d.period}
        return case.resized(**long)


def around_powers_of_two(low: int, high: int) -> list[int]:
    """Each power of two from `low` to `high`, with both of its neighbours."""
    powers = [1 << bit for bit in range(high.bit_length()) if 1 << bit >= low]
    return [power + side for power in powers for side in (-1, 0, 1)]


def sweep(profile: str, *columns: Sequence[int]) -> Iterator[Edge]:
    """One edge for each size in the longest column, while the shorter ones cycle."""
    cycles = [cycle(column) for column in columns]
    for _ in range(max(map(len, columns))):
        yield Edge(tuple(next(sizes) for sizes in cycles), profile)


def in_other_layouts(profile: str, *shapes: tuple[int, ...]) -> Iterator[Edge]:
    for shape in shapes:
        yield Edge(shape, profile, "strided")
        yield Edge(shape, profile, "offset")


def matrix_edges(profiles: Sequence[str], shape_profile: str, *, full: bool) -> Iterator[Edge]:
    """Edges for an op on the rows of a float matrix."""
    cols = [*range(1, 10), *around_powers_of_two(16, 4096), 48, 96, 320, 640, 768, 1040, 2880, 5120]
    yield from sweep(shape_profile, (1, 2, 3), sorted(cols))
    yield from sweep(shape_profile, [4, 5, *around_powers_of_two(8, 256), 1056], (32, 7, 65, 128))
    for profile in profiles:
        yield from sweep(profile, (1, 9, 8, 5), (1, 33, 256, 1500))
    yield from in_other_layouts(shape_profile, (1, 4), (2, 3), (3, 64), (9, 257), (4, 4096))
    yield Edge((64, 1024), "ordinary", repeats=8)
    yield Edge((3, 8193), shape_profile, repeats=8)
    yield Edge((2, 14336), shape_profile)
    yield Edge((1, 151_936), shape_profile)
    yield Edge((PAST_GRID_LIMIT, 3), "ordinary")
    yield Edge((PAST_GRID_LIMIT, 3), "ordinary", "strided")
    if full:
        yield Edge((4096, 4096), "ordinary", repeats=8)
        yield Edge((16 * PAST_GRID_LIMIT, 5), "ordinary")
        yield Edge((PAST_INDEX_LIMIT // 4096, 4096), "ordinary")
