"""Building blocks for the fixed edge cases that every run of an op includes."""

from collections.abc import Iterator, Sequence
from itertools import cycle

from gate.engine.ops.base import Edge

PAST_INT16 = 32_771
PAST_GRID_LIMIT = 65_537  # CUDA allows 65,535 blocks in y and z, and many Vulkan drivers as few in x
PAST_INDEX_LIMIT = 2**31 + 2**20  # elements; the full profile goes there when memory allows


def around_powers_of_two(low: int, high: int) -> list[int]:
    """Each power of two from `low` to `high`, with both of its neighbours."""
    powers = [1 << bit for bit in range(high.bit_length()) if 1 << bit >= low]
    return [power + side for power in powers for side in (-1, 0, 1)]


def sweep(distribution: str, *columns: Sequence[int]) -> Iterator[Edge]:
    """One edge for each size in the longest column, while the shorter ones cycle."""
    cycles = [cycle(column) for column in columns]
    for _ in range(max(map(len, columns))):
        yield Edge(tuple(next(sizes) for sizes in cycles), distribution)


def in_other_layouts(distribution: str, *shapes: tuple[int, ...]) -> Iterator[Edge]:
    for shape in shapes:
        yield Edge(shape, distribution, "strided")
        yield Edge(shape, distribution, "offset")


def matrix_edges(distributions: Sequence[str], distribution: str, *, full: bool) -> Iterator[Edge]:
    """Edges for an op on the rows of a float matrix. Those that probe shapes use `distribution`."""
    cols = [*range(1, 10), *around_powers_of_two(16, 4096), 48, 96, 320, 640, 768, 1040, 2880, 5120]
    yield from sweep(distribution, (1, 2, 3), sorted(cols))
    yield from sweep(distribution, [4, 5, *around_powers_of_two(8, 256), 1056], (32, 7, 65, 128))
    for other in distributions:
        yield from sweep(other, (1, 9, 8, 5), (1, 33, 256, 1500))
    yield from in_other_layouts(distribution, (1, 4), (2, 3), (3, 64), (9, 257), (4, 4096))
    yield Edge((64, 1024), "ordinary", repeats=24)  # a race in one call of five is missed once in 200
    yield Edge((3, 8193), distribution, repeats=8)
    yield Edge((2, 14336), distribution)
    yield Edge((1, 151_936), distribution)
    yield Edge((PAST_GRID_LIMIT, 3), "ordinary")
    yield Edge((PAST_GRID_LIMIT, 3), "ordinary", "strided")
    if full:
        yield Edge((4096, 4096), "ordinary", repeats=8)
        yield Edge((16 * PAST_GRID_LIMIT, 5), "ordinary")
        yield Edge((PAST_INDEX_LIMIT // 4096, 4096), "ordinary")
