"""PyTorch's own CUDA kernels, and through it cuBLAS, FlashAttention and Inductor."""

from functools import partial

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import gate

check = partial(gate.check, backend="cuda", arrays="torch", dtypes=["bf16", "f16", "f32"], backward=True)
ANY_LAYOUT = ["contiguous", "strided", "offset", "transposed", "broadcast"]
MATRIX, ROW = ["rows", "cols"], ["cols"]
SIZES = {"rows": 4096, "cols": 16384}


def matmul(a, b):
    return a @ b


check(
    torch.matmul,
    reference=matmul,
    inputs={"a": ["m", "k"], "b": ["k", "n"]},
    dims={"m": 1024, "k": 8192, "n": 1024},
    layouts=ANY_LAYOUT,
)


def layer_norm(x, weight, bias, eps):
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps) * weight + bias


check(
    lambda x, weight, bias, eps: functional.layer_norm(x, weight.shape, weight, bias, eps),
    reference=layer_norm,
    inputs={"x": MATRIX, "weight": ROW, "bias": ROW},
    dims=SIZES,
    params={"eps": 1e-5},
    compute="f32",
)


def rms_norm(x, weight, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


check(
    lambda x, weight, eps: functional.rms_norm(x, weight.shape, weight, eps),
    reference=rms_norm,
    inputs={"x": MATRIX, "weight": ROW},
    dims=SIZES,
    params={"eps": 1e-6},
)


def softmax(x, dim):
    weights = (x - x.amax(dim, keepdim=True).detach()).exp()
    return weights / weights.sum(dim, keepdim=True)


check(torch.softmax, reference=softmax, inputs={"x": MATRIX}, dims=SIZES, params={"dim": [-1, 0]})


def gelu(x):
    return x * (1 + torch.erf(x / 2**0.5)) / 2


check(functional.gelu, reference=gelu, inputs={"x": MATRIX}, dims=SIZES, compute="f32", layouts=ANY_LAYOUT)


def glu(x):
    values, gates = x.chunk(2, dim=-1)
    return values * gates.sigmoid()


check(functional.glu, reference=glu, inputs={"x": ["rows", "2 * cols"]}, dims=SIZES)


def cross_entropy(logits, labels, reduction):
    losses = logits.logsumexp(-1) - logits.gather(-1, labels[:, None])[:, 0]
    return losses.mean() if reduction == "mean" else losses.sum()


check(
    functional.cross_entropy,
    reference=cross_entropy,
    inputs={"logits": ["rows", "vocab"], "labels": gate.Tensor(["rows"], below="vocab")},
    dims={"rows": 1024, "vocab": 151936},
    params={"reduction": ["mean", "sum"]},
)


def cumsum(x, dim):
    return x.cumsum(dim)


check(torch.cumsum, reference=cumsum, inputs={"x": MATRIX}, dims=SIZES, params={"dim": -1})


def embedding(ids, table):
    return table[ids]


check(
    functional.embedding,
    reference=embedding,
    inputs={"ids": gate.Tensor(["tokens"], below="vocab"), "table": ["vocab", "cols"]},
    dims={"tokens": 8192, "vocab": 4096, "cols": 1024},
)


def attention(q, k, v, is_causal):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1) @ v


for kernel, dtypes in [("FLASH", ["bf16", "f16"]), ("EFFICIENT", ["bf16", "f16", "f32"])]:
    check(
        sdpa_kernel(getattr(SDPBackend, f"{kernel}_ATTENTION"))(functional.scaled_dot_product_attention),
        name=kernel.lower(),
        reference=attention,
        inputs=dict.fromkeys("qkv", ("batch", "heads", "seq", "dim")),
        dims={"batch": 2, "heads": 3, "seq": 300, "dim": 128},
        multiple_of={"dim": 8},
        params={"is_causal": [False, True]},
        dtypes=dtypes,
    )


def quantize_rows(x):
    scales = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return (x.float() / scales).clamp(-448, 448).to(torch.float8_e4m3fn), scales


check(
    torch.compile(quantize_rows, dynamic=True),
    name="inductor",
    reference=quantize_rows,
    inputs={"x": MATRIX},
    dims=SIZES,
    limits=dict.fromkeys(SIZES, gate.Limit(min=2)),  # it would compile again for a size of 1
    out={"codes": "e4m3", "scales": "f32"},
    compute="f32",
    backward=False,
)


def scaled_matmul(a, b, scale_a, scale_b):
    return a @ b.T * scale_a * scale_b


check(
    lambda a, b, scale_a, scale_b: torch._scaled_mm(a, b.T, scale_a, scale_b, out_dtype=torch.bfloat16),
    name="scaled_mm",
    reference=scaled_matmul,
    inputs={"a": ["m", "k"], "b": ["n", "k"]}
    | dict.fromkeys(["scale_a", "scale_b"], gate.Tensor([], "f32", low=0.01, high=2)),
    dims={"m": 1024, "k": 4096, "n": 1024},
    multiple_of={"k": 16, "n": 16},
    dtypes="e4m3",
    out="bf16",
    backward=False,
    needs="sm_89",
)
