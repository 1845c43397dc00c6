"""Cases for masked grouped-query attention."""

from collections.abc import Iterator

import numpy as np

from gate.engine.case import NAN_VALUES, Case
from gate.engine.ops.base import BenchmarkShapes, Dim, Edge, Inputs, Op, Tensor
from gate.engine.ops.distributions import marked_columns, masked_rows, signs
from gate.engine.ops.edges import around_powers_of_two, in_other_layouts, sweep
from gate.reference.block_formats import Format, WeightDistribution, random_weights
from gate.reference.floats import Array
from gate.reference.ops import attention as reference
from gate.reference.precision import OPERANDS

# In "sparse" a query sees a few keys, the last among them, so that each one matters even in a long cache.
_MASKS = ("sparse", "causal", "window", "biased", "very_negative")
DISTRIBUTIONS = ("ordinary", *_MASKS, "peaked", "large_products", "zero_blocks", "tiny_query", "flat")
HEADS = Tensor(("kv_heads", "group", "batch", "cols"))
CACHE = Tensor(("kv_heads", "keys", "cols"), "packed")


def _mask(case: Case, rng: np.random.Generator) -> Array:
    shape = (case.batch, case.keys)
    behind = (case.keys - case.batch + np.arange(case.batch))[:, None] - np.arange(case.keys)
    live = np.ones(shape, bool)
    if case.profile in ("sparse", "large_products"):
        live = marked_columns(*shape, rng) | (rng.random(shape) < 2 / case.keys)
    elif case.profile in ("causal", "biased"):  # with more queries than keys, the first see none
        live = behind >= 0
    elif case.profile == "window":  # whole tiles are masked at both ends
        behind = behind - case.keys // 4
        live = (behind >= 0) & (behind < max(1, case.keys // 4))
    elif case.profile == "very_negative":  # what stands in for a masked tile's peak must not outweigh them
        live[::2, : case.keys // 2] = False
    bias = {"biased": -np.minimum(np.abs(behind), 512) / 4, "very_negative": -60_000.0}.get(case.profile, 0.0)
    return np.where(live, bias, -np.inf).astype(np.float32)


def _cache(case: Case, fmt: Format, distribution: WeightDistribution, rng: np.random.Generator) -> Array:
    rows = random_weights(fmt, case.kv_heads * case.keys, case.cols, distribution, rng)
    return rows.reshape(case.kv_heads, case.keys, -1)


def _fill(case: Case, fmt: Format, rng: np.random.Generator) -> Inputs:
    shape = (case.kv_heads, case.group, case.batch, case.cols)
    q = rng.standard_normal(shape) * (40 if case.profile == "peaked" else 3)
    cached: WeightDistribution = "zero_blocks" if case.profile == "zero_blocks" else "ordinary"
    if case.profile in ("sparse", "large_products"):
        lanes = marked_columns(q.size // case.cols, case.cols, rng).reshape(shape)
        q = lanes * signs(shape, rng) * (4096 if case.profile == "large_products" else 4)
        cached = "exact"
    elif case.profile == "tiny_query":  # an int8 query's scale has no float16 reciprocal
        q = q * 1e-3
    elif case.profile == "flat":
        q = q * 1e-2
    k = _cache(case, fmt, "large" if case.profile in ("large_products", "tiny_query") else cached, rng)
    v, mask = _cache(case, fmt, cached, rng), _mask(case, rng)
    if case.profile == "flat":  # each key has the same weight and value, so the sum grows with the cache
        v[:] = _cache(case, fmt, "common", rng)[:, :1]
    if case.unused_slots == "poison":
        unused = np.isneginf(mask).all(axis=0)
        k[:, unused] = v[:, unused] = 0xFF
    return {"q": q.astype(np.float32), "k": k, "v": v, "mask": mask}


def _edges(fmt: Format, full: bool) -> Iterator[Edge]:
    keys = [1, 2, 3, 4, 5, *around_powers_of_two(8, 512), 320, 768]
    for distribution in ("ordinary", "sparse"):
        yield from sweep(distribution, (1, 2), (1, 2, 1), (1, 2, 3, 1, 4), keys, (64, 32, 128))
    head_sizes = (8, 32, 40, 64, 72, 80, 96, 112, 128, 192, 256)
    yield from sweep("ordinary", (1, 2), (2, 1), (1, 3), (17, 64), head_sizes)
    yield from sweep("causal", (1,), (1, 2), [2, 4, 5, *around_powers_of_two(8, 64)], (1, 33, 128), (64,))
    yield from sweep("ordinary", (2, 3, 8, 2, 1), (4, 3, 4, 7, 16), (1, 2), (9, 32), (64, 128))
    for distribution in DISTRIBUTIONS:
        yield from sweep(distribution, (1, 2), (2,), (1, 9, 2), (256, 37, 1), (128, 64))
    yield from in_other_layouts("ordinary", (1, 1, 2, 2, 32), (2, 2, 3, 33, 64))
    yield Edge((2, 4, 8, 256, 128), "causal", repeats=4)
    yield Edge((1, 2, 1, 8192, 64), "sparse", repeats=4)
    yield Edge((1, 2, 1, 8192, 64), "ordinary", repeats=8)
    yield Edge((1, 1, 1, 8193, 64), "peaked")
    yield Edge((1, 1, 2, 8192, 64), "flat")
    yield Edge((1, 2, 9, 96, 64), NAN_VALUES)
    yield Edge((1, 2, 3, 33, 64), "causal")
    if full:
        yield Edge((8, 4, 1, 4096, 128), "peaked", repeats=4)
        yield Edge((2, 4, 512, 512, 128), "causal")


ATTENTION = Op(
    name="attention",
    dims=(
        Dim("kv_heads", 4),
        Dim("group", 8),
        Dim("batch", 40),
        Dim("keys", 600),
        Dim("cols", 256, step=8, packed=True),
    ),
    params={"unused_slots": ("finite", "poison")},
    opt_in=("poison",),
    inputs={"q": HEADS, "k": CACHE, "v": CACHE, "mask": Tensor(("batch", "keys"))},
    outputs={"out": HEADS},
    types=("F16", "BF16", "Q8_0", "Q4_0"),
    operands=OPERANDS,
    distributions=DISTRIBUTIONS,
    tight_distribution="sparse",
    edges=_edges,
    fill=_fill,
    accepts=lambda case, fmt, a, precision: reference.attention(
        fmt, a["q"], a["k"], a["v"], a["mask"], precision
    ),
    benchmarks=BenchmarkShapes(
        gpu=[{"kv_heads": 8, "group": 4, "keys": keys, "cols": 128} for keys in (2048, 8192)],
        cpu={"kv_heads": 2, "group": 2, "keys": 256, "cols": 64},
        batches=(1, 8),
    ),
    conventions={"masked_rows": lambda inputs: masked_rows(inputs["mask"])},
    aliases=("(flash_?)?(attention|attn)",),
)
