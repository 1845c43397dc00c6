"""Convolutions, pooling and scaling of images, which are (batch, channels, height, width)."""

from typing import Any

import numpy as np

from gate.engine.case import Case
from gate.engine.ops.tensor import Tensor
from gate.reference.floats import Array
from gate.runners.backends.ggml.ops.base import Values, node, ranged

# The sizes are those of the output, and the image is as large as they need. Only its width is padded.
_WINDOW = {"tall": [3, 1], "wide": [3, 5], "stride": [1, 2], "dilation": [1, 2], "padding": [0, 1]}
_SIZES = {"height": 33, "width": 130, "channels": 33, "filters": 33, "n3": 2}
_IMAGE = ranged(
    (
        "n3",
        "channels",
        "(height - 1) * stride + tall",
        "(width - 1) * stride + dilation * (wide - 1) + 1 - 2 * padding",
    ),
    -8,
    8,
)
_CONVOLUTION: dict[str, Any] = {"params": _WINDOW, "arithmetic": "half"}


def _steps(case: Case) -> tuple[int, ...]:
    return case.stride, case.stride, case.padding, 0, case.dilation, 1


def _windows(image: Array, case: Case) -> Values:
    """(batch, channels, height, width, tall, wide)"""
    padded = np.pad(image, [(0, 0)] * 3 + [(case.padding, case.padding)])
    span = case.tall, case.dilation * (case.wide - 1) + 1
    windows = np.lib.stride_tricks.sliding_window_view(padded, span, axis=(2, 3), subok=True)
    return windows[:, :, :: case.stride, :: case.stride, :, :: case.dilation]


@node(
    inputs={"image": _IMAGE},
    out=("n3", "height", "width", "channels * tall * wide"),
    dims=_SIZES,
    params=_WINDOW,
    graph=lambda g, image, case: g.op(
        "im2col",
        g.constant(np.zeros((1, case.channels, case.tall, case.wide), np.float32)),
        image,
        *_steps(case),
        True,
        g.number("F32"),
    ),
    arithmetic="exact",
)
def im2col(image: Array, case: Case) -> Values:
    return np.moveaxis(_windows(image, case), 1, 3)


@node(
    inputs={"kernel": ranged(("filters", "channels", "tall", "wide"), -1, 1), "image": _IMAGE},
    out=("n3", "filters", "height", "width"),
    dims=_SIZES,
    graph=lambda g, kernel, image, case: g.op("conv_2d_direct", kernel, image, *_steps(case)),
    **_CONVOLUTION,
)
def conv_2d(kernel: Array, image: Array, case: Case) -> Values:
    return np.moveaxis(np.tensordot(im2col(image, case), kernel, ((3, 4, 5), (1, 2, 3))), 3, 1)


@node(
    inputs={"kernel": ranged(("channels", 1, "tall", "wide"), -1, 1), "image": _IMAGE},
    out=("n3", "channels", "height", "width"),
    dims=_SIZES,
    graph=lambda g, kernel, image, case: g.op("conv_2d_dw_direct", kernel, image, *_steps(case)),
    params=_WINDOW,
)
def conv_2d_dw(kernel: Array, image: Array, case: Case) -> Values:
    return (_windows(image, case) * kernel[:, :, None]).sum((-1, -2))


@node(
    inputs={
        "kernel": ranged(("channels", "filters", "wide"), -1, 1),
        "signal": ranged(("channels", "width"), -8, 8),
    },
    out=("filters", "(width - 1) * stride + wide"),
    dims=_SIZES,
    params={"wide": [3, 1, 8], "stride": [1, 2, 3]},
    graph=lambda g, kernel, signal, stride: g.op("conv_transpose_1d", kernel, signal, stride, 0, 1),
)
def conv_transpose_1d(kernel: Array, signal: Array, width: int, wide: int, stride: int) -> Values:
    out = np.zeros((kernel.shape[1], (width - 1) * stride + wide))
    for tap in range(wide):
        out[:, tap : tap + width * stride : stride] += kernel[:, :, tap].T @ signal
    return out


@node(
    inputs={"image": _IMAGE},
    out=("n3", "channels", "height", "width"),
    dims=_SIZES,
    params=_WINDOW | {"dilation": [1], "padding": [0], "is_mean": [0, 1]},
    graph=lambda g, image, case: g.op(
        "pool_2d", image, case.is_mean, case.wide, case.tall, *_steps(case)[:2], 0.0, 0.0
    ),
)
def pool_2d(image: Array, case: Case) -> Values:
    windows = _windows(image, case)
    return windows.mean((-1, -2)) if case.is_mean else windows.max((-1, -2))


@node(
    inputs={"image": Tensor(("n3", "channels", "height", "width"))},
    out=("n3", "channels", "height * factor", "width * factor"),
    dims=_SIZES,
    params={"factor": [2, 4]},
    graph=lambda g, image, factor: g.op("upscale", image, factor, 0),
    arithmetic="exact",
)
def upscale(image: Array, factor: int) -> Values:
    return image.repeat(factor, axis=2).repeat(factor, axis=3)
