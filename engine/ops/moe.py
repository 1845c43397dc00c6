"""Cases for the expert matmul of mixture-of-experts models."""

from collections.abc import Iterator

import numpy as np

from gate.engine.case import NAN_VALUES, Case
from gate.engine.ops import matmul
from gate.engine.ops.base import PERIOD, BenchmarkShapes, Dim, Edge, Inputs, Op, Tensor
from gate.engine.ops.edges import PAST_GRID_LIMIT, in_other_layouts, sweep
from gate.reference.block_formats import SUPERBLOCK, Format, random_weights
from gate.reference.floats import Array
from gate.reference.ops.matmul import moe
from gate.reference.precision import PRODUCT_OPERANDS

# "crowded" sends every token to the same experts, which leaves the others empty.
DISTRIBUTIONS = {
    name: matmul.DISTRIBUTIONS[name]
    for name in ("exact", "ordinary", "sparse", "ties", "outliers", "large", "huge", "zero_blocks")
}
DISTRIBUTIONS["crowded"] = DISTRIBUTIONS["exact"]


def _ids(case: Case, rng: np.random.Generator) -> Array:
    preference = rng.random((1 if case.profile == "crowded" else case.batch, case.experts))
    preference[0, -1] = -1  # the last expert is always used
    ids = np.resize(preference.argsort(axis=1)[:, : case.used], (case.batch, case.used))
    if case.ids == "duplicated":
        ids[::2, -1] = ids[::2, 0]
    elif case.ids == "skipping":
        ids[rng.random(ids.shape) < 0.3] = -1
        ids[-1, -1] = -1
    return ids.astype(np.int32)


def _fill(case: Case, fmt: Format, rng: np.random.Generator) -> Inputs:
    weights, tokens = DISTRIBUTIONS[case.profile]
    w = random_weights(fmt, case.experts * case.rows, case.cols, weights, rng)
    x = matmul.activations(tokens, case.batch, case.cols, rng)
    return {"w": w.reshape(case.experts, case.rows, -1), "x": x, "ids": _ids(case, rng)}


def _edges(fmt: Format, full: bool) -> Iterator[Edge]:
    short = matmul.short_cols(fmt)
    widths = [cols for cols in matmul.col_edges(fmt) if cols <= 2880]
    yield from sweep("exact", (2, 3, 4), (1, 2), (2, 3, 8), widths, (1, 2, 3))
    yield from sweep("exact", (2, 4), (2, 1), [1, 7, 8, 9, 31, 32, 33, 64, 65, 129], short, (1, 9, 2))
    batches = (1, 2, 4, 7, 8, 9, 31, 32, 33, 65, 129)
    for distribution in ("exact", "crowded"):
        yield from sweep(distribution, (4, 8), (2, 4, 1), (8, 17), short, batches)
    yield from sweep("exact", (1, 7, 32, 33, 64, 128, 257), (1, 6, 8), (4,), (256,), (1, 32, 5))
    for distribution in DISTRIBUTIONS:
        yield from sweep(distribution, (4,), (2,), (8, 16), (256,), (1, 33))
    yield from in_other_layouts("exact", (2, 1, 2, 32, 2), (4, 2, 9, short[2], 3))
    yield Edge((8, 2, 64, 512, 32), "exact", repeats=4)
    yield Edge((2, 2, 8, 256, 1056), "crowded")
    yield Edge((4, 2, 16, 512, 33), NAN_VALUES)
    yield Edge((4, 2, 9, short[1], 9), "exact")
    if full or fmt.block < SUPERBLOCK:  # a superblock for each token would be 64 MiB
        yield Edge((2, 1, 1, fmt.block, PAST_GRID_LIMIT), "exact")


MOE = Op(
    name="moe",
    dims=(
        Dim("experts", 16),
        Dim("used", 8),
        Dim("rows", 72, period=PERIOD),
        Dim("cols", 1280, packed=True),
        Dim("batch", 72, period=PERIOD),
    ),
    params={"ids": ("distinct", "duplicated", "skipping")},
    opt_in=("duplicated", "skipping"),
    inputs={
        "w": Tensor(("experts", "rows", "cols"), "packed"),
        "x": Tensor(("batch", "cols")),
        "ids": Tensor(("batch", "used"), "i32"),
    },
    outputs={"out": Tensor(("batch", "used", "rows"))},
    types=(),
    operands=PRODUCT_OPERANDS,
    distributions=tuple(DISTRIBUTIONS),
    tight_distribution="sparse",
    edges=_edges,
    constrain=lambda case: case.resized(used=min(case.used, case.experts)),
    fill=_fill,
    accepts=lambda case, fmt, arrays, precision: moe(fmt, arrays["w"], arrays["x"], arrays["ids"], precision),
    benchmarks=BenchmarkShapes(
        gpu=[{"experts": 16, "used": 4, "rows": 1536, "cols": 2048}],
        cpu={"experts": 4, "used": 2, "rows": 64, "cols": 512},
        batches=(1, 8, 64),
    ),
)
