"""Value distributions for float matrices that several ops share."""

import numpy as np

from gate.reference.floats import Array
from gate.reference.precision import INT8_RUN


def signs(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    return np.asarray(rng.integers(0, 2, shape) * 2.0 - 1.0)


def by_row(choices: tuple[float, ...], rows: int, rng: np.random.Generator) -> Array:
    """A column that takes each choice in turn from a random start, so that few rows cover them all."""
    return np.array(choices)[(rng.integers(len(choices)) + np.arange(rows)) % len(choices), None]


def marked_columns(rows: int, cols: int, rng: np.random.Generator) -> Array:
    """One column for each row: the last, where tails go wrong, then random ones."""
    columns = rng.integers(0, cols, rows)
    columns[0] = cols - 1
    return np.asarray(np.arange(cols) == columns[:, None])


def masked_rows(logits: Array) -> Array:
    """A column that marks each row of nothing but -inf."""
    return np.asarray(np.isneginf(logits).all(axis=1, keepdims=True))


def random_values(distribution: str, rows: int, cols: int, rng: np.random.Generator) -> Array:
    shape = (rows, cols)
    values: Array = rng.standard_normal(shape)
    if distribution == "outliers":
        values = values * np.where(marked_columns(rows, cols, rng) | (rng.random(shape) < 0.02), 300.0, 1.0)
    elif distribution == "large":  # 32 of them overflow a float16 sum, and any one a float16 square
        values = rng.uniform(2048, 4096, shape) * by_row((1, -1), rows, rng)
    elif distribution == "huge":  # past float16 altogether
        values = values * 1e6
    elif distribution == "tiny":
        values = values * by_row((1e-3, 1e-5, 1e-7, 1e-15), rows, rng)
    elif distribution == "zero_blocks":
        runs = rng.random((rows, -(-cols // INT8_RUN))) < 0.5
        runs[1::3] = False
        values = values * runs.repeat(INT8_RUN, axis=1)[:, :cols]
    return values.astype(np.float32)


def rounding_probes(shape: tuple[int, ...], digits: Array | int, rng: np.random.Generator) -> Array:
    """Values in [1, 2) between neighbours that have `digits` fraction bits: near or at the tie."""
    step = 2.0 ** -np.asarray(digits, dtype=np.float64)
    fraction = rng.choice([0.75, 0.75, 0.5, 0.5, 0.25, 0.5 + 2.0**-12, 0.5 - 2.0**-12], shape)
    neighbour = np.floor(rng.random(shape) / step)
    return np.asarray((1 + (neighbour + fraction) * step) * signs(shape, rng))
