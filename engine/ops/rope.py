"""Cases for rotary position embedding."""

from collections.abc import Iterator

import numpy as np

from gate.engine.case import Case
from gate.engine.ops.base import PERIOD, BenchmarkShapes, Dim, Edge, Inputs, Op, Tensor
from gate.engine.ops.distributions import random_values
from gate.engine.ops.edges import PAST_GRID_LIMIT, around_powers_of_two, in_other_layouts, sweep
from gate.reference.block_formats import Format
from gate.reference.floats import Interval
from gate.reference.ops import rope as reference
from gate.reference.precision import Precision

# distribution: (values, the largest position). Past 2048 a position no longer fits float16.
DISTRIBUTIONS = {
    "ordinary": ("ordinary", 64),
    "in_order": ("ordinary", 512),
    "far": ("ordinary", 131_072),
    "outliers": ("outliers", 4096),
    "huge": ("huge", 64),
    "tiny": ("tiny", 64),
}
HEADS = Tensor(("batch", "heads", "cols"))


def _fill(case: Case, fmt: Format, rng: np.random.Generator) -> Inputs:
    values, farthest = DISTRIBUTIONS[case.profile]
    x = random_values(values, case.batch * case.heads, case.cols, rng).reshape(case.batch, case.heads, -1)
    positions = np.arange(case.batch) if case.profile == "in_order" else rng.integers(1, farthest, case.batch)
    return {"x": x, "positions": positions.astype(np.int32)}


def _accepts(case: Case, fmt: Format, arrays: Inputs, precision: Precision) -> Interval:
    rotated = int(case.cols * case.rotary)
    return reference.rope(
        arrays["x"], arrays["positions"], precision, base=case.base, rotated=rotated, pairs=case.pairs
    )


def _edges(fmt: Format, full: bool) -> Iterator[Edge]:
    widths = (4, 8, 12, 32, 40, 64, 72, 80, 96, 112, 128, 132, 192, 256, 260, 512, 576)
    yield from sweep("ordinary", (1, 2, 3), (1, 2, 3, 4, 8), widths * 2)
    yield from sweep("ordinary", [4, 5, *around_powers_of_two(8, 256)], (1, 2), (64, 8, 128))
    yield from sweep("ordinary", (1, 2), [5, 7, 40, *around_powers_of_two(8, 64)], (128, 4))
    for distribution in DISTRIBUTIONS:
        yield from sweep(distribution, (1, 9, 33, 2), (2, 4), (128, 64, 80))
    yield from in_other_layouts("ordinary", (1, 1, 4), (2, 1, 8), (1, 2, 8), (5, 3, 128))
    yield Edge((33, 32, 128), "ordinary", repeats=4)
    yield Edge((PAST_GRID_LIMIT, 1, 4), "ordinary")


ROPE = Op(
    name="rope",
    dims=(Dim("batch", 72, period=PERIOD), Dim("heads", 40), Dim("cols", 256, step=4)),
    params={
        "pairs": ("adjacent", "halves"),
        "base": (10_000.0, 500_000.0, 1_000_000.0),
        "rotary": (1.0, 0.5),
    },
    inputs={"x": HEADS, "positions": Tensor(("batch",), "i32")},
    outputs={"out": HEADS},
    distributions=tuple(DISTRIBUTIONS),
    edges=_edges,
    fill=_fill,
    accepts=_accepts,
    benchmarks=BenchmarkShapes(gpu=[{"heads": 32, "cols": 128}], cpu={"heads": 8, "cols": 128}),
    aliases=("rope",),
)
