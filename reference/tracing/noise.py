"""The noise that stands for one operation's rounding, and the table that says which an operation gets.

numpy_tracer.py and torch_tracer.py pass every operation of a reference through `Noise.apply`.
"""

import random
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gate.reference.dtypes import DTYPES, Array
from gate.reference.floats import FLOAT32_ULP, ULP
from gate.reference.precision import Precision

Rule = Literal["rounded", "add", "exp", "log", "bounded", "sum", "product", "chain", "order"]
Operation = Callable[[Sequence[Array]], Sequence[Array]]  # from float operands to new float results

# By NumPy's and PyTorch's names. An operation that is in no list and is not exact is refused.
_NAMES: dict[Rule, str] = {
    "rounded": """mul multiply div divide true_divide reciprocal square sqrt rsqrt cbrt hypot remainder fmod
        floor_divide ldexp linspace tan asin arcsin acos arccos atan arctan atan2 arctan2""",
    "add": "add sub subtract rsub",
    "exp": "exp exp2 pow power float_power sinh cosh",
    "log": """log log2 log10 log1p expm1 logaddexp logaddexp2 logcumsumexp asinh arcsinh acosh arccosh atanh
        arctanh""",
    "bounded": "sigmoid expit tanh sin cos erf erfc ndtr",
    "sum": """sum nansum cumsum trace scatter_add index_add embedding_dense_backward
        avg_pool2d avg_pool2d_backward _adaptive_avg_pool2d _adaptive_avg_pool2d_backward unfold_backward""",
    "product": """mm bmm mv dot vdot inner matmul vecdot matvec vecmat tensordot einsum addmm baddbmm addmv
        convolve correlate convolution convolution_backward""",
    "chain": "prod cumprod",
    "order": "argmax argmin argsort argpartition sort topk kthvalue",
}


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


RULES = {name: rule for rule, names in _NAMES.items() for name in words(names)}

# Noise is this many times a real rounding, and the tolerance is scaled back. Where a result jumps, as in
# quantising or top-k, reruns then reach both sides of each jump that a correct kernel could.
GAIN = 4
FUNCTION_ULPS = 4  # of float32, absolute: for sigmoid, tanh, sin, cos, erf and log
FAST_MATH_ERROR = 2.0**-11  # absolute: tanh.approx, and all that Vulkan promises of sin and cos
TIE_BREAK = 2.0**-28  # relative, and finer than float32
SLICE_TERMS, MAX_SLICES = 16, 64  # split-K: a slice is at least one step of a tensor core

MAX_WORK = 1 << 28  # elements, over one run's operations
OPERATION_WORK = 4096  # an operation on nothing takes about as long as one on this many elements
_POOL = 1 << 20
_HUGE = 1e300  # stands for infinity in the size of a noise, which would otherwise turn -inf into NaN


class Untraceable(Exception):
    """A reference does something whose rounding gate cannot model. The message names it."""


def refusing_float64(finfo: Callable[..., object], float64: object) -> Callable[..., object]:
    """`finfo(x.dtype)` would give the limits of float64, and not those of the kernel's type."""

    def checked(dtype: object = float64) -> object:
        if dtype is float64:
            raise Untraceable("it asks finfo about its dtype, which is float64 here; write the number")
        return finfo(dtype)

    return checked


class TooLarge(Exception):
    """The reference would take too much time or memory on this case."""


@cache
def _pool() -> Array:
    return np.random.default_rng(0).uniform(-GAIN, GAIN, _POOL)


@lru_cache(maxsize=4)
def _factors(unit: float) -> Array:
    return 1 + unit * _pool()


def _rounding(kind: str) -> float:
    """Narrow types round to nearest. Tensor cores truncate to tf32, and GPUs divide to a unit or two."""
    return ULP[kind] if kind in ("f32", "tf32") else ULP[kind] / 2


