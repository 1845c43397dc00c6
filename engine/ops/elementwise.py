"""Cases for convert, gelu and silu.

Cases for quantising activations to Q8_0.
"""

from collections.abc import Callable, Iterator

import numpy as np

from gate.engine.case import Case
from gate.engine.ops.base import (
    PAST_GRID_LIMIT,
    Dim,
    Edge,
    Inputs,
    Op,
    Tensor,
    around_powers_of_two,
    in_other_layouts,
    matrix_edges,
    sweep,
)
from gate.engine.ops.distributions import random_values, rounding_probes, signs
from gate.engine.ops.matmul import COLS, ROW_EDGES, ROWS, activations, col_edges
from gate.engine.ops.norm_softmax import MATRIX, MATRIX_DIMS
from gate.reference.block_formats import Format
from gate.reference.floats import FLOAT32_MAX, Array, Interval
from gate.reference.ops import elementwise as reference
from gate.reference.ops.matmul import quantize
from gate.reference.precision import Precision

CONVERT_PROFILES = ("ties", "ordinary", "subnormal", "overflow", "any_exponent", "special")
ACTIVATION_PROFILES = ("ordinary", "wide", "saturated", "tiny", "zero_blocks")


PROFILES = ("ordinary", "exact", "one_hot", "one_sign", "outliers", "large", "huge", "tiny", "zero_blocks")


def _fill_convert(case: Case, fmt: Format, rng: np.random.Generator) -> Inputs:
    shape = (case.cols,)
    digits, lowest, highest = (10, -14, 15) if fmt.name == "F16" else (7, -126, 127)
    x = rng.standard_normal(shape)
    if case.profile == "ties":
        x = rounding_probes(shape, digits, rng)
        x[0] = 1 + 0.75 * 2.0**-digits
    elif case.profile == "subnormal":  # in quarters of the smallest step, so ties included
        quarters = np.floor(2.0 ** rng.uniform(0, digits + 3, shape))
        x = quarters * 2.0 ** (lowest - digits - 2) * signs(shape, rng)
    elif case.profile == "overflow":  # both sides of the largest finite value, and of the tie above it
        quarters = rng.choice([-8, -5, -4, -3, -2, -1, 0, 700], shape)
        x = np.minimum((2 + quarters * 2.0 ** (-digits - 2)) * 2.0**highest, FLOAT32_MAX) * signs(shape, rng)
    elif case.profile == "any_exponent":
        exponents = rng.integers(max(lowest - 16, -126), min(highest + 4, 127), shape)
        x = rounding_probes(shape, digits, rng) * 2.0**exponents
    elif case.profile == "special":
        x = rng.choice([0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, 2 - 2.0**-20], shape)
    return {"x": x.astype(np.float32)}


def _convert_edges(fmt: Format, full: bool) -> Iterator[Edge]:
    yield from sweep("ties", [*range(1, 10), *around_powers_of_two(16, 4096)])
    for profile in CONVERT_PROFILES:
        yield from sweep(profile, (7, 64, 4099))
    for size in (1, 8, 257):
        yield Edge((size,), "ties", "offset")
    yield Edge((PAST_GRID_LIMIT,), "any_exponent", repeats=4)
    yield Edge((PAST_GRID_LIMIT * (1024 if full else 64),), "any_exponent")


def _fill_activation(case: Case, fmt: Format, rng: np.random.Generator) -> Inputs:
    shape = (case.rows, case.cols)
    if case.profile == "wide":
        x = rng.uniform(-20, 20, shape)
    elif case.profile == "saturated":  # exp overflows here, and a naive tanh gives inf / inf
        x = 10 ** rng.uniform(1, 4, shape) * signs(shape, rng)
    else:
        x = 2 * random_values(case.profile, *shape, rng)
    return {"x": x.astype(np.float32)}


def _activation(name: str, accepts: Callable[[Array, Precision], Interval]) -> Op:
    return Op(
        name=name,
        dims=MATRIX_DIMS,
        inputs={"x": MATRIX},
        out=MATRIX,
        profiles=ACTIVATION_PROFILES,
        edges=lambda fmt, full: matrix_edges(ACTIVATION_PROFILES, "ordinary", full=full),
        fill=_fill_activation,
        accepts=lambda case, fmt, arrays, precision: accepts(arrays["x"], precision),
    )


CONVERT = Op(
    name="convert",
    dims=(Dim("cols", 20_000, period=8191),),
    inputs={"x": Tensor(("cols",))},
    out=Tensor(("cols",), "typed"),
    types=("F16", "BF16"),
    profiles=CONVERT_PROFILES,
    edges=_convert_edges,
    fill=_fill_convert,
    accepts=lambda case, fmt, arrays, precision: reference.convert(arrays["x"], fmt.name),
)
GELU = _activation("gelu", reference.gelu)
SILU = _activation("silu", reference.silu)


def _edges(fmt: Format, full: bool) -> Iterator[Edge]:
    yield from sweep("ordinary", (1, 2, 3), col_edges(fmt))
    yield from sweep("ordinary", ROW_EDGES, (32, 256, 96))
    for profile in PROFILES:
        yield from sweep(profile, (1, 8, 5), (32, 256, 320))
    yield from in_other_layouts("ordinary", (1, 32), (2, 32), (9, 320))
    yield Edge((64, 4096), "ordinary", repeats=4)
    yield Edge((PAST_GRID_LIMIT, 32), "ordinary")


QUANTIZE = Op(
    name="quantize",
    dims=(ROWS, COLS),
    inputs={"x": Tensor(("rows", "cols"))},
    out=Tensor(("rows", "cols"), "packed"),
    types=("Q8_0",),
    operands=("f32",),
    profiles=PROFILES,
    edges=_edges,
    fill=lambda case, fmt, rng: {"x": activations(case.profile, case.rows, case.cols, rng)},
    accepts=lambda case, fmt, arrays, precision: quantize(arrays["x"]),
)
