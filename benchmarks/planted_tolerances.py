"""The shapes and tolerances of Liger's and fla's own tests, for planted.py's `assert_close` method."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import planted_faults as faults

Sizes = dict[str, Any]  # dimensions and parameters
Tensors = dict[str, Any]


@dataclass(frozen=True)
class LibraryTest:
    """How a library's own test compares a kernel with its reference."""

    source: str
    shapes: Sequence[Sizes]
    tolerances: dict[str, tuple[float, float] | float]  # by dtype: (atol, rtol), or fla's RMS ratio
    float32_reference: bool = False
    unit_upstream: bool = False  # the gradient that flows in is 1, and not random
    prepare: Callable[[Tensors], Tensors] | None = None  # turns randn into the test's inputs


def table(axes: str, *rows: tuple[Any, ...]) -> list[Sizes]:
    return [dict(zip(axes.split(), row, strict=True)) for row in rows]


# Liger's tests are in linkedin/Liger-Kernel, test/transformers, and fla's in fla-org/flash-linear-attention,
# tests. They were read at various commits, and are assumed to hold for the installed releases.
# Batch and sequence are folded into rows, and the largest shapes are left out to save memory.
# Weights are random here, where the norms' tests leave them constant.
NORM_SHAPES = table("rows cols", (256, 512), (615, 123))
NORM_TOLERANCES: dict[str, tuple[float, float] | float] = {"f32": (1e-4, 1e-6), "bf16": (2e-1, 2e-2)}
# fmt: off
LIBRARY_TESTS = {
    faults.RMS: LibraryTest("test_rms_norm.py", NORM_SHAPES, NORM_TOLERANCES, float32_reference=True),
    faults.GEMMA: LibraryTest("test_rms_norm.py", NORM_SHAPES, NORM_TOLERANCES, float32_reference=True),
    faults.ADD_RMS: LibraryTest(
        "test_fused_add_rms_norm.py", NORM_SHAPES, NORM_TOLERANCES, float32_reference=True),
    faults.LAYER: LibraryTest(
        "test_layer_norm.py", table("rows cols", (64, 128), (1, 1023), (21, 256)), {"f32": (1e-5, 1e-5)}),
    faults.POLY: LibraryTest(
        "test_poly_norm.py", [*NORM_SHAPES, {"rows": 512, "cols": 1024}], NORM_TOLERANCES),
    faults.SOFTMAX: LibraryTest(
        "test_softmax.py", table("rows cols", (4, 16), (1, 1023), (21, 256)),
        {"f32": (1e-5, 1e-5), "bf16": (5e-2, 5e-2)}),
    # With `hidden`, the kernel is tested inside an MLP with randn weights, as these tolerances expect.
    faults.SWIGLU: LibraryTest(
        "test_swiglu.py", table("rows hidden cols", (512, 256, 512), (252, 123, 431)),
        {"f32": (1.0, 1e-5), "bf16": (1e4, 1e-2)}),
    faults.GEGLU: LibraryTest(
        "test_geglu.py", table("rows hidden cols", (369, 341, 4231), (252, 256, 2048)),
        {"f32": (1.0, 2e-6), "bf16": (1e4, 6e-3)}),
    faults.RELU: LibraryTest(
        "test_relu_squared.py", table("rows cols", (16, 4096), (1, 1023), (21, 256)),
        {"f32": (1e-5, 1e-5), "bf16": (1e-1, 5e-2)}),
    # Assumed: q has twice k's heads, as in the suite. Theirs are 32 and 8, then 73 and 155.
    faults.ROPE: LibraryTest(
        "test_rope.py", table("batch seq heads dim", (2, 128, 8, 64), (3, 423, 73, 92)),
        {"f32": (1e-5, 1e-5), "bf16": (1e-1, 1e-5)}),
    # Assumed, here and below: every fourth label is ignored. Theirs ignore a random share, or none.
    faults.ENTROPY: LibraryTest(
        "test_cross_entropy.py",
        table("rows vocab label_smoothing reduction", (1269, 32000, 0.0, "none"), (1269, 32000, 0.1, "mean")),
        {"f32": (1e-8, 1e-6), "bf16": (1e-8, 5e-2)}, unit_upstream=True),
    # Assumed: a random upstream gradient, and a loss in the same dtype. Theirs has 1, and float32.
    faults.LINEAR: LibraryTest(
        "test_fused_linear_cross_entropy.py", table("rows cols vocab", (1024, 1024, 4096), (188, 31, 123)),
        {"f32": (1e-5, 5e-4), "bf16": (5e-3, 5e-2)},
        prepare=lambda t: {"weight": t["weight"].uniform_()}),
    faults.KL: LibraryTest(
        "test_kl_div.py", table("rows vocab", (4096, 32000), (16441, 1271)),
        {"f32": (1e-8, 1e-6), "bf16": (1e-8, 5e-2), "f16": (1e-3, 1e-3)}, unit_upstream=True,
        prepare=lambda t: {"log_q": t["log_q"].log_softmax(-1), "p": t["p"].float().softmax(-1)}),
    faults.TVD: LibraryTest(
        "test_tvd.py", table("rows vocab", (1269, 32000), (16441, 1271)),
        {"f32": (1e-8, 1e-6), "bf16": (1e-8, 1e-6)}, unit_upstream=True,
        prepare=lambda t: {"q": t["q"].float().softmax(-1)}),
    # Its float32 shapes are at most 512 wide, and so reach another kernel than the suite's.
    faults.L2: LibraryTest(
        "modules/test_l2norm.py", table("rows cols", (130, 513), (20480, 1024)), {"f16": 5e-3, "bf16": 5e-3},
        unit_upstream=True, prepare=lambda t: {"x": t["x"] * 0.5 + 0.3}),
    # Assumed: the default scale, and as many heads in q as in k.
    faults.ATTENTION: LibraryTest(
        "ops/test_attn.py", table("batch seq heads dim", (1, 63, 1, 64), (3, 111, 2, 100), (3, 1024, 2, 60)),
        {"f16": 5e-3}, float32_reference=True),
    # Assumed: no initial or final state, as in the suite.
    faults.HGRN: LibraryTest(
        "ops/test_hgrn.py", table("batch seq dim", (2, 1, 500), (2, 63, 500), (2, 300, 500)), {"f32": 5e-3},
        prepare=lambda t: {"x": (1 - t["g"].sigmoid()) * t["x"], "g": t["g"].sigmoid().log()}),
}
# fmt: on
