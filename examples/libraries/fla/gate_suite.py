"""The Triton kernels of flash-linear-attention, as `pip install fla-core` gives them.

fla compiles and tunes a kernel for each width, so widths are `params` with a few values.
"""

from functools import partial

import torch
from fla.modules.fused_cross_entropy import cross_entropy_loss
from fla.modules.norm import l2norm, layernorm
from fla.ops.attn import parallel_attn
from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule
from fla.ops.hgrn import fused_recurrent_hgrn
from torch.nn import functional

import gate

check = partial(gate.check, backend="cuda", arrays="torch", dtypes=["bf16", "f16", "f32"], backward=True)
MATRIX, ROW = ["rows", "cols"], ["cols"]
HEADS = ["batch", "seq", "heads", "dim"]


def l2_norm(x, eps):
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + eps)


check(
    l2norm.l2norm,
    reference=l2_norm,
    inputs={"x": MATRIX},
    dims={"rows": 100},
    params={"cols": [1000, 2048], "eps": 1e-6},
)


def layer_norm(x, weight, bias, eps):
    return functional.layer_norm(x, weight.shape, weight, bias, eps)


check(
    layernorm.layer_norm,
    reference=layer_norm,
    inputs={"x": MATRIX, "weight": ROW, "bias": ROW},
    dims={"rows": 300},
    params={"cols": [600, 1024], "eps": 1e-5},
)


def cross_entropy(logits, labels, label_smoothing):
    losses = functional.cross_entropy(logits, labels, label_smoothing=label_smoothing, reduction="none")
    return losses, torch.zeros_like(losses)  # the second is the z-loss, which is off


check(
    cross_entropy_loss,
    reference=cross_entropy,
    inputs={"logits": ["rows", "vocab"], "labels": gate.Tensor(["rows"], below="vocab", low=-100)},
    dims={"rows": 9},
    params={"vocab": [1000, 32000, 70001], "label_smoothing": [0.0, 0.1]},
    out={"losses": "f32", "z_losses": "f32"},
    compute="f32",
)


def attention(q, k, v):
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(future, -torch.inf).softmax(-1), v)


check(
    parallel_attn,
    reference=attention,
    inputs=dict.fromkeys("qkv", HEADS),
    dims={"batch": 1, "seq": 300},
    params={"heads": 2, "dim": 64},
    operands="tf32",  # Triton's default for a float32 product
)


def hgrn(x, g):
    state, states = 0, []
    for x_t, g_t in zip(x.unbind(1), g.unbind(1), strict=True):
        state = g_t.exp() * state + x_t
        states.append(state)
    return torch.stack(states, 1)


check(
    fused_recurrent_hgrn,
    reference=hgrn,
    inputs={"x": ["batch", "seq", "dim"], "g": gate.Tensor(["batch", "seq", "dim"], low=-2, high=0)},
    dims={"batch": 4, "seq": 130},
    params={"dim": 100},
)


def gated_delta_rule(q, k, v, g, beta):
    q, k = (l2_norm(x, 1e-6) for x in (q, k))
    state, outputs = q.new_zeros(*q[:, 0].shape, v.shape[-1]), []
    for q_t, k_t, v_t, g_t, beta_t in zip(*(x.unbind(1) for x in (q, k, v, g, beta)), strict=True):
        state = state * g_t.exp()[..., None, None]
        update = beta_t[..., None] * (v_t - (k_t[..., None] * state).sum(-2))
        state = state + k_t[..., None] * update[..., None, :]
        outputs.append((q_t[..., None] * state).sum(-2))
    return torch.stack(outputs, 1) * q.shape[-1] ** -0.5


check(
    lambda q, k, v, g, beta: fused_recurrent_gated_delta_rule(
        q, k, v, g, beta=beta, use_qk_l2norm_in_kernel=True
    ),
    name="fused_recurrent",
    reference=gated_delta_rule,
    inputs=dict.fromkeys("qkv", HEADS)
    | {"g": gate.Tensor(HEADS[:3], low=-1, high=0), "beta": gate.Tensor(HEADS[:3], low=0, high=1)},
    dims={"batch": 2, "seq": 70},
    params={"heads": 2, "dim": 32},
    backward=False,  # it has none
)
