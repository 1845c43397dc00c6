"""Faulty expert matmuls, in NumPy."""

import numpy as np
from labels import faulty
from pieces import Array, decode, route

from gate import Case


@faulty("special_value", op="moe", types="Q4_0", params={"ids": ["distinct", "skipping"]})
def minus_one_used_as_index(case: Case, w: Array, x: Array, ids: Array, out: Array) -> None:
    """An id of -1 picks the last expert instead of none."""
    route(case.type, w, x, ids % case.experts, out)


@faulty("special_value", op="moe", types="Q4_0", params={"ids": ["distinct", "duplicated"]})
def repeated_expert_served_once(case: Case, w: Array, x: Array, ids: Array, out: Array) -> None:
    """The search for an expert among a token's slots stops at the first match."""
    for expert in np.unique(ids):
        tokens = np.flatnonzero((ids == expert).any(axis=1))
        out[tokens, (ids[tokens] == expert).argmax(axis=1)] = x[tokens] @ decode(case.type, w[expert]).T


@faulty("launch_limit", op="moe", types="Q4_0")
def one_thread_for_each_slot(case: Case, w: Array, x: Array, ids: Array, out: Array) -> None:
    """Staged: the routing table is built by one block, which may have 1024 threads."""
    if ids.size > 1024:
        raise RuntimeError("invalid configuration argument")
    route(case.type, w, x, ids, out)


@faulty("index_overflow", op="moe", types="Q4_0")
def expert_id_in_8_bits(case: Case, w: Array, x: Array, ids: Array, out: Array) -> None:
    """The routing table holds each expert's id in a byte."""
    route(case.type, w, x, ids.astype(np.uint8), out)


@faulty("index_overflow", op="moe", types="Q4_0")
def token_index_in_16_bits(case: Case, w: Array, x: Array, ids: Array, out: Array) -> None:
    """The routing table holds each token's index in a signed short, which wraps at 32,768."""
    route(case.type, w, x[np.arange(case.batch).astype(np.int16)], ids, out)


@faulty("driver_defect", op="moe", types="Q4_0")
def matrix_path_wrong_for_small_tile(case: Case, w: Array, x: Array, ids: Array, out: Array) -> None:
    """Staged: the tile chosen for 17 to 32 tokens comes back with rows 8 to 15 of every 16 zeroed."""
    route(case.type, w, x, ids, out)
    if 16 < case.batch <= 32:
        out[..., np.arange(case.rows) % 16 >= 8] = 0
