"""The shapes that llama.cpp's test-backend-ops runs, as gate's cases.

From tests/test-backend-ops.cpp of ggml-org/llama.cpp at commit 001648d2ab19. It has thousands of cases
for these ops; this is a selection that keeps each kind of tail, batch size and limit among them.

- Outer dimensions are folded into rows or tokens, and a view or permutation becomes the strided layout.
- In its favour, a shape that it runs for some block types is run here for all of them.
- Against it, options that gate's ops lack (sinks, ALiBi, fusions) and the heaviest shapes are left out.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product

from gate.engine.case import Layout
from gate.reference.block_formats import Format


@dataclass(frozen=True)
class ListedShape:
    sizes: tuple[int, ...]  # in the order of the op's dimensions
    layout: Layout = "contiguous"
    params: dict[str, int | float | str] = field(default_factory=dict)


def _dense(*sizes: tuple[int, ...]) -> Iterator[ListedShape]:
    return map(ListedShape, sizes)


def _both(*sizes: tuple[int, ...]) -> Iterator[ListedShape]:
    return (ListedShape(shape, layout) for shape in sizes for layout in ("contiguous", "strided"))


def _matmul(fmt: Format) -> Iterator[ListedShape]:
    yield from _dense(*((16, 256, batch) for batch in range(1, 10)), (16, 4096, 1), (16, 4096, 8))
    yield from _both(*product([16], [256, 1024], [1, 4, 8, 16]))
    yield from _dense((16, fmt.block, 1), (1, 256, 64), (16, 256, 8 * 1536), (2880, 2880, 32))
    few_tokens = [(40, 32), (100, 96), (48, 2560), (1000, 1024), (3000, 512), (4100, 256)]
    yield from _dense(*((*weights, batch) for batch in (2, 3, 5, 8, 9, 13, 16) for weights in few_tokens))
    yield from _dense((1023, 4096, 1), (6273, 1024, 2), (32, 2112, 509), (576, 576, 512))
    yield from _dense((1, 8192, 2048), (6, 5120, 4096))
    if fmt.block == 1:
        yield from _dense(*((64, cols, 17) for cols in (1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 48)))
        yield from _dense((16, 4, 1), (83, 128, 2), (64, 128, 45), (64, 77, 77), (64, 588, 32))
        yield from _dense((31, 2051, 509), *((1, 2048, batch) for batch in (1, 7, 127, 128, 511, 512)))
        yield from _both((1056, 193, 1), (1056, 67, 1), (1057, 129, 1), (129, 1057, 1))


def _moe(fmt: Format) -> Iterator[ListedShape]:
    for experts, used, batch in product((4, 8), (1, 2, 4), (1, 4, 5, 17, 32, 129)):
        yield ListedShape((experts, used, 512, 256, batch), params={"ids": "distinct"})
    for used, batch in product((1, 2, 4), (1, 4, 33, 129)):
        yield ListedShape((8, used, 512, 256, batch), params={"ids": "skipping"})
    others = [(4, 2, 64, 3 * fmt.block, 16), (16, 16, 50, 64, 200), (2, 2, 32, 64, 8192)]
    for sizes in [*others, (512, 10, 256, 128, 5)]:  # its cases with repeated ids are switched off
        yield ListedShape(sizes, params={"ids": "distinct"})


def _attention(fmt: Format) -> Iterator[ListedShape]:
    for cols, keys, batch in product((64, 128), (113, 512, 1024), (1, 3, 32, 75)):
        yield ListedShape((4, 1, batch, keys, cols))
    yield from _dense(*((4, 1, 3, 113, cols) for cols in (40, 72, 80, 96, 192, 256, 512)))
    yield from _both((4, 4, 3, 512, 64), (4, 12, 1, 512, 128))
    yield from _dense(*((4, 1, size, size, 128) for size in (63, 64, 65)))
    yield from _dense((1, 8, 4, 5003, 128), (1, 1, 1, 8192, 128), (2, 12, 1, 8192, 256))
    yield from _dense((2, 16, 1, 16384, 256))


def _rope(fmt: Format) -> Iterator[ListedShape]:
    whole = [(2, heads, 128) for heads in (32, 40, 52, 64)] + [(2, heads, 64) for heads in (1, 8, 71, 128)]
    for pairs, layout in product(("adjacent", "halves"), ("contiguous", "strided")):
        params: dict[str, int | float | str] = {"pairs": pairs, "base": 10_000.0}
        for sizes in [*whole, (8192, 16, 16), (2457, 16, 36)]:
            yield ListedShape(sizes, layout, params | {"rotary": 1.0})
        yield ListedShape((2, 32, 80), layout, params | {"rotary": 0.5})  # it rotates 20 or 32 of the 80
        yield ListedShape((3, 2, 128), layout, params | {"rotary": 1.0, "base": 1_000_000.0})


def _rms_norm(fmt: Format) -> Iterator[ListedShape]:
    for eps, shape in product((1e-6, 1e-4, 0.1, 10.0), _both(*product([60], [64, 1025, 33, 132, 260]))):
        yield ListedShape(shape.sizes, shape.layout, {"eps": eps})
    lengths = (1, 127, 129, 511, 513, 2816, 4096, 16385)
    for sizes in [*product([6], lengths), *product([1], [1536, 8192, 16896]), (65536, 4)]:
        yield ListedShape(sizes, params={"eps": 1e-6})


def _softmax(fmt: Format) -> Iterator[ListedShape]:
    for rows, cols in product((16, 1024), repeat=2):
        yield from _dense((rows, cols), (rows - 1, cols - 1))
    yield from _dense((64, 32), (1, 4), (1023, 4), (6, 200_001), (4, 200_000), (3, 643_251))


def _activation(fmt: Format) -> Iterator[ListedShape]:
    return _both((8, 128), (7 * 11 * 13, 5))


def _dequantize(fmt: Format) -> Iterator[ListedShape]:
    yield from _both((4, 256), (28, 256), (24, 256), (64, 256))
    yield from _dense((1, 96), (8, 300 * 256), (70_000, 256))
    if fmt.block == 1:
        yield ListedShape((8, 256), "offset")


def _quantize(fmt: Format) -> Iterator[ListedShape]:
    yield from _both((64, 256), (24, 256), (15, 256), (1, 96), (12, 96))


def _convert(fmt: Format) -> Iterator[ListedShape]:
    return _dense((256 * 64,), (256 * 24,), (31 * 12,), (33 * 6,))


SHAPES = {
    "matmul": _matmul,
    "moe": _moe,
    "attention": _attention,
    "rope": _rope,
    "rms_norm": _rms_norm,
    "softmax": _softmax,
    "gelu": _activation,
    "silu": _activation,
    "dequantize": _dequantize,
    "quantize": _quantize,
    "convert": _convert,
}
