"""What a declared precision does to operands.

Precision is a ceiling on error: an operand may lie anywhere between exact and its declared rounding.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from gate.reference.block_formats import SUPERBLOCK, Format
from gate.reference.floats import (
    FLOAT16_MAX,
    FLOAT16_MIN,
    FLOAT16_MIN_NORMAL,
    FLOAT32_MIN_NORMAL,
    FLOAT32_ULP,
    ULP,
    Array,
    gamma,
    representable,
    rounded,
    row_quantum,
)

FLOAT_OPERANDS = ("f32", "tf32", "f16", "bf16")
OPERANDS = (*FLOAT_OPERANDS, "int8", "q8_1")
PRODUCT_OPERANDS = (*OPERANDS, "rescaled", "fp8")
ACCUMULATORS = ("f32", "f16")

INT8_RUN = 32  # the smallest block in which activations are quantised
MAX_CODE = 128
FP8_ROUNDING, FP8_UNDERFLOW = (
    2.0**-4,
    2.0**-10 / 448,
)  # e4m3's: of a value, and of the largest that shares its scale


@dataclass(frozen=True)
class Precision:
    """`operands` lists every rounding that may happen; their errors add up."""

    operands: tuple[str, ...] = ("f32",)
    accumulate: str = "f32"
    activation_block: int = SUPERBLOCK  # the most activations that share one int8 scale
    compute: str = "f32"  # the dtype to which intermediate values, and the result, may be rounded
    fast_math: bool = False
    declines: tuple[str, ...] = ()  # the op's conventions that the kernel does not follow
    thorough: bool = False  # an estimated tolerance gets more reruns
    activation_peak: float = 0.0  # the largest that shares an FP8 scale, if x holds only some of them

    @property
    def narrow_floats(self) -> tuple[str, ...]:
        return tuple(kind for kind in self.operands if kind in FLOAT_OPERANDS and kind != "f32")

    @property
    def quantises(self) -> bool:
        return "int8" in self.operands or "q8_1" in self.operands

    @property
    def uses_float16(self) -> bool:
        return "f16" in (*self.operands, self.accumulate)

    @property
    def intermediate_error(self) -> float:
        """The relative error of holding one intermediate value in the `compute` type."""
        return 0.0 if self.compute == "f32" else ULP[self.compute] / 2

    @property
    def ulp(self) -> float:
        """The relative error of one arithmetic operation."""
        return ULP[self.accumulate]

    @property
    def smallest(self) -> float:
        """The absolute error of one operation whose result underflows."""
        return FLOAT16_MIN if self.accumulate == "f16" else FLOAT32_MIN_NORMAL

    def __str__(self) -> str:
        parts = [f"{' and '.join(self.operands)} operands", f"{self.accumulate} accumulation"]
        if self.compute != "f32":
            parts.append(f"{self.compute} intermediates")
        if self.fast_math:
            parts.append("fast math")
        return ", ".join(parts)


@dataclass(frozen=True)
class Operand:
    """Float64 values, and the range `centre ± radius` in which a kernel may hold them.

    An infinite radius marks a value that the precision cannot hold.
    """

    exact: Array
    centre: Array
    radius: Array

    @property
    def error(self) -> Array:
        return np.asarray(np.abs(self.centre - self.exact) + self.radius)


@dataclass(frozen=True)
class Weights(Operand):
    """Decoded weights, with what a bound must know of how they were packed."""

    offset: Array | None  # what a kernel may factor out: value = scale * code + offset
    magnitude: Array  # |scale * code| + |offset|; errors scale with this, since the value may cancel to zero
    mixed: bool = False  # a kernel may rotate x instead, which leaves none of it zero

    @cached_property
    def quantum(self) -> Array:
        """The largest power of two that divides each row's values and offsets."""
        quantum = row_quantum(self.exact)
        return quantum if self.offset is None else np.minimum(quantum, row_quantum(self.offset))


def float_operand(values: Array, precision: Precision) -> Operand:
    """Float32 values under the declared float roundings. Infinities stay exact."""
    exact = values.astype(np.float64)
    if not precision.narrow_floats:
        return Operand(exact, exact, np.zeros_like(exact))
    finite = np.where(np.isfinite(exact), exact, 0.0)
    below, above = np.zeros_like(exact), np.zeros_like(exact)
    for kind in precision.narrow_floats:
        if kind == "tf32":  # rounded by some libraries, truncated by the tensor cores themselves
            step = np.where(representable(finite, kind), 0.0, ULP[kind] * np.abs(finite))
            below, above = below + step, above + step
        else:
            shift = rounded(finite, kind) - finite
            below, above = below + np.maximum(-shift, 0), above + np.maximum(shift, 0)
    radius = (above + below) / 2
    return Operand(exact, exact + np.where(np.isfinite(radius), (above - below) / 2, 0.0), radius)


def activation_operand(x: Array, precision: Precision) -> Operand:
    """Under "fp8", all activations may be divided by one scale, which takes the largest to 448."""
    held = float_operand(x, precision)
    if "fp8" not in precision.operands:
        return held
    size = np.abs(held.exact)
    floor = FP8_UNDERFLOW * max(precision.activation_peak, size.max(initial=0))
    error = np.minimum(size, np.maximum(FP8_ROUNDING * size, floor)) + 4 * FLOAT32_ULP * size
    return Operand(held.exact, held.centre, held.radius + error)


def weight_operand(fmt: Format, packed: Array, precision: Precision) -> Weights:
    """Weights as decoded in the declared precision. Float32's own roundings are left to the op."""
    return _weights(fmt, packed.tobytes(), packed.shape, Precision(precision.narrow_floats))


