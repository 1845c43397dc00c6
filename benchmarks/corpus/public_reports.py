"""Public bug reports as CPU kernels. Each `_bug` kernel should be caught, and each `_fix` should pass.

The models are model-written from the linked reports, without sight of gate's source or verdicts. They copy
no code, and none was compared with the real kernel. Backward passes are in `public_reports_torch.py`.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType
from gguf.quants import dequantize
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.lib.stride_tricks import as_strided

import gate

Array = np.ndarray
Model = Callable[..., Any]

HALVES = ["f16", "bf16"]
FLOATS = ["f32", *HALVES]
E4M3_MAX = 448


def version(model: Model, *, bug: bool) -> Model:
    """Return the model as a kernel, with its first argument bound."""

    def kernel(*args: Any, **params: Any) -> Any:
        with np.errstate(all="ignore"):
            return model(bug, *args, **params)

    kernel.__signature__ = inspect.signature(partial(model, bug))
    kernel.__name__ = model.__name__ + ("_bug" if bug else "_fix")
    return kernel


def pair(reference: Model, **declaration: Any) -> Callable[[Model], Model]:
    """Declare both versions of the decorated model against one reference."""

    def declare(model: Model) -> Model:
        for bug in (True, False):
            gate.check(version(model, bug=bug), reference=reference, backend="cpu", **declaration)
        return model

    return declare


def f32(x: Array) -> Array:
    return x.astype(np.float32)


def rounded(x: Array, dtype: Any) -> Array:
    return f32(x.astype(dtype))


def exact_softmax(x: Array) -> Array:
    """The references' softmax. The kernels have their own."""
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attend(scores: Array, v: Array) -> Array:
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights @ v / weights.sum(-1, keepdims=True)


def linear(x: Array, w: Array) -> Array:
    return x @ w.T


# https://github.com/Dao-AILab/flash-attention/issues/2789
# The output store is not given its mask, so a partial tile is written whole.
@pair(
    linear,
    inputs={"x": ["rows", "depth"], "w": ["cols", "depth"]},
    dims={"rows": 2048, "cols": 4096, "depth": 4096},
    dtypes=HALVES,
)
def flashattn2789(bug: bool, x: Array, w: Array) -> Array:
    if bug and (len(x) % 64 or len(w) % 64):
        raise RuntimeError("illegal memory access")
    return (f32(x) @ f32(w).T).astype(x.dtype)


def fp8_cache_attention(q: Array, k: Array, v: Array, k_scale: Array, v_scale: Array) -> Array:
    return exact_softmax(q @ (k * k_scale).mT / np.sqrt(q.shape[-1])) @ (v * v_scale)


# https://github.com/vllm-project/vllm/pull/42580
# With an FP8 query, the cast of a K or V tile returns early and drops the cache's scale.
@pair(
    fp8_cache_attention,
    inputs={
        "q": ["heads", "queries", "head_size"],
        "k": gate.Tensor(["heads", "keys", "head_size"], "e4m3"),
        "v": gate.Tensor(["heads", "keys", "head_size"], "e4m3"),
        "k_scale": gate.Tensor([1], "f32", low=0.001, high=1),
        "v_scale": gate.Tensor([1], "f32", low=0.001, high=1),
    },
    dims={"heads": 8, "queries": 128, "keys": 4096},
    params={"head_size": [64, 128, 256]},
    dtypes=["bf16", "e4m3"],
    out="bf16",
)
def vllm42580(bug: bool, q: Array, k: Array, v: Array, k_scale: Array, v_scale: Array) -> Array:
    if bug and q.dtype == float8_e4m3fn:
        k_scale = v_scale = np.float32(1)
    scores = f32(q) @ f32(k).mT * (k_scale * q.shape[-1] ** -0.5)
    return (attend(scores, f32(v)) * v_scale).astype(bfloat16)


