"""One array of an op: its axes, its dtype and the range of its values."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from simpleeval import SimpleEval

from gate.engine.case import Case
from gate.engine.errors import UsageError, unknown
from gate.reference.block_formats import Format
from gate.reference.dtypes import DTYPES, Array, DType

Axis = str | int
Sizes = Mapping[str, object]  # a case's dimensions and parameters

PACKED = "packed"
_AXIS_SYNTAX = (
    *(ast.Name, ast.Load, ast.Constant, ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv),
    *(ast.UnaryOp, ast.USub),  # for rounding up, as in -(-cols // 128)
)
MAX_AXIS_CHARS = 200


@dataclass(frozen=True)
class Tensor:
    """One array of an op, where its axes alone do not say enough.

    - `axes`: the size of each axis: a dimension, a parameter, a number, or arithmetic on those with
      `+ - * //`, such as `"2 * cols"`. A dimension that is divided, as in `"cols // 8"`, gets only multiples.
      `"-(-cols // 128)"` rounds up, and leaves `cols` free.
    - `dtype`: `"f32"`, `"f16"`, `"bf16"`, `"e4m3"`, `"e5m2"`, `"i8"` to `"i64"`, `"u8"` to `"u64"` or
      `"bool"`, or NumPy's or PyTorch's name for one. The default is the test's dtype. A `"packed"` input
      reaches the kernel as rows of bytes in the case's `type`, and the reference gets it decoded.
    - `low`, `high`: the smallest and largest value of an input. Without them, an integer takes any value.
    - `below`: makes the input indices, from 0 or `low` up to this axis size, as in `below="vocab"`.
      Its dtype is then `"i64"` by default.
    """

    axes: Sequence[Axis]
    # `convert` also uses "typed": elements of the case's type (float16 for F16, uint16 bits for BF16).
    dtype: str | None = None
    low: float | None = None
    high: float | None = None
    below: Axis | None = None

    @property
    def element(self) -> DType | None:
        """None if the case's format gives the meaning of its bytes."""
        return DTYPES.get(self.dtype or "f32")

    @property
    def is_float(self) -> bool:
        return bool(self.element and self.element.is_float)

    def shape(self, case: Case) -> tuple[int, ...]:
        """The shape of this array's values in a case, before any packing."""
        sizes = case.shape | case.params
        return tuple(extent(axis, sizes) for axis in self.axes)

    def layout(self, case: Case, fmt: Format) -> tuple[tuple[int, ...], DType]:
        """The shape and dtype of this array as it lies in memory."""
        shape = self.shape(case)
        if self.dtype == PACKED:
            return (*shape[:-1], fmt.row_bytes(shape[-1])), DTYPES["u8"]
        return shape, self.element or DTYPES[{"BF16": "u16"}.get(fmt.name, fmt.name.lower())]

    def values(self, stored: Array, fmt: Format) -> Array:
        """The numbers that an array of this kind holds."""
        if self.element:
            return self.element.decode(stored)
        return fmt.decode(np.ascontiguousarray(stored).view(np.uint8))

    def stored(self, values: Array) -> Array:
        """An input's values in its dtype. Rounding takes none out of its range, or to infinity."""
        dtype = self.element
        if dtype is None or not dtype.is_float:
            return values if dtype is None else dtype.encode(values)
        if dtype.is_narrow:
            values = np.where(np.isinf(values), values, np.clip(values, dtype.lowest, dtype.largest))
        if self.low is not None or self.high is not None:
            values = np.clip(values, _inside(self.low, dtype, 1), _inside(self.high, dtype, -1))
        return dtype.encode(values)


def _inside(end: float | None, dtype: DType, inward: int) -> float | None:
    """The end of a range, moved inward if it would round outward."""
    if end is None or (float(dtype.decode(dtype.encode(np.array(end)))) - end) * inward >= 0:
        return end
    return end + inward * max(abs(end) * dtype.ulp, dtype.smallest)


def extent(axis: Axis, sizes: Sizes) -> int:
    if isinstance(axis, int):
        return axis
    size = sizes[axis] if axis in sizes else _evaluated(axis, tuple((n, sizes[n]) for n in names_in(axis)))
    assert isinstance(size, int)
    return size


@lru_cache(maxsize=1 << 14)  # laying out one case asks for each axis many times
def _evaluated(axis: str, sizes: tuple[tuple[str, object], ...]) -> object:
    return SimpleEval(names=dict(sizes)).eval(axis, _parsed(axis))


@lru_cache(maxsize=1024)
def _parsed(axis: str) -> ast.expr:
    return ast.parse(axis.strip(), mode="eval").body


@lru_cache(maxsize=1024)
def names_in(axis: Axis) -> frozenset[str]:
    nodes = () if isinstance(axis, int) else ast.walk(_parsed(axis))
    return frozenset(node.id for node in nodes if isinstance(node, ast.Name))


def divisions_in(axis: Axis) -> list[tuple[str, str]]:
    """Each name that is divided on its own, with its divisor: `("cols", "8")` for `cols // 8`."""
    nodes = () if isinstance(axis, int) else ast.walk(_parsed(axis))
    divisions = (n for n in nodes if isinstance(n, ast.BinOp) and isinstance(n.op, ast.FloorDiv))
    return [(n.left.id, ast.unparse(n.right)) for n in divisions if isinstance(n.left, ast.Name)]


def check_axis(what: str, axis: object, names: Sequence[str]) -> None:
    """`names` are the op's dimensions and integer parameters."""
    advice = f"{what} is {axis!r}; use a dimension, a parameter, a positive number, or + - * // on those"
    if isinstance(axis, int) and axis > 0:
        return
    try:
        if not isinstance(axis, str) or len(axis) > MAX_AXIS_CHARS:
            raise UsageError(advice)
        nodes = list(ast.walk(_parsed(axis)))
    except (SyntaxError, ValueError):
        raise UsageError(advice) from None
    numbers = [node.value for node in nodes if isinstance(node, ast.Constant)]
    if not all(isinstance(node, _AXIS_SYNTAX) for node in nodes):
        raise UsageError(advice)
    if not all(isinstance(number, int) and number > 0 for number in numbers):
        raise UsageError(advice)
    for name in sorted(names_in(axis) - set(names)):
        raise UsageError(unknown(what, name, names))
