"""Cases for quantising activations to Q8_0."""

from collections.abc import Iterator

from gate.engine.ops.base import PAST_GRID_LIMIT, Edge, Op, Tensor, in_other_layouts, sweep
from gate.engine.ops.matmul import COLS, ROW_EDGES, ROWS, activations, col_edges
from gate.reference import matmul as reference
from gate.reference.formats import Format

PROFILES = ("ordinary", "exact", "one_hot", "one_sign", "outliers", "large", "huge", "tiny", "zero_blocks")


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
    accepts=lambda case, fmt, arrays, precision: reference.quantize(arrays["x"]),
)