# Kernels of several precisions take the same weights in a row, and decoding is half of a reference's time.
@lru_cache(maxsize=1)
def _decoded(fmt: Format, content: bytes, shape: tuple[int, ...]) -> tuple[Array, Array | None]:
    packed = np.frombuffer(content, np.uint8).reshape(shape)
    return fmt.decode(packed.copy()), fmt.offsets(packed)


@lru_cache(maxsize=2)
def _weights(fmt: Format, content: bytes, shape: tuple[int, ...], precision: Precision) -> Weights:
    exact, offset = _decoded(fmt, content, shape)
    if fmt.block == 1:
        plain = float_operand(exact, precision)
        return Weights(exact, plain.centre, plain.radius, None, np.abs(exact))
    if fmt.mixes > 1:
        return _mixed_weights(exact, fmt.mixes, precision)
    terms = [] if offset is None else [exact - offset, offset]
    magnitude = np.abs(exact) if offset is None else np.abs(exact - offset) + np.abs(offset)
    radius = np.zeros_like(exact)
    for kind in precision.narrow_floats:
        # If each term fits the type then so do its factors, and decoding rounds nothing. Otherwise
        # it rounds to nearest at most four times: scale, sub-scale, code and offset.
        fits = representable(exact, kind)
        for term in terms:
            fits &= representable(term, kind)
        radius += np.where(fits, 0.0, gamma(4, ULP[kind] if kind == "tf32" else ULP[kind] / 2) * magnitude)
        if kind == "f16":
            # A sub-block's scale may be subnormal where the value is not; a code then multiplies its error.
            subnormal_scale = (magnitude > 0) & (magnitude < MAX_CODE * FLOAT16_MIN_NORMAL)
            radius[subnormal_scale] += MAX_CODE * FLOAT16_MIN / 2
            radius[magnitude > FLOAT16_MAX] = np.inf
    return Weights(exact, exact, radius, offset, magnitude)


def _mixed_weights(exact: Array, mixes: int, precision: Precision) -> Weights:
    """Behind an orthonormal rotation, the terms of a value add up to at most its group's length."""
    magnitude = np.linalg.norm(exact.reshape(len(exact), -1, mixes), axis=2).repeat(mixes, axis=1)
    # Float32 sums them in any order. Narrow types are assumed to use butterflies, as fast transforms do.
    relative = gamma(mixes, FLOAT32_ULP) + sum(
        gamma(4 + np.log2(mixes), ULP[k] / 2) for k in precision.narrow_floats
    )
    radius = relative * magnitude
    if "f16" in precision.operands:
        radius[magnitude > 0] += mixes * FLOAT16_MIN
        radius[magnitude > FLOAT16_MAX] = np.inf
    return Weights(exact, exact, radius, None, magnitude, mixed=True)


@dataclass(frozen=True)
class Quantised:
    """The error of int8 activations, (batch, cols)."""

    error: Array
    lossless: Array  # (batch,): codes times a power-of-two scale give the row back unchanged
    sum_error: Array  # of each run's sum, kept in float16 for the weights' offset; (batch, runs)


def quantised_operand(x: Array, precision: Precision) -> Quantised:
    """Quantise to codes of at most 127 with a float16 scale, in blocks of any multiple of 32."""
    batch, cols = x.shape
    runs_per_block = -(-min(precision.activation_block, cols) // INT8_RUN)
    padded = np.zeros((batch, cols + -cols % (runs_per_block * INT8_RUN)))
    padded[:, :cols] = x
    runs = padded.reshape(batch, -1, runs_per_block, INT8_RUN)
    magnitude = np.abs(runs)
    run_peak = magnitude.max(axis=3, keepdims=True)
    peak = run_peak.max(axis=2, keepdims=True)
    step = peak / 127
    codes = magnitude / np.where(step == 0, 1.0, step)

    # Values on the grid keep their code whatever the block size, provided that all runs share a peak.
    one_grid = ((run_peak == peak) | (run_peak == 0)).all(axis=2, keepdims=True)
    on_grid = one_grid & (np.abs(codes - np.rint(codes)) < 1e-9)
    exact_scale = one_grid & representable(step, "f16")
    # Division may be 2.5 units off, both for the scale and for the code; that can tip a tie.
    scale_error = np.where(exact_scale, 0.0, ULP["f16"] / 2) + 6 * FLOAT32_ULP
    error = np.where(on_grid, 0.0, np.minimum(magnitude, step / 2))
    error += (magnitude + error) * scale_error
    subnormal_scale = ~exact_scale & (magnitude > 0) & (run_peak < 127 * FLOAT16_MIN_NORMAL)
    error += np.where(subnormal_scale, 127 * FLOAT16_MIN / 2, 0.0)
    error[np.broadcast_to(step > FLOAT16_MAX, error.shape)] = np.inf

    unchanged = (on_grid & exact_scale).all(axis=3)
    sums = runs.sum(axis=3)
    largest_sum = np.abs(sums) + error.sum(axis=3)
    sum_error = ULP["f16"] / 2 * largest_sum + np.where(largest_sum > 0, FLOAT16_MIN / 2, 0.0)
    sum_error[unchanged & representable(sums, "f16")] = 0.0
    if "q8_1" in precision.operands:  # that format cannot hold a larger sum; for int8 it is an overflow
        sum_error[largest_sum > FLOAT16_MAX] = np.inf
    return Quantised(
        error.reshape(batch, -1)[:, :cols],
        unchanged.all(axis=(1, 2)),
        sum_error.reshape(batch, -1)[:, : -(-cols // INT8_RUN)],
    )
