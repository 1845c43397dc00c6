"""cuBLAS and PyTorch on the GPU. Both are imported when called, so the suite loads without them."""

from functools import partial
from typing import Any

import gate
from gate import Case

cuda = partial(gate.kernel, backend="cuda")


def _tensors(*arrays: Any) -> list[Any]:
    import torch

    return [torch.from_dlpack(array) for array in arrays]


@cuda(op="matmul", types="F32")
def cublas_f32(case: Case, w: Any, x: Any, out: Any) -> None:
    out[...] = x @ w.view("float32").T


@cuda(op="matmul", types="F32", operands="tf32", needs="sm_80")
def cublas_tf32(case: Case, w: Any, x: Any, out: Any) -> None:
    import torch

    weights, tokens, result = _tensors(w.view("float32"), x, out)
    torch.set_float32_matmul_precision("high")
    try:
        result.copy_(tokens @ weights.T)
    finally:
        torch.set_float32_matmul_precision("highest")


@cuda(op="matmul", types="F16", operands="f16")
def cublas_f16_into_f32(case: Case, w: Any, x: Any, out: Any) -> None:
    """`out_dtype` needs PyTorch 2.8."""
    import torch

    weights, tokens, result = _tensors(w.view("float16"), x, out)
    result.copy_(torch.mm(tokens.half(), weights.T, out_dtype=torch.float32))


@cuda(op="matmul", types="F16", operands="f16", accumulate="f16")
def cublas_f16(case: Case, w: Any, x: Any, out: Any) -> None:
    """The result, and any partial sums of a split, are rounded to float16."""
    weights, tokens, result = _tensors(w.view("float16"), x, out)
    result.copy_(tokens.half() @ weights.T)


def _attend(dtype: str, q: Any, k: Any, v: Any, mask: Any, out: Any) -> None:
    import torch

    *inputs, result = _tensors(q, k.view("float16"), v.view("float16"), mask, out)
    queries, keys, values, bias = (tensor.to(getattr(torch, dtype)) for tensor in inputs)
    keys, values = (cache[:, None].repeat(1, queries.shape[1], 1, 1) for cache in (keys, values))
    mixed = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, attn_mask=bias)
    result.copy_(mixed.masked_fill(bias.isneginf().all(dim=-1, keepdim=True), 0))


@cuda(op="attention", types="F16")
def torch_attention_f32(case: Case, q: Any, k: Any, v: Any, mask: Any, out: Any) -> None:
    _attend("float32", q, k, v, mask, out)


@cuda(op="attention", types="F16", operands="f16")
def torch_attention_f16(case: Case, q: Any, k: Any, v: Any, mask: Any, out: Any) -> None:
    _attend("float16", q, k, v, mask, out)


@cuda(op="softmax")
def torch_softmax(case: Case, x: Any, out: Any) -> None:
    """PyTorch gives NaN for a row that is all masked, where this op wants zeros."""
    logits, result = _tensors(x, out)
    result.copy_(logits.softmax(dim=-1).masked_fill(logits.isneginf().all(dim=-1, keepdim=True), 0))


@cuda(op="gelu")
def torch_gelu(case: Case, x: Any, out: Any) -> None:
    import torch

    values, result = _tensors(x, out)
    result.copy_(torch.nn.functional.gelu(values, approximate="tanh"))


@cuda(op="rms_norm")
def torch_rms_norm(case: Case, x: Any, weight: Any, out: Any) -> None:
    import torch

    values, gain, result = _tensors(x, weight, out)
    result.copy_(torch.nn.functional.rms_norm(values, (case.cols,), gain, case.eps))
