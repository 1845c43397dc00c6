"""Facts about floating-point types, and the interval in which a correct answer lies."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from gate.reference.dtypes import DTYPES, F32, FLOAT_DTYPES, DType
from gate.reference.dtypes import Array as Array

# One unit in the last place, relative to the value. Bounds charge a whole unit for each operation:
# Vulkan lets a driver truncate, and tensor cores truncate as they accumulate.
ULP = {name: DTYPES[name].ulp for name in FLOAT_DTYPES} | {"tf32": 2.0**-10}
FLOAT32_ULP = F32.ulp
FLOAT32_MIN_NORMAL = 2.0**-126  # GPUs may flush anything smaller to zero
FLOAT32_MAX = F32.largest
FLOAT16_MIN = DTYPES["f16"].smallest  # float16 subnormals must be kept
FLOAT16_MIN_NORMAL = 2.0**-14
FLOAT16_MAX = DTYPES["f16"].largest


@dataclass(frozen=True)
class Interval:
    """For each element, the true answer and the range that a correct kernel may return.

    A range from -inf to inf accepts anything: the declared precision cannot hold that element.
    Otherwise a NaN answer accepts only NaN.
    """

    answer: Array
    low: Array
    high: Array

    @classmethod
    def around(cls, answer: Array, radius: Array, *, centre: Array | None = None) -> Self:
        centre = answer if centre is None else centre
        bounded = np.isfinite(radius) & np.isfinite(centre)
        with np.errstate(invalid="ignore"):
            low, high = centre - radius, centre + radius
        return cls(answer, np.where(bounded, low, -np.inf), np.where(bounded, high, np.inf))

    @classmethod
    def exactly(cls, answer: Array) -> Self:
        return cls(answer, answer, answer)

    @classmethod
    def anything(cls, shape: tuple[int, ...]) -> Self:
        return cls(*(np.broadcast_to(value, shape) for value in (0.0, -np.inf, np.inf)))

    def covering(self, other: "Interval") -> "Interval":
        return Interval(self.answer, np.minimum(self.low, other.low), np.maximum(self.high, other.high))

    def freed(self, where: Array) -> "Interval":
        """The same, but these elements may be anything."""
        return Interval(self.answer, np.where(where, -np.inf, self.low), np.where(where, np.inf, self.high))

    def stored_as(self, dtype: DType) -> "Interval":
        """Allow for rounding the result to nearest. That keeps the order of values, so the ends suffice."""
        if not dtype.is_float:
            return Interval(self.answer, np.rint(self.low), np.rint(self.high))
        ends = Interval(self.answer, rounded(self.low, dtype.name), rounded(self.high, dtype.name))
        is_kept = np.isinf(self.answer) & (self.low == self.high)
        stored = self.covering(ends).freed(~(np.isfinite(ends.low) & np.isfinite(ends.high)) & ~is_kept)
        # Only an operation can turn an overflow into NaN. A value that none has touched saturates or is inf.
        if (is_too_large := np.isinf(ends.low) & (self.low == self.high) & ~is_kept).any():
            low = np.where(is_too_large & (self.answer > 0), dtype.largest, stored.low)
            high = np.where(is_too_large & (self.answer < 0), -dtype.largest, stored.high)
            return Interval(self.answer, low, high)
        return stored

    def contains(self, values: Array) -> Array:
        inside: Array = (values >= self.low) & (values <= self.high)
        if inside.all():
            return inside
        return np.asarray(inside | self.unbounded | (np.isnan(self.answer) & np.isnan(values)))

    @cached_property
    def has_nan(self) -> bool:
        return bool(np.isnan(self.answer).any())

    @cached_property
    def is_bounded(self) -> bool:
        """Whether the declared precision can hold any of the answers."""
        return not self.unbounded.all()

    @property
    def unbounded(self) -> Array:
        return np.asarray((self.low == -np.inf) & (self.high == np.inf))

    @cached_property
    def tightness(self) -> float:
        """The share of non-zero answers whose range excludes zero. At 0, an all-zero output would pass."""
        excluding_zero = np.count_nonzero((self.low > 0) | (self.high < 0))
        return int(excluding_zero) / max(1, int(np.count_nonzero(self.answer)))


def rounded(values: Array, precision: str) -> Array:
    """Round float32 values to nearest even in a narrower type, and widen the result to float64."""
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(np.float32).astype(DTYPES[precision].numpy).astype(np.float64)


def truncated(values: Array, precision: str) -> Array:
    """Like `rounded`, but toward zero, which also never overflows."""
    digits, lowest, largest = (11, -13, FLOAT16_MAX) if precision == "f16" else (8, -125, np.inf)
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float32).astype(np.float64)
        step = np.ldexp(1.0, np.maximum(np.frexp(wide)[1], lowest) - digits)
        return np.where(np.isfinite(wide), np.clip(np.trunc(wide / step) * step, -largest, largest), wide)


def representable(values: Array, precision: str) -> Array:
    if precision == "tf32":
        return np.asarray(values.astype(np.float32).view(np.uint32) & 0x1FFF == 0)
    return np.asarray(rounded(values, precision) == values)


def row_quantum(values: Array) -> Array:
    """The largest power of two that divides a whole row of float32 values; inf for a row of zeros."""
    magnitude = np.abs(values.astype(np.float32))
    bits = magnitude.view(np.uint32)
    without_lowest_bit = (bits & (bits - np.uint32(1))).view(np.float32)
    lowest_bit = np.where(bits & 0x7FFFFF, magnitude - without_lowest_bit, magnitude)
    return np.asarray(np.where(bits, lowest_bit, np.inf).min(axis=-1), dtype=np.float64)


def gamma(roundings: Array | float, ulp: float) -> Array:
    """The relative error after n roundings in a row: (1 + ulp)^n - 1 (Higham, ch. 3)."""
    return np.asarray(np.expm1(np.minimum(np.asarray(roundings) * np.log1p(ulp), 50.0)))
