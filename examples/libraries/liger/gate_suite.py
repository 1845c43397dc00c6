"""Liger's Triton kernels, as `pip install liger-kernel` gives them."""

from functools import partial

import torch
from liger_kernel import ops
from liger_kernel.transformers.functional import liger_cross_entropy
from torch.nn import functional

import gate

check = partial(gate.check, backend="cuda", arrays="torch", dtypes=["bf16", "f16", "f32"], backward=True)
MATRIX, ROW = ["rows", "cols"], ["cols"]
SIZES = {"rows": 4096, "cols": 16384}
LOGITS = {"rows": 1024, "vocab": 151936}
LABELS = gate.Tensor(["rows"], below="vocab", low=-100)  # -100 marks a row to ignore


def rms_norm(x, weight, eps, offset=0.0):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * (offset + weight)


check(
    ops.LigerRMSNormFunction,
    reference=rms_norm,
    inputs={"x": MATRIX, "weight": ROW},
    dims=SIZES,
    params={"eps": [1e-6, 1e-5]},
)
check(
    lambda x, weight, eps: ops.LigerRMSNormFunction.apply(x, weight, eps, 1.0, "gemma"),
    name="gemma",
    reference=partial(rms_norm, offset=1.0),
    inputs={"x": MATRIX, "weight": ROW},
    dims=SIZES,
    params={"eps": 1e-6},
    compute="f32",
)


def add_rms_norm(x, residual, weight, eps):
    total = x + residual
    return rms_norm(total, weight, eps), total


check(
    ops.LigerFusedAddRMSNormFunction,
    reference=add_rms_norm,
    inputs={"x": MATRIX, "residual": MATRIX, "weight": ROW},
    dims=SIZES,
    params={"eps": 1e-6},
    out={"y": None, "total": None},
)


def layer_norm(x, weight, bias, eps):
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps) * weight + bias


check(
    ops.LigerLayerNormFunction,
    reference=layer_norm,
    inputs={"x": MATRIX, "weight": ROW, "bias": ROW},
    dims=SIZES,
    params={"eps": 1e-5},
)


def poly_norm(x, weight, bias, eps):
    return sum(rms_norm(x**power, weight[3 - power], eps) for power in (3, 2, 1)) + bias


check(
    ops.LigerPolyNormFunction,
    reference=poly_norm,
    inputs={"x": MATRIX, "weight": [3], "bias": []},
    dims=SIZES,
    params={"eps": 1e-6},
)


def softmax(x):
    return x.softmax(-1)


check(ops.LigerSoftmaxFunction, reference=softmax, inputs={"x": MATRIX}, dims=SIZES)


def swiglu(a, b):
    return functional.silu(a) * b


check(ops.LigerSiLUMulFunction, reference=swiglu, inputs={"a": MATRIX, "b": MATRIX}, dims=SIZES)


def geglu(a, b):
    return functional.gelu(a, approximate="tanh") * b


check(ops.LigerGELUMulFunction, reference=geglu, inputs={"a": MATRIX, "b": MATRIX}, dims=SIZES)


def relu_squared(x):
    return x.relu().square()


check(ops.LigerReLUSquaredFunction, reference=relu_squared, inputs={"x": MATRIX}, dims=SIZES)


def rope(q, k, cos, sin):
    def turned(x):
        first, second = x.chunk(2, dim=-1)
        return x * cos + torch.cat([-second, first], dim=-1) * sin

    return turned(q), turned(k)


def rope_tables(case, rng):
    angles = torch.arange(case.seq)[:, None] * 10000 ** (-2 * torch.arange(case.dim // 2) / case.dim)
    return {"cos": angles.cos().repeat(1, 1, 2), "sin": angles.sin().repeat(1, 1, 2)}


check(
    ops.LigerRopeFunction,
    reference=rope,
    inputs={
        "q": ["batch", "2 * heads", "seq", "dim"],
        "k": ["batch", "heads", "seq", "dim"],
        "cos": [1, "seq", "dim"],
        "sin": [1, "seq", "dim"],
    },
    dims={"batch": 2, "seq": 2048},
    params={"heads": [1, 3], "dim": [64, 80]},  # it compiles for each
    fill=rope_tables,
    backward=["q", "k"],
    overwrites=["q", "k"],
)


def cross_entropy(logits, labels, label_smoothing, reduction):
    return functional.cross_entropy(logits, labels, label_smoothing=label_smoothing, reduction=reduction)


check(
    liger_cross_entropy,
    reference=cross_entropy,
    inputs={"logits": ["rows", "vocab"], "labels": LABELS},
    dims=LOGITS,
    params={"label_smoothing": [0.0, 0.1], "reduction": "none"},
    overwrites="logits",  # the forward pass leaves the gradient there
)


def linear_cross_entropy(x, weight, labels):
    return functional.cross_entropy(x @ weight.T, labels)


check(
    ops.LigerFusedLinearCrossEntropyFunction,
    reference=linear_cross_entropy,
    inputs={"x": MATRIX, "weight": ["vocab", "cols"], "labels": LABELS},
    dims={"rows": 256, "cols": 512, "vocab": 4096},
)


def kl_div(log_q, p):
    return functional.kl_div(log_q, p, reduction="batchmean")


check(
    ops.LigerKLDivLossFunction,
    reference=kl_div,
    inputs={
        "log_q": gate.Tensor(["rows", "vocab"], high=0),
        "p": gate.Tensor(["rows", "vocab"], low=1e-4, high=1),
    },
    dims=LOGITS,
    backward="log_q",
)


def total_variation(p, q):
    return (p - q).abs().sum() / (2 * len(p))


check(
    ops.LigerTVDLossFunction,
    reference=total_variation,
    inputs=dict.fromkeys("pq", gate.Tensor(["rows", "vocab"], low=0, high=1)),
    dims=LOGITS,
    backward="p",
)
