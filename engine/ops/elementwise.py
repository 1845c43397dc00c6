"""Cases for convert, gelu, silu and quantize."""

from collections.abc import Callable, Iterator

import numpy as np

from gate.engine.case import Case
from gate.engine.ops.base import BenchmarkShapes, Dim, Edge, Inputs, Op, Tensor
from gate.engine.ops.distributions import random_values, rounding_probes, signs
from gate.engine.ops.edges import PAST_GRID_LIMIT, around_powers_of_two, in_other_layouts, matrix_edges, sweep
from gate.engine.ops.matmul import COLS, ROW_EDGES, ROWS, activations, col_edges
from gate.engine.ops.norm_softmax import MATRIX, MATRIX_BENCHMARKS, MATRIX_DIMS
from gate.reference.block_formats import Format
from gate.reference.floats import FLOAT32_MAX, Array, Interval, truncated
from gate.reference.ops import elementwise as reference
from gate.reference.ops.matmul import quantize
from gate.reference.precision import Precision

CONVERT_VALUES = ("ties", "ordinary", "subnormal", "overflow", "any_exponent", "special")
ACTIVATION_VALUES = ("ordinary", "wide", "saturated", "tiny", "zero_blocks")
_EXTREMES = ("outliers", "large", "huge", "tiny", "zero_blocks")
QUANTIZE_VALUES = ("ordinary", "exact", "one_hot", "one_sign", *_EXTREMES)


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
    for distribution in CONVERT_VALUES:
        yield from sweep(distribution, (7, 64, 4099))
    for size in (1, 8, 257):
        yield Edge((size,), "ties", "offset")
    yield Edge((PAST_GRID_LIMIT,), "any_exponent", repeats=4)
    yield Edge((PAST_GRID_LIMIT * (1024 if full else 64),), "any_exponent")


def _truncated_input(fmt: Format, narrow: str) -> Iterator[Callable[[Inputs], Interval]]:
    if narrow == fmt.name.lower():
        yield lambda inputs: Interval.exactly(truncated(inputs["x"], narrow))


def _fill_activation(case: Case, fmt: Format, rng: np.random.Generator) -> Inputs:
    shape = (case.rows, case.cols)
    if case.profile == "wide":
        x = rng.uniform(-20, 20, shape)
    elif case.profile == "saturated":  # exp overflows here, and a naive tanh gives inf / inf
        x = 10 ** rng.uniform(1, 4, shape) * signs(shape, rng)
    else:
        x = 2 * random_values(case.profile, *shape, rng)
    return {"x": x.astype(np.float32)}


def _activation(name: str, accepts: Callable[[Array, Precision], Interval], *aliases: str) -> Op:
    return Op(
        name=name,
        dims=MATRIX_DIMS,
        inputs={"x": MATRIX},
        outputs={"out": MATRIX},
        distributions=ACTIVATION_VALUES,
        edges=lambda fmt, full: matrix_edges(ACTIVATION_VALUES, "ordinary", full=full),
        fill=_fill_activation,
        accepts=lambda case, fmt, arrays, precision: accepts(arrays["x"], precision),
        benchmarks=MATRIX_BENCHMARKS,
        aliases=(name, *aliases),
        elementwise=True,
    )


CONVERT = Op(
    name="convert",
    dims=(Dim("cols", 20_000, period=8191),),
    inputs={"x": Tensor(("cols",))},
    outputs={"out": Tensor(("cols",), "typed")},
    types=("F16", "BF16"),
    distributions=CONVERT_VALUES,
    edges=_convert_edges,
    fill=_fill_convert,
    accepts=lambda case, fmt, arrays, precision: reference.convert(arrays["x"], fmt.name),
    benchmarks=BenchmarkShapes(gpu=[{"cols": 512 * 4096}], cpu={"cols": 256 * 1024}),
    truncations=_truncated_input,
    aliases=("convert",),
    elementwise=True,
)
GELU = _activation("gelu", reference.gelu)
SILU = _activation("silu", reference.silu, "swish")


def _quantize_edges(fmt: Format, full: bool) -> Iterator[Edge]:
    yield from sweep("ordinary", (1, 2, 3), col_edges(fmt))
    yield from sweep("ordinary", ROW_EDGES, (32, 256, 96))
    for distribution in QUANTIZE_VALUES:
        yield from sweep(distribution, (1, 8, 5), (32, 256, 320))
    yield from in_other_layouts("ordinary", (1, 32), (2, 32), (9, 320))
    yield Edge((64, 4096), "ordinary", repeats=4)
    yield Edge((PAST_GRID_LIMIT, 32), "ordinary")


QUANTIZE = Op(
    name="quantize",
    dims=(ROWS, COLS),
    inputs={"x": MATRIX},
    outputs={"out": Tensor(("rows", "cols"), "packed")},
    types=("Q8_0",),
    operands=("f32",),
    distributions=QUANTIZE_VALUES,
    edges=_quantize_edges,
    fill=lambda case, fmt, rng: {"x": activations(case.profile, case.rows, case.cols, rng)},
    accepts=lambda case, fmt, arrays, precision: quantize(arrays["x"]),
    benchmarks=MATRIX_BENCHMARKS,
    aliases=("quant(i[sz]e)?",),
)
