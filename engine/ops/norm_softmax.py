"""Cases for softmax and rms_norm."""

import numpy as np

from gate.engine.case import Case
from gate.engine.ops.base import PERIOD, BenchmarkShapes, Dim, Inputs, Op, Tensor
from gate.engine.ops.distributions import by_row, marked_columns, masked_rows, random_values
from gate.engine.ops.edges import matrix_edges
from gate.reference.block_formats import Format
from gate.reference.ops import norm_softmax

MATRIX_DIMS = (Dim("rows", 80, period=PERIOD), Dim("cols", 5000))
MATRIX = Tensor(("rows", "cols"))
MATRIX_BENCHMARKS = BenchmarkShapes(
    gpu=[{"rows": 512, "cols": 4096}, {"rows": 4096, "cols": 14336}], cpu={"rows": 256, "cols": 1024}
)

# In "heavy", one column holds about half of its row's sum, so that dropping it shows in a long row.
SOFTMAX_VALUES = ("ordinary", "heavy", "sparse", "spike", "rising", "large", "very_negative", "masked")
NORM_VALUES = ("ordinary", "heavy", "outliers", "large", "huge", "tiny", "zero_blocks")


def _fill_softmax(case: Case, fmt: Format, rng: np.random.Generator) -> Inputs:
    rows, cols = case.rows, case.cols
    x = 2 * rng.standard_normal((rows, cols))
    marked = marked_columns(rows, cols, rng)
    if case.profile == "heavy":
        x = np.where(marked, np.log(np.exp(x).sum(axis=1, keepdims=True)), x)
    elif case.profile == "sparse":
        x = np.where(marked | (rng.random(x.shape) < 3 / cols), x, -np.inf)
    elif case.profile == "spike":  # overflows unless the row's maximum is found
        x += 200 * marked
    elif case.profile == "rising":  # an online softmax must rescale all the way
        x = np.sort(4 * x, axis=1)
    elif case.profile == "large":
        x += by_row((100, 1000, 12), rows, rng)
    elif case.profile == "very_negative":  # below the finite sentinels that kernels use for a mask
        x += by_row((-6e4, -200, -2e4, -1e5), rows, rng)
    elif case.profile == "masked":
        column, cut = np.arange(cols), rng.integers(0, cols, (rows, 1))
        style = by_row((0, 1, 2, 3), rows, rng)
        masks = [column > cut, column < cut, rng.random(x.shape) < 0.5]
        x[np.select([style == 0, style == 1, style == 2], masks, True)] = -np.inf
    return {"x": x.astype(np.float32)}


def _fill_rms_norm(case: Case, fmt: Format, rng: np.random.Generator) -> Inputs:
    x = random_values(case.profile, case.rows, case.cols, rng)
    if case.profile == "heavy":
        x[marked_columns(case.rows, case.cols, rng)] = np.sqrt(case.cols)
    return {"x": x, "weight": (1 + rng.standard_normal(case.cols) / 2).astype(np.float32)}


SOFTMAX = Op(
    name="softmax",
    dims=MATRIX_DIMS,
    inputs={"x": MATRIX},
    outputs={"out": MATRIX},
    distributions=SOFTMAX_VALUES,
    tight_distribution="sparse",
    edges=lambda fmt, full: matrix_edges(SOFTMAX_VALUES, "heavy", full=full),
    fill=_fill_softmax,
    accepts=lambda case, fmt, arrays, precision: norm_softmax.softmax(arrays["x"], precision),
    benchmarks=MATRIX_BENCHMARKS,
    conventions={"masked_rows": lambda inputs: masked_rows(inputs["x"])},
    aliases=("soft_?max",),
)

RMS_NORM = Op(
    name="rms_norm",
    dims=MATRIX_DIMS,
    params={"eps": (1e-5, 1e-6, 1e-2)},
    inputs={"x": MATRIX, "weight": Tensor(("cols",))},
    outputs={"out": MATRIX},
    distributions=NORM_VALUES,
    edges=lambda fmt, full: matrix_edges(NORM_VALUES, "heavy", full=full),
    fill=_fill_rms_norm,
    accepts=lambda case, fmt, a, precision: norm_softmax.rms_norm(a["x"], a["weight"], case.eps, precision),
    benchmarks=MATRIX_BENCHMARKS,
    aliases=("rms_?norm",),
)
