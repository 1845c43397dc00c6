"""Public bug reports about backward passes. Each `_bug` kernel should be caught, and each `_fix` should pass.

The models are model-written from the linked reports, without sight of gate's source or verdicts. They copy
no code, and none was compared with the real kernel. The forward passes are in `public_reports.py`.
"""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import gate

Model = Callable[..., Any]

FLOATS = ["f32", "f16", "bf16"]


def version(model: Model, *, bug: bool) -> Model:
    """Return the model as a kernel, with its first argument bound."""

    def kernel(*args: Any, **params: Any) -> Any:
        return model(bug, *args, **params)

    kernel.__signature__ = inspect.signature(partial(model, bug))
    kernel.__name__ = model.__name__ + ("_bug" if bug else "_fix")
    return kernel


def pair(reference: Model, **declaration: Any) -> Callable[[Model], Model]:
    """Declare both versions of the decorated model against one reference."""

    def declare(model: Model) -> Model:
        for bug in (True, False):
            kernel = version(model, bug=bug)
            gate.check(kernel, reference=reference, backend="cpu", arrays="torch", **declaration)
        return model

    return declare


class Custom(torch.autograd.Function):
    """A function of one tensor, given as its forward and backward kernels."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Model, backward: Model) -> Tensor:
        ctx.backward_kernel = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.backward_kernel(grad), None, None


def group_norm(x: Tensor, weight: Tensor, bias: Tensor, *, groups: int) -> Tensor:
    return torch.group_norm(x, groups, weight, bias, 1e-6)


# https://github.com/linkedin/Liger-Kernel/issues/1375
# The backward pass sizes its buffer from the last axis, and not from all of a channel's elements.
@pair(
    group_norm,
    inputs={
        "x": ["batch", "groups * group_size", "height", "width"],
        "weight": ["groups * group_size"],
        "bias": ["groups * group_size"],
    },
    dims={"batch": 8, "group_size": 16, "height": 64, "width": 64},
    params={"groups": [1, 4, 32]},
    dtypes=["f32", "bf16"],
    backward=True,
)
def liger1375(bug: bool, x: Tensor, weight: Tensor, bias: Tensor, *, groups: int) -> Tensor:
    def check_buffer(grad: Tensor) -> Tensor:
        if bug and grad.shape[-1] < grad[0, 0].numel():
            raise RuntimeError("write past the end of the input's gradient")
        return grad

    grouped = x.float().reshape(len(x), groups, -1)
    centred = grouped - grouped.mean(-1, keepdim=True)
    normal = (centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-6)).reshape(x.shape)
    y = normal * weight.float()[:, None, None] + bias.float()[:, None, None]
    return Custom.apply(y.to(x.dtype), torch.clone, check_buffer)


def taps(windows: int, kernel: int, stride: int) -> list[slice]:
    """For each place in a pooling window, the padded positions that it covers."""
    return [slice(at, at + (windows - 1) * stride + 1, stride) for at in range(kernel)]


# gate refuses a parameter that can be 0 in an axis, so the pooling kernels take theirs plus 1.
def avg_pool2d(x: Tensor, *, kernel: int, stride: int, pad_plus_1: int, channels_last: bool) -> Tensor:
    return functional.avg_pool2d(x, kernel, stride, pad_plus_1 - 1)


# https://github.com/pytorch/pytorch/pull/188345
# The channels-last backward kernel leaves the padding out of a pixel's coordinates.
@pair(
    avg_pool2d,
    inputs={"x": ["batch", "channels", "height", "width"]},
    dims={"batch": 8, "channels": 64, "height": 64, "width": 64},
    params={"kernel": [2, 3], "stride": [1, 2], "pad_plus_1": [1, 2], "channels_last": [False, True]},
    limits={"height": gate.Limit(min=3), "width": gate.Limit(min=3)},
    out=gate.Tensor(
        [
            "batch",
            "channels",
            "(height + 2 * (pad_plus_1 - 1) - kernel) // stride + 1",
            "(width + 2 * (pad_plus_1 - 1) - kernel) // stride + 1",
        ]
    ),
    dtypes=FLOATS,
    backward=True,
)
def torch188345(
    bug: bool, x: Tensor, *, kernel: int, stride: int, pad_plus_1: int, channels_last: bool
) -> Tensor:
    padding = pad_plus_1 - 1
    height, width = x.shape[2:]
    rows, cols = (taps((size + 2 * padding - kernel) // stride + 1, kernel, stride) for size in x.shape[2:])

    def forward(x: Tensor) -> Tensor:
        padded = functional.pad(x.float(), [padding] * 4)
        return (sum(padded[..., i, j] for i, j in product(rows, cols)) / kernel**2).to(x.dtype)

    def backward(grad: Tensor) -> Tensor:
        padded = torch.zeros(*x.shape[:2], height + 2 * padding, width + 2 * padding)
        for i, j in product(rows, cols):
            padded[..., i, j] += grad.float() / kernel**2
        offset = 0 if bug and channels_last else padding
        return padded[..., offset : offset + height, offset : offset + width].to(x.dtype)

    return Custom.apply(x, forward, backward)


def avg_pool1d(x: Tensor, *, kernel: int, stride: int, ceil_plus_1: int) -> Tensor:
    return functional.avg_pool1d(x, kernel, stride, ceil_mode=ceil_plus_1 == 2)


# https://github.com/pytorch/pytorch/issues/198119
# Inductor's backward kernel divides by the whole kernel size where ceil_mode lets the last window overhang.
@pair(
    avg_pool1d,
    inputs={"x": ["batch", "channels", "length"]},
    dims={"batch": 8, "channels": 64, "length": 1024},
    params={"kernel": [2, 3], "stride": [1, 2], "ceil_plus_1": [1, 2]},
    limits={"length": gate.Limit(min=3)},
    out=gate.Tensor(
        ["batch", "channels", "(length - kernel + (ceil_plus_1 - 1) * (stride - 1)) // stride + 1"]
    ),
    dtypes=FLOATS,
    backward=True,
)
def torch198119(bug: bool, x: Tensor, *, kernel: int, stride: int, ceil_plus_1: int) -> Tensor:
    length = x.shape[-1]
    windows = (length - kernel + (ceil_plus_1 - 1) * (stride - 1)) // stride + 1
    covered = (length - torch.arange(windows) * stride).clamp(max=kernel)

    def forward(x: Tensor) -> Tensor:
        padded = functional.pad(x.float(), [0, stride])
        return (sum(padded[..., tap] for tap in taps(windows, kernel, stride)) / covered).to(x.dtype)

    def backward(grad: Tensor) -> Tensor:
        padded = torch.zeros(*x.shape[:2], length + stride)
        for tap in taps(windows, kernel, stride):
            padded[..., tap] += grad.float() / (kernel if bug else covered)
        return padded[..., :length].to(x.dtype)

    return Custom.apply(x, forward, backward)


def causal_conv1d(x: Tensor, weight: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    history = torch.cat([state, x.mT], dim=-1)  # (batch, channels, width + tokens)
    y = functional.conv1d(history[..., 1:], weight[:, None], groups=len(weight))
    return y.mT, history[..., -weight.shape[1] :]


# https://github.com/fla-org/flash-linear-attention/issues/1140
# With fewer than width - 1 tokens, the final state's gradient goes to the wrong tokens, and not to the state.
@pair(
    causal_conv1d,
    inputs={
        "x": ["batch", "tokens", "channels"],
        "weight": ["channels", "width"],
        "state": ["batch", "channels", "width"],
    },
    dims={"batch": 4, "tokens": 2048, "channels": 1024},
    params={"width": [4, 3, 2]},
    dtypes=FLOATS,
    backward=True,
)
def fla1140(bug: bool, x: Tensor, weight: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    tokens, width = x.shape[1], weight.shape[1]

    def route(grad: Tensor) -> Tensor:
        if bug and tokens < width - 1:
            return functional.pad(grad[..., 1 : 1 + tokens], [width - tokens, 0])
        return grad

    history, wide = torch.cat([state.mT, x], dim=1).float(), weight.float()
    y = sum(history[:, 1 + tap : 1 + tap + tokens] * wide[:, tap] for tap in range(width))
    final = Custom.apply(history[:, tokens:].mT, torch.clone, route)
    return y.to(x.dtype), final.to(x.dtype)


def frozen_rms_norm(x: Tensor, weight: Tensor, *, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


# https://github.com/unslothai/unsloth/pull/10617
# The kernels take a row stride, and assume that the columns of x and of the gradient are adjacent.
@pair(
    frozen_rms_norm,
    inputs={"x": ["rows", "hidden"], "weight": ["hidden"]},
    dims={"rows": 512, "hidden": 8192},
    params={"eps": [1e-5, 1e-6]},
    layouts=["contiguous", "strided", "transposed"],
    dtypes=FLOATS,
    backward=["x"],
)
def unsloth10617(bug: bool, x: Tensor, weight: Tensor, *, eps: float) -> Tensor:
    def load(rows: Tensor) -> Tensor:
        if not bug:
            rows = rows.contiguous()
        return rows.as_strided(rows.shape, (rows.stride(0), 1)).float()  # raises if it leaves the storage

    wide, gain = load(x.detach()), weight.detach().float()
    inverse = torch.rsqrt((wide * wide).sum(-1, keepdim=True) / x.shape[1] + eps)
    normal = wide * inverse

    def backward(grad: Tensor) -> Tensor:
        scaled = load(grad) * gain
        return (inverse * (scaled - normal * (scaled * normal).mean(-1, keepdim=True))).to(x.dtype)

    return Custom.apply(x, lambda x: (normal * gain).to(x.dtype), backward)