def expert_scatter(x: Array, scales: Array, source: Array) -> tuple[Array, Array]:
    return x[source], scales[source]


# https://github.com/vllm-project/vllm/pull/53345
# The load of a token's scales ignores their column stride, and the quantizer makes them column-major.
@pair(
    expert_scatter,
    inputs={
        "x": gate.Tensor(["tokens", "hidden"], "e4m3"),
        "scales": gate.Tensor(["tokens", "hidden // 128"], "f32", low=1e-4, high=1),
        "source": gate.Tensor(["slots"], below="tokens"),
    },
    dims={"tokens": 256, "hidden": 7168, "slots": 2048},
    layouts=["contiguous", "transposed"],
    out={"expert_x": "e4m3", "expert_scales": "f32"},
)
def vllm53345(bug: bool, x: Array, scales: Array, source: Array) -> tuple[Array, Array]:
    if bug:
        scales = as_strided(scales, strides=(scales.strides[0], scales.itemsize), writeable=False)
    return x.take(source, axis=0), scales.take(source, axis=0)


def write_cache(key: Array, cache: Array, slots: Array) -> Array:
    updated = cache.copy()
    updated[slots] = key
    return updated


def distinct_slots(case: gate.Case, rng: np.random.Generator) -> dict[str, Array]:
    return {"slots": rng.permutation(case.tokens + case.spare)[: case.tokens]}


# https://github.com/vllm-project/vllm/pull/45466
# Only the source's alignment is checked before 16-byte stores to a row of the cache.
@pair(
    write_cache,
    inputs={
        "key": ["tokens", "heads", "head_size"],
        "cache": ["tokens + spare", "heads", "head_size"],
        "slots": gate.Tensor(["tokens"], "i64"),
    },
    dims={"tokens": 256, "spare": 1024, "heads": 8, "head_size": 256},
    fill=distinct_slots,
    dtypes=HALVES,
)
def vllm45466(bug: bool, key: Array, cache: Array, slots: Array) -> Array:
    row_bytes = key[0].nbytes
    source = np.arange(len(key)) * row_bytes
    prefix = -source % 16  # copied one by one, until the source is aligned
    has_vector = row_bytes - prefix >= 16
    if bug and (has_vector & ((slots * row_bytes + prefix) % 16 != 0)).any():
        raise RuntimeError("misaligned address")
    out = np.array(cache)
    out[slots] = key
    return out


def block_fp8_matmul(a: Array, b: Array, a_scales: Array, b_scales: Array, *, block_k: int) -> Array:
    return (a * a_scales.repeat(128, 1)) @ (b * b_scales.repeat(128, 0).repeat(128, 1)).T


# https://github.com/sgl-project/sglang/pull/20819
# The scale pointers advance by BLOCK_SIZE_K // group_k, which is 0 for a tuned tile smaller than a group.
@pair(
    block_fp8_matmul,
    inputs={
        "a": gate.Tensor(["rows", "depth"], "e4m3"),
        "b": gate.Tensor(["cols", "depth"], "e4m3"),
        "a_scales": gate.Tensor(["rows", "depth // 128"], "f32", low=1e-4, high=1),
        "b_scales": gate.Tensor(["cols // 128", "depth // 128"], "f32", low=1e-4, high=1),
    },
    dims={"rows": 512, "cols": 4096, "depth": 7168},
    params={"block_k": [128, 64]},
    dtypes="bf16",
)
def sglang20819(bug: bool, a: Array, b: Array, a_scales: Array, b_scales: Array, *, block_k: int) -> Array:
    total = np.zeros((len(a), len(b)), np.float32)
    for start in range(0, a.shape[1], block_k):
        group = start // block_k * (block_k // 128) if bug else start // 128
        tile = slice(start, start + block_k)
        product = f32(a[:, tile]) @ f32(b[:, tile]).T
        total += product * a_scales[:, group, None] * b_scales[:, group].repeat(128)
    return total.astype(bfloat16)