class Noise:
    """The noise of one run of a reference. With no precision there is none, and the run gives the answer."""

    def __init__(self, precision: Precision | None, *, seed: int, rerun: int, max_elements: int) -> None:
        self.is_on = precision is not None
        self.choices = 0  # the longest axis that an operation such as topk has chosen from
        self._random, self._rerun = random.Random(f"{seed} {rerun}"), rerun
        self._max_elements, self._work = max_elements, 0
        precision = precision or Precision()
        held = (precision.compute, precision.accumulate)
        self._unit = max(map(_rounding, held))
        self._sum_unit = ULP[precision.accumulate]
        self._operand_unit = max(self._unit, *map(_rounding, precision.operands))
        self._input_kinds = [kind for kind in precision.narrow_floats if kind not in ("tf32", held[0])]
        self._truncation = ULP["tf32"] if "tf32" in precision.operands else 0.0
        self._underflow = max(
            DTYPES[kind].smallest / 2 if kind in ("f16", "e4m3", "e5m2") else 0 for kind in held
        )
        self._function_error = FAST_MATH_ERROR if precision.fast_math else FUNCTION_ULPS * FLOAT32_ULP
        self._products: dict[int, tuple[Array, Array]] = {}  # by address: a product, and its error's size

    def input(self, values: Array) -> Array:
        """A float input, which `operands` may let the kernel round before it starts."""
        for kind in self._input_kinds if self.is_on else ():
            values = self._rounded(values.copy(), _rounding(kind))
            if kind == "f16":
                self._underflowed(values, DTYPES[kind].smallest / 2)
        return values

    def count(self, elements: int) -> None:
        """Charge for one operation that reads or writes this many elements."""
        self._work += elements + OPERATION_WORK
        if elements > self._max_elements or self._work > MAX_WORK:
            raise TooLarge

    def reads_operands(self, rule: Rule) -> bool:
        """If not, a tracer can save itself the work of converting them."""
        return bool(self._products) or rule not in ("rounded", "exp", "log", "bounded")

    def apply(self, rule: Rule, operation: Operation, operands: Sequence[Array]) -> None:
        """Run an operation, and add noise in place to the results of its last call."""
        if not self.is_on:
            operation(operands)
        elif rule == "order":
            self.choices = max([self.choices, *(size for operand in operands for size in operand.shape)])
            operation([self._without_ties(operand) for operand in operands])
        elif rule in ("sum", "product"):
            self._summed(operation, operands, is_product=rule == "product")
        else:
            if self._products:
                operands = [self._recomputed(operand) for operand in operands]
            for result in operation(operands):
                self._elementwise(rule, result, operands)

    def _elementwise(self, rule: Rule, result: Array, operands: Sequence[Array]) -> None:
        if rule == "exp":  # exp2(x * log2(e)) rounds its argument: Vulkan allows 3 + 2|x| units
            units = 3 + 2 * np.fmin(np.abs(np.log(np.abs(result))), 200)
            result *= 1 + FLOAT32_ULP * units * self._uniform(result)
        elif rule == "chain":
            result *= 1 + self._sum_unit * np.sqrt(max(operands[0].shape, default=1)) * self._uniform(result)
        elif rule == "add" and operands:  # kernels regroup, so the terms count even if they cancel
            result += 2 * self._sum_unit * np.fmin(np.abs(operands[0]), _HUGE) * self._uniform(result)
        elif rule == "log":
            result += FUNCTION_ULPS * FLOAT32_ULP * self._uniform(result)
        elif rule == "bounded":  # absolute, so that a kernel's 1 + tanh matches a reference's sigmoid
            result += self._function_error * self._uniform(result)
        self._stored(result)

    def _summed(self, operation: Operation, operands: Sequence[Array], *, is_product: bool) -> None:
        """Each operand is rounded. Then n terms err by sqrt(n) units of the sum of their sizes."""
        sizes = [np.abs(operand) for operand in operands]
        totals = operation(sizes)
        terms = operation([np.asarray(np.sign(size)) for size in sizes])
        squares = operation([np.asarray(size * size) for size in sizes]) if is_product else totals
        unit = self._operand_unit if is_product else self._unit
        results = operation([self._rounded(np.array(operand), unit) for operand in operands])
        for result, total, count, square in zip(results, totals, terms, squares, strict=True):
            error = self._sum_unit * np.sqrt(np.abs(count)) * np.fmin(np.abs(total), _HUGE)
            result += error * self._uniform(result)
            if is_product:
                if self._underflow:
                    # cuBLAS stores each slice's sum in float16. Normal sums err in proportion, which adds up
                    # to about one rounding of the result. Subnormal ones each err by as much as the result.
                    slices = np.fmin(np.abs(count) // SLICE_TERMS, MAX_SLICES)
                    result += self._underflow * np.sqrt(slices) * self._uniform(result)
                if self._truncation:  # which shrinks every term, and so does not average out
                    error = error + self._truncation * np.fmin(np.abs(result), _HUGE)
                    self._rounded(result, self._truncation)
                size = np.add(error, unit * np.sqrt(np.abs(square)), out=np.empty_like(result))
                self._products[result.ctypes.data] = result, size
            self._stored(result)

    def _recomputed(self, operand: Array) -> Array:
        """A product gets new noise at each use, since a kernel may compute it twice, in two ways.

        Attention's backward pass does. An error that cancels in the reference does not cancel there, and it
        is shared by a whole row, so it does not average out either.
        """
        if not operand.ndim or (known := self._products.get(operand.ctypes.data)) is None:
            return operand
        size = as_strided(known[1], operand.shape, operand.strides)  # the operand may be a view of it
        return np.asarray(operand + size * self._uniform(operand[..., :1]))

    def _without_ties(self, operand: Array) -> Array:
        """A tie may go to the first, the last or any other."""
        order = self._uniform(operand)
        if self._rerun % 4 < 2:
            order = np.linspace(-1, 1, operand.size).reshape(operand.shape) * (-1) ** self._rerun
        return np.asarray(operand + TIE_BREAK * np.clip(np.abs(operand), 1 / _HUGE, _HUGE) * order)

    def _stored(self, result: Array) -> None:
        self._rounded(result, self._unit)
        if self._underflow:
            self._underflowed(result, self._underflow)

    def _rounded(self, values: Array, unit: float) -> Array:
        if values.size > _POOL // 2:
            values *= 1 + unit * self._uniform(values)
        else:
            values *= self._window(_factors(unit), values)
        return values

    def _underflowed(self, values: Array, error: float) -> None:
        """A value keeps its sign, and zero stays zero."""
        np.multiply(np.abs(values + error * self._uniform(values)), np.sign(values), out=values)

    def _uniform(self, like: Array) -> Array:
        if like.size > _POOL // 2:
            return np.random.default_rng(self._random.getrandbits(64)).uniform(-GAIN, GAIN, like.shape)
        return self._window(_pool(), like)

    def _window(self, pool: Array, like: Array) -> Array:
        """Drawing new numbers would take longer than most operations do."""
        start = int(self._random.random() * (_POOL - like.size))
        return pool[start : start + like.size].reshape(like.shape)
