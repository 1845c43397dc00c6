"""Cases for dequantize and matmul."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import cast, get_args

import numpy as np

from gate.engine.case import NAN_VALUES, Case
from gate.engine.ops.base import PERIOD, BenchmarkShapes, Dim, Edge, Inputs, Op, Tensor
from gate.engine.ops.distributions import marked_columns, random_values, rounding_probes, signs
from gate.engine.ops.edges import (
    PAST_GRID_LIMIT,
    PAST_INDEX_LIMIT,
    PAST_INT16,
    around_powers_of_two,
    in_other_layouts,
    sweep,
)
from gate.engine.text import counted
from gate.reference.block_formats import SUPERBLOCK, Format, WeightDistribution, gguf_format, random_weights
from gate.reference.floats import Array, Interval, rounded, truncated
from gate.reference.ops import matmul as reference
from gate.reference.precision import INT8_RUN, PRODUCT_OPERANDS, Precision

Conversion = Callable[[Array, str], Array]

ROWS = Dim("rows", 160, period=PERIOD)
COLS = Dim("cols", 9 * SUPERBLOCK, packed=True)
ROW_EDGES = [*range(1, 7), *around_powers_of_two(8, 256), 1025]
BATCH_EDGES = [*range(1, 7), *around_powers_of_two(8, 128), 12, 24, 48, 257, 512, 1056]
MODEL_SHAPES = [(4096, 4096), (14336, 4096), (4096, 14336), (11008, 4096), (2880, 2880)]
TILES = (4, 8, 16, 32, 64, 128, 256, 512, 1024)  # widths at which a kernel may drop the rest of a row
_GPU_SHAPES = [{"rows": rows, "cols": cols} for rows, cols in MODEL_SHAPES]
_CPU_SHAPE = {"rows": 256, "cols": 1024}

# distribution: (weights, activations)
DISTRIBUTIONS: dict[str, tuple[WeightDistribution, str]] = {
    "exact": ("exact", "exact"),
    "ordinary": ("ordinary", "ordinary"),
    "sparse": ("exact", "sparse"),
    "banded": ("banded", "signs"),
    "one_hot": ("ordinary", "one_hot"),
    "ties": ("exact", "ties"),
    "outliers": ("outliers", "outliers"),
    "large": ("ordinary", "large"),
    "large_products": ("large", "hundreds"),
    "huge": ("ordinary", "huge"),
    "tiny": ("ordinary", "tiny"),
    "zero_blocks": ("zero_blocks", "zero_blocks"),
    "subnormal": ("subnormal", "sparse"),
    "extreme_codes": ("extreme_codes", "one_sign"),
}


def col_edges(fmt: Format) -> list[int]:
    """Each tail of a superblock (or of eight, for superblock types), and real model widths."""
    blocks = [*range(1, 11), 15, 16, 17, 31, 32, 33]
    widths = [640, 768, 1040, 2048, 2080, 2880, 4096, 4128, 5120, 11008, 14336]
    if fmt.block == 1:
        widths += [*range(1, 10), 48, *around_powers_of_two(16, 256), 1025, 4097]
    unit = max(fmt.block, INT8_RUN)
    return sorted({-(-cols // fmt.block) * fmt.block for cols in [*(unit * n for n in blocks), *widths]})


def short_cols(fmt: Format) -> tuple[int, ...]:
    """A few short rows, whole and partial, to pair with the edges of other dimensions."""
    return (256, 512, 256) if fmt.block >= SUPERBLOCK else (256, 96, 320 if fmt.block > 1 else 37)


def activations(distribution: str, batch: int, cols: int, rng: np.random.Generator) -> Array:
    shape = (batch, cols)
    values: Array
    if distribution == "exact":
        # Integers over 128 with one 127 in each run pass unchanged through int8, float16 and bfloat16.
        codes = rng.integers(1, 16, shape)
        starts = np.arange(0, cols, INT8_RUN)
        peaks = np.minimum(starts + rng.integers(0, INT8_RUN, (batch, len(starts))), cols - 1)
        np.put_along_axis(codes, peaks, 127, axis=1)
        values = codes * signs(shape, rng) / 128
    elif distribution == "sparse":
        chosen = rng.random(shape) < 4 / cols
        chosen[:, -1] = True
        values = chosen * signs(shape, rng)
    elif distribution == "signs":
        values = signs(shape, rng)
    elif distribution == "one_sign":
        values = signs((batch, 1), rng) * np.full(shape, 127 / 128)
    elif distribution == "one_hot":
        values = marked_columns(batch, cols, rng)
    elif distribution == "ties":
        marked = marked_columns(batch, cols, rng)
        values = marked * rounding_probes(shape, rng.choice([10, 7], (batch, 1)), rng)
    elif distribution == "hundreds":
        values = rng.uniform(256, 512, shape)
    else:
        return random_values(distribution, batch, cols, rng)
    return np.asarray(values, dtype=np.float32)


def _fill_matmul(case: Case, fmt: Format, rng: np.random.Generator) -> Inputs:
    weights, tokens = DISTRIBUTIONS[case.profile]
    w = random_weights(fmt, case.rows, case.cols, weights, rng)
    return {"w": w, "x": activations(tokens, case.batch, case.cols, rng)}


def _matmul_edges(fmt: Format, full: bool) -> Iterator[Edge]:
    short = short_cols(fmt)
    unit = max(fmt.block, INT8_RUN)
    yield from sweep("exact", (2, 3, 5, 4), col_edges(fmt), (1, 2, 3))
    yield from sweep("exact", ROW_EDGES, short, (1, 9, 2, 33))
    yield from sweep("exact", (3, 16, 17, 8), short, BATCH_EDGES)
    for distribution in DISTRIBUTIONS:  # kernels take different paths for one token, a few, and many
        yield from sweep(distribution, (8, 5, 17), (256, short[2], 256), (1, 8, 33))
    for batch in (1, 2, 16):  # enough probes to catch a rounding mode on the paths for few tokens
        yield from sweep("ties", (2,), (unit,) * (8 // min(batch, 8)), (batch,))
    yield from in_other_layouts("exact", (1, unit, 1), (2, unit, 2), (9, short[2], 3), (33, 512, 17))
    for batch in (1, 9):  # together these rows cover each column of a long row
        yield Edge((4128 // unit + 1, 4128, batch), "banded")
    yield Edge((256, 1024, 1), "exact", repeats=8)
    yield Edge((64, 1024, 8), "ordinary", repeats=4)
    yield Edge((128, 512, 128), "exact", repeats=4)
    yield Edge((50, 1040, 65), "exact")
    yield Edge((1024, 4096, 1), "exact")
    yield Edge((PAST_GRID_LIMIT, fmt.block, 1), "exact")
    yield Edge((1, fmt.block, PAST_GRID_LIMIT if full or fmt.block < SUPERBLOCK else 4099), "exact")
    yield Edge((257, 96, 257), "exact")  # more than one tile each way, for tiles of up to 256
    yield Edge((17, PAST_INT16, 17), "exact")  # a long sum, on the path for whole tiles
    yield Edge((16, 256, 1), "exact")  # one token, and then a prompt on the same weights
    yield Edge((16, 256, 33), "exact", same_values=True)
    yield Edge((16, 512, 33), NAN_VALUES)
    yield Edge((9, short[1], 9), "exact")
    if full:
        yield Edge((PAST_GRID_LIMIT, 256, 17), "exact")
        yield Edge((17, 256, PAST_GRID_LIMIT), "exact")
        yield Edge((8209, 8448, 1), "exact")  # a resident block takes further rows, and x outgrows its stage
        for rows, cols in MODEL_SHAPES:
            yield from sweep("exact", (rows,), (cols,), (1, 8))
        yield Edge((4096, 4096, 64), "exact", repeats=4)
        yield Edge((14336 // unit, 14336, 2), "banded")
        yield Edge((4 * PAST_GRID_LIMIT, fmt.block, 2), "exact", "strided")
        yield Edge((PAST_INDEX_LIMIT // 4096, 4096, 1), "sparse")


def _dequantize_edges(fmt: Format, full: bool) -> Iterator[Edge]:
    short = short_cols(fmt)
    yield from sweep("ordinary", (1, 2, 3), col_edges(fmt))
    yield from sweep("ordinary", ROW_EDGES, short)
    for distribution in get_args(WeightDistribution):
        yield from sweep(distribution, (16, 5), (256, short[2]))
    yield from in_other_layouts("ordinary", (1, fmt.block), (2, fmt.block), (9, short[2]))
    yield Edge((64, 4096), "ordinary", repeats=4)
    yield Edge((PAST_GRID_LIMIT, fmt.block), "ordinary", "strided")
    if full:
        yield Edge((4096, 4096), "ordinary")
        yield Edge((PAST_GRID_LIMIT, fmt.block), "ordinary")
        yield Edge((PAST_INDEX_LIMIT // 4096, 4096), "zero_blocks")


def _truncated_products(fmt: Format, narrow: str) -> list[Callable[[Inputs], Interval]]:
    """One operand or both are converted toward zero. The other is exact, or rounded to nearest."""

    def exact(values: Array, narrow: str) -> Array:
        return values

    def predict(on_w: Conversion, on_x: Conversion, inputs: Inputs) -> Interval:
        w = on_w(fmt.decode(inputs["w"]), narrow).astype(np.float32).view(np.uint8)
        x = on_x(inputs["x"], narrow).astype(np.float32)
        return reference.matmul(gguf_format("F32"), w, x, Precision())

    pairs = product((truncated, exact, rounded), repeat=2)
    return [partial(predict, on_w, on_x) for on_w, on_x in pairs if truncated in (on_w, on_x)]


def _truncated_weights(fmt: Format, narrow: str) -> Iterator[Callable[[Inputs], Interval]]:
    yield lambda inputs: Interval.exactly(truncated(fmt.decode(inputs["w"]), narrow))


def _dropped_tails(case: Case) -> Iterator[tuple[str, Callable[[Inputs], Inputs]]]:
    def without_tail(tile: int, inputs: Inputs) -> Inputs:
        cols = inputs["x"].shape[1]
        return inputs | {"x": inputs["x"] * (np.arange(cols) < cols // tile * tile)}

    for tile in TILES:
        if case.cols > tile and case.cols % tile:
            dropped = counted(case.cols % tile, "column")
            yield f"the product without its last {dropped}", partial(without_tail, tile)


MATMUL = Op(
    name="matmul",
    dims=(ROWS, COLS, Dim("batch", 72, period=PERIOD)),
    inputs={"w": Tensor(("rows", "cols"), "packed"), "x": Tensor(("batch", "cols"))},
    outputs={"out": Tensor(("batch", "rows"))},
    types=(),
    operands=PRODUCT_OPERANDS,
    distributions=tuple(DISTRIBUTIONS),
    tight_distribution="sparse",
    edges=_matmul_edges,
    fill=_fill_matmul,
    accepts=lambda case, fmt, arrays, precision: reference.matmul(fmt, arrays["w"], arrays["x"], precision),
    benchmarks=BenchmarkShapes(gpu=_GPU_SHAPES, cpu=_CPU_SHAPE),
    truncations=_truncated_products,
    input_mistakes=_dropped_tails,
    aliases=("mat_?mul", "mul_?mat", "(mul_?)?mat_?vec", "mul_?mmq?", "[hs]?gem[mv]", "mmvq?", "mmq"),
    single_token_aliases=("vec", "gemv", "mmv"),
)

DEQUANTIZE = Op(
    name="dequantize",
    dims=(ROWS, COLS),
    inputs={"w": Tensor(("rows", "cols"), "packed")},
    outputs={"out": Tensor(("rows", "cols"))},
    types=(),
    distributions=get_args(WeightDistribution),
    edges=_dequantize_edges,
    fill=lambda case, fmt, rng: {
        "w": random_weights(fmt, case.rows, case.cols, cast(WeightDistribution, case.profile), rng)
    },
    accepts=lambda case, fmt, arrays, precision: reference.dequantize(fmt, arrays["w"], precision),
    benchmarks=BenchmarkShapes(gpu=_GPU_SHAPES[:2], cpu=_CPU_SHAPE),
    truncations=_truncated_weights,
    aliases=("dequant(i[sz]e)?",),
)