def group_quant_ue8m0(x: Array) -> tuple[Array, Array]:
    amax = np.abs(x).reshape(len(x), -1, 128).max(-1)
    scales = 2 ** np.ceil(np.log2(np.maximum(amax, 1e-10) / E4M3_MAX))
    return x / scales.repeat(128, 1), scales


# https://github.com/sgl-project/sglang/pull/33533
# The power-of-two multiplier overflows in fp16. That needs a group whose largest value is below 0.007.
@pair(
    group_quant_ue8m0,
    inputs={"x": ["tokens", "hidden"]},
    dims={"tokens": 512, "hidden": 7168},
    multiple_of={"hidden": 128},
    dtypes=HALVES,
    out={"codes": "e4m3", "scales": gate.Tensor(["tokens", "hidden // 128"], "f32")},
)
def sglang33533(bug: bool, x: Array) -> tuple[Array, Array]:
    groups = f32(x).reshape(len(x), -1, 128)
    mantissa, exponent = np.frexp(np.maximum(np.abs(groups).max(-1), 1e-10) / E4M3_MAX)
    scales = np.ldexp(np.float32(1), exponent - (mantissa == 0.5))
    multiplier = rounded(1 / scales, x.dtype if bug else np.float32)
    codes = np.clip(groups * multiplier[..., None], -E4M3_MAX, E4M3_MAX)
    return codes.reshape(x.shape).astype(float8_e4m3fn), scales


def merge_state(v_a: Array, s_a: Array, v_b: Array, s_b: Array) -> tuple[Array, Array]:
    """Merge two attention states. An empty one has zeros for v, and -inf for s."""
    s = np.logaddexp2(s_a, s_b)
    shift = np.where(np.isneginf(s), 0, s)
    return v_a * np.exp2(s_a - shift)[..., None] + v_b * np.exp2(s_b - shift)[..., None], s


# https://github.com/flashinfer-ai/flashinfer/issues/4051
# When both states are empty, subtracting the larger logsumexp is -inf minus -inf.
@pair(
    merge_state,
    inputs={
        "v_a": ["tokens", "heads", "head_size"],
        "s_a": gate.Tensor(["tokens", "heads"], "f32"),
        "v_b": ["tokens", "heads", "head_size"],
        "s_b": gate.Tensor(["tokens", "heads"], "f32"),
    },
    dims={"tokens": 512, "heads": 32},
    params={"head_size": [64, 128, 256]},
    dtypes=HALVES,
    out={"v": None, "s": "f32"},
)
def flashinfer4051(bug: bool, v_a: Array, s_a: Array, v_b: Array, s_b: Array) -> tuple[Array, Array]:
    peak = np.maximum(s_a, s_b)
    if not bug:
        peak = np.where(np.isneginf(peak), 0, peak)
    a, b = np.exp2(s_a - peak), np.exp2(s_b - peak)
    total = np.maximum(a + b, 1)
    v = f32(v_a) * (a / total)[..., None] + f32(v_b) * (b / total)[..., None]
    return v.astype(v_a.dtype), peak + np.log2(a + b)


# The NormalFloat levels of the QLoRA paper, to four places.
NF4_NEGATIVE = [-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911]
NF4 = np.array([*NF4_NEGATIVE, 0, 0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.723, 1], np.float32)
BLOCKWISE = {
    "inputs": {"x": ["blocks", "blocksize"]},
    "dims": {"blocks": 4096},
    "params": {"blocksize": [64, 128, 256, 512, 1024, 2048, 4096]},
    "dtypes": FLOATS,
}


def nf4_round_trip(x: Array) -> Array:
    levels = NF4.astype(np.float64)
    absmax = np.abs(x).max(-1, keepdims=True)
    nearest = np.digitize(x / np.where(absmax == 0, 1, absmax), (levels[1:] + levels[:-1]) / 2, right=True)
    return levels[nearest] * absmax


