"""The precision of each ggml backend, as its source has it. File names are those under ggml/src.

A backend picks among several kernels by device, shape and build flags. Its precision here allows the
roundings of every kernel that it may pick for an op, a type and a batch size.
"""

import platform
from collections.abc import Callable
from dataclasses import dataclass

from gate.engine.api.declaration import Override
from gate.reference.block_formats import GGUF_TYPES, SUPERBLOCK, Format
from gate.reference.precision import INT8_RUN
from gate.runners.backends import cpu

CUDA_FAMILY = ("ggml-cuda", "ggml-rocm", "ggml-musa")  # all are built from ggml-cuda
PRODUCTS = ("matmul", "moe")
FEW_TOKENS = 8  # the most that the GPU backends give to their matrix-vector kernels


@dataclass(frozen=True)
class BackendPrecision:
    """The precision keywords of `gate.kernel`."""

    operands: tuple[str, ...] = ("f32",)
    accumulate: str = "f32"
    activation_block: int = INT8_RUN
    overrides: tuple[Override, ...] = ()


EXACT = BackendPrecision()


def _from_batch(batch: int, operands: tuple[str, ...], accumulate: str = "f32") -> tuple[Override, ...]:
    return (Override(min_batch=batch, operands=operands, accumulate=accumulate),)


def _int8(fmt: Format) -> str:
    """Only a type with an offset needs the block sum of Q8_1, whose float16 limits the range."""
    return "q8_1" if fmt.code_bits else "int8"


def _has_half_arithmetic() -> bool:
    """ggml-cpu/simd-mappings.h adds in float16 on ARM and RISC-V, and on x86 only with AVX512-FP16."""
    return platform.machine().lower() not in ("x86_64", "amd64") or "avx512_fp16" in cpu.devices()[0].features


def _cpu(op: str, fmt: Format) -> BackendPrecision:
    if op == "gelu":  # vec.h looks it up in a table from float16 to float16
        return BackendPrecision(("f16",))
    if op == "attention":  # ops.cpp converts q as for a product, and sums an F16 cache's values in float16
        return BackendPrecision(("f16",), "f16") if fmt.name == "F16" else BackendPrecision(("int8",))
    if op not in PRODUCTS:
        return EXACT
    # Activations are converted to the weights' `vec_dot_type` in ggml-cpu.c.
    if fmt.block == 1:
        accumulate = "f16" if fmt.name == "F16" and _has_half_arithmetic() else "f32"
        return BackendPrecision((fmt.name.lower(),), accumulate)
    if fmt.block == SUPERBLOCK:  # Q8_K, whose block sums are integers
        return BackendPrecision(("int8",), activation_block=SUPERBLOCK)
    return BackendPrecision(("q8_1" if fmt.name in ("Q4_1", "Q5_1") else "int8",))


def _blas(op: str, fmt: Format) -> BackendPrecision:
    """ggml-blas.cpp decodes the weights to float32 and calls sgemm."""
    return EXACT


def _vulkan(op: str, fmt: Format) -> BackendPrecision:
    if op == "attention":  # flash_attn.comp keeps its output in float16, and may quantise q for Q8_0 keys
        return BackendPrecision(("f16",) if fmt.block == 1 else ("f16", "int8"), "f16")
    if op not in PRODUCTS:
        return EXACT
    # mul_mat_vec*.comp works in float32 and mul_mm.comp on float16 tiles, which it also sums in float16.
    # F32 weights get such sums when they are converted first: for coopmat2, or for their padded rows.
    # With integer dot products, either shader may give way to one for Q8_1.
    many = FEW_TOKENS + 1
    if fmt.name == "BF16":  # ggml_vk_use_mul_mat_vec_id leaves this type out
        return BackendPrecision(overrides=_from_batch(1 if op == "moe" else many, ("bf16",)))
    if fmt.name.startswith(("Q", "IQ1", "MXFP4")):  # the types that vulkan-shaders-gen.cpp pairs with Q8_1
        return BackendPrecision((_int8(fmt),), overrides=_from_batch(many, ("f16", _int8(fmt)), "f16"))
    return BackendPrecision(overrides=_from_batch(many, ("f16",), "f16"))


def _cuda(op: str, fmt: Format) -> BackendPrecision:
    if op == "attention":  # fattn-*.cuh sum values in half2, and the vector kernel quantises q
        return BackendPrecision(("f16",) if fmt.block == 1 else ("f16", "int8"), "f16")
    if op not in PRODUCTS:
        return EXACT
    if fmt.name == "F32":  # common.cuh puts cuBLAS in TF32 mode, and it takes odd rows at any batch size
        return BackendPrecision(("tf32",))
    if fmt.name == "F16":  # mmvf.cu and cuBLAS sum in float16
        return BackendPrecision(("f16",), "f16")
    if fmt.name == "BF16":  # graph.py declines all but the cases that mmvf.cu takes
        return BackendPrecision(("bf16",))
    # mmvq.cu and mmq.cu quantise to Q8_1, for Q2_K in blocks of 64. Otherwise the weights are decoded
    # for cuBLAS, which sums in float16. Experts may leave mmvq.cu at any batch size above one.
    many = 2 if op == "moe" else FEW_TOKENS + 1
    return BackendPrecision(
        (_int8(fmt),),
        activation_block=64 if fmt.name == "Q2_K" else INT8_RUN,
        overrides=_from_batch(many, ("f16", _int8(fmt)), "f16"),
    )


def _metal(op: str, fmt: Format) -> BackendPrecision:
    if op == "attention":  # FA_TYPES in ggml-metal.metal: half operands and float sums
        return BackendPrecision(("f16",))
    if op not in PRODUCTS:
        return EXACT
    # kernel_mul_mm multiplies half tiles into float sums: past 8 tokens, or from 32 for experts.
    tiles = ("bf16",) if fmt.name == "BF16" else ("f16",)
    return BackendPrecision(overrides=_from_batch(32 if op == "moe" else FEW_TOKENS + 1, tiles))


def _unknown(op: str, fmt: Format) -> BackendPrecision:
    """For a backend that gate does not know: allow whatever any known one does."""
    if op in ("convert", "quantize"):
        return EXACT
    if op not in (*PRODUCTS, "attention"):
        return BackendPrecision(("f16",))
    narrow = ("bf16", "f16") if fmt.name == "BF16" else ("tf32", "f16") if fmt.name == "F32" else ("f16",)
    return BackendPrecision(narrow if fmt.block == 1 else (*narrow, "q8_1"), "f16", SUPERBLOCK)


_BY_BACKEND: dict[str, Callable[[str, Format], BackendPrecision]] = {
    "ggml-cpu": _cpu,
    "ggml-blas": _blas,
    "ggml-vulkan": _vulkan,
    "ggml-metal": _metal,
} | dict.fromkeys(CUDA_FAMILY, _cuda)


def backend_precision(backend: str, op: str, fmt: Format) -> BackendPrecision:
    if fmt.name not in GGUF_TYPES and op != "dequantize":  # a fork's own kernels may round as any others do
        return _unknown(op, fmt)
    return _BY_BACKEND.get(backend, _unknown)(op, fmt)