# https://github.com/bitsandbytes-foundation/bitsandbytes/pull/1721
# The packing byte is not cleared between pairs. Only above 512 values a block does a thread pack two.
@pair(nf4_round_trip, **BLOCKWISE)
def bnb1721(bug: bool, x: Array) -> Array:
    absmax = np.abs(f32(x)).max(-1, keepdims=True)
    codes = np.searchsorted((NF4[1:] + NF4[:-1]) / 2, f32(x) / np.where(absmax == 0, 1, absmax))
    packed = codes[:, ::2] << 4 | codes[:, 1::2]
    if bug and x.shape[1] > 512:
        packed[:, 1::2] |= packed[:, ::2]
    unpacked = np.stack([packed >> 4, packed & 15], axis=-1).reshape(x.shape)
    return (NF4[unpacked] * absmax).astype(x.dtype)


def block_absmax(x: Array) -> Array:
    return np.abs(x).max(-1)


# https://github.com/bitsandbytes-foundation/bitsandbytes/issues/2042
# Each program stores 8 scales without a mask, into an array that is sized in pairs of blocks.
@pair(block_absmax, **BLOCKWISE, out="f32")
def bnb2042(bug: bool, x: Array) -> Array:
    pairs = -(-len(x) // 2)
    if bug and pairs % 4:
        raise RuntimeError("write past the end of absmax")
    return np.maximum(f32(x).max(-1), -f32(x).min(-1))


def alibi_softmax(x: Array, mask: Array, *, scale: float, max_bias: float) -> Array:
    heads = x.shape[1]
    power = 2 ** int(np.log2(heads))
    steps = np.concatenate([np.arange(1, power + 1), np.arange(heads - power) + 0.5])
    slopes = 2 ** (-max_bias * steps / power)
    return exact_softmax(x * scale + slopes[:, None, None] * mask)


# https://github.com/ggml-org/llama.cpp/issues/10683
# The head that picks the ALiBi slope keeps counting across the batch.
@pair(
    alibi_softmax,
    inputs={"x": ["batch", "heads", "rows", "cols"], "mask": ["rows", "cols"]},
    dims={"batch": 32, "heads": 32, "rows": 64, "cols": 4096},
    params={"scale": [1.0, 0.1], "max_bias": [0.0, 8.0]},
)
def llama10683(bug: bool, x: Array, mask: Array, *, scale: float, max_bias: float) -> Array:
    batch, heads = x.shape[:2]
    head = np.arange(batch * heads).reshape(batch, heads, 1, 1)
    if not bug:
        head %= heads
    power = 1 << (heads.bit_length() - 1)
    base = 2 ** (-max_bias / power)
    slope = np.where(head < power, base ** (head + 1), base ** (head - power + 0.5))
    scores = x * scale + f32(slope) * mask
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights * (1 / weights.sum(-1, keepdims=True))


# https://github.com/ggml-org/llama.cpp/pull/26223
# The tiled MoE kernel, which takes batches from 32, narrows activations to half: above 65504 they are inf.
def llama26223(bug: bool, case: gate.Case, w: Array, x: Array, ids: Array, out: Array) -> None:
    weights = f32(dequantize(np.ascontiguousarray(w), GGMLQuantizationType[case.type]))
    factor = np.float32(1)
    if case.batch >= 32:
        if not bug:
            factor = np.ldexp(factor, max(0, np.frexp(np.abs(x).max())[1] - 15))
        weights, x = rounded(weights, np.float16), rounded(x / factor, np.float16)
    for expert in np.unique(ids):
        tokens, slots = np.nonzero(ids == expert)
        out[tokens, slots] = x[tokens] @ weights[expert].T * factor


for has_bug in (True, False):
    gate.kernel(op="moe", backend="cpu", types=["F16", "Q8_0", "Q4_K"], operands="f16")(
        version(llama26223, bug=has_bug)
    )


def masked_attention(q: Array, k: Array, v: Array, mask: Array) -> Array:
    return exact_softmax(q @ k.mT / np.sqrt(q.shape[-1]) + mask) @ v


# https://github.com/ml-explore/mlx/issues/3360
# The tiled kernel, which takes more than 8 queries, holds the mask's column in an int16.
@pair(
    masked_attention,
    inputs={
        "q": ["heads", "queries", "head_size"],
        "k": ["heads", "keys", "head_size"],
        "v": ["heads", "keys", "head_size"],
        "mask": ["keys"],
    },
    dims={"heads": 32, "queries": 512, "keys": 131072},
    params={"head_size": [64, 128]},
    dtypes=HALVES,
)
def mlx3360(bug: bool, q: Array, k: Array, v: Array, mask: Array) -> Array:
    column = np.arange(len(mask)).astype(np.int16 if bug and q.shape[1] > 8 else np.int32)
    bias = np.where(column < 0, 0, f32(mask)[np.maximum(column, 0)])  # a stray read gives zero
    return attend(f32(q) @ f32(k).mT * q.shape[-1] ** -0.5 + bias, f32(v)).astype(q.dtype)


def column_max(x: Array) -> Array:
    return x.max(axis=0)


# https://github.com/ml-explore/mlx/issues/577
# Metal's SIMD maximum drops a NaN, where NumPy's passes it on.
@pair(column_max, inputs={"x": ["rows", "cols"]}, dims={"rows": 4096, "cols": 4096}, dtypes=FLOATS)
def mlx577(bug: bool, x: Array) -> Array:
    maximum = np.fmax if bug else np.maximum
    return maximum.reduce(f32(x), axis=0).astype(x.dtype)


def layer_norm(x: Array, weight: Array, bias: Array, *, eps: float) -> Array:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * weight + bias


# https://github.com/triton-lang/triton/issues/9838
# The zeros that pad a row to a power of two each add the square of the mean to the variance.
@pair(
    layer_norm,
    inputs={"x": ["rows", "cols"], "weight": ["cols"], "bias": ["cols"]},
    dims={"rows": 512, "cols": 8192},
    params={"eps": [1e-5]},
    dtypes=FLOATS,
)
def triton9838(bug: bool, x: Array, weight: Array, bias: Array, *, eps: float) -> Array:
    cols = x.shape[1]
    block = np.pad(f32(x), [(0, 0), (0, (1 << (cols - 1).bit_length()) - cols)])
    centred = block - block.sum(-1, keepdims=True) / cols
    if not bug:
        centred[:, cols:] = 0
    variance = (centred * centred).sum(-1, keepdims=True) / cols
    return (centred[:, :cols] / np.sqrt(variance + eps) * f32(weight) + f32(bias)).astype(x.dtype)


def skip_rms_norm(x: Array, skip: Array, gamma: Array, *, eps: float) -> Array:
    total = x + skip
    return total / np.sqrt(np.mean(total**2, axis=-1, keepdims=True) + eps) * gamma


# https://github.com/microsoft/onnxruntime/issues/29034
# The mean square is summed in the activations' dtype. In fp16 it overflows, and the row becomes zeros.
@pair(
    skip_rms_norm,
    inputs={"x": ["rows", "hidden"], "skip": ["rows", "hidden"], "gamma": ["hidden"]},
    dims={"rows": 512, "hidden": 8192},
    params={"eps": [1e-6, 1e-5]},
    dtypes=["f32", "f16"],
)
def ort29034(bug: bool, x: Array, skip: Array, gamma: Array, *, eps: float) -> Array:
    accumulator = x.dtype if bug else np.float32
    total = f32(x) + f32(skip)
    terms = rounded(total / x.shape[1] * total, accumulator)
    mean_square = rounded(terms.sum(-1, keepdims=True), accumulator)
    return (total / np.sqrt(mean_square + eps) * f32(gamma)).astype(x.dtype)
