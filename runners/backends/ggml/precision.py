"""The least accurate that a ggml backend may be: a ceiling for each kind of op and weight type.

A backend picks among kernels by device, shape and version, and a change may move those choices. So a ceiling
allows what any of them does, at any size. `gate compare` sees a loss of accuracy inside it.
"""

import platform
from dataclasses import dataclass
from typing import Literal

from gate.reference.block_formats import GGUF_TYPES, SUPERBLOCK, Format
from gate.runners.backends import cpu

Arithmetic = Literal[
    "exact",  # it copies, converts or decodes
    "float",  # float32 arithmetic and functions
    "gelu",  # the same, but the CPU looks it up in a table from float16 to float16
    "product",  # of weights, with a proved bound
    "attention",  # over a cache, with a proved bound
    "half",  # products with an estimated bound, whose values may all be held in float16
]
BUILT_IN: dict[str, Arithmetic] = {
    **dict.fromkeys(("convert", "quantize", "dequantize"), "exact"),
    **dict.fromkeys(("softmax", "rms_norm", "silu", "rope"), "float"),
    **dict.fromkeys(("matmul", "moe"), "product"),
    "gelu": "gelu",
    "attention": "attention",
}
# Their elementwise kernels compute in float32. Another backend's may use float16.
_FLOAT32_GPUS = ("ggml-cuda", "ggml-rocm", "ggml-musa", "ggml-vulkan", "ggml-metal")


@dataclass(frozen=True)
class Ceiling:
    """The precision keywords of `gate.kernel`."""

    operands: tuple[str, ...] = ("f32",)
    accumulate: str = "f32"
    compute: str | None = None
    fast_math: bool = False


def ceiling(backend: str, arithmetic: Arithmetic, fmt: Format) -> Ceiling:
    is_forks_own = fmt.name not in GGUF_TYPES
    if arithmetic == "exact" or backend == "ggml-blas":  # which decodes the weights and calls sgemm
        return Ceiling()
    if arithmetic == "product":
        return _cpu_product(fmt) if backend == "ggml-cpu" and not is_forks_own else _gpu_product(fmt)
    if arithmetic == "attention":  # values may be summed in float16, and q quantised as for a product
        return Ceiling(("f16",) if fmt.block == 1 else ("f16", "q8_1" if is_forks_own else "int8"), "f16")
    if backend == "ggml-cpu":
        return Ceiling(compute=None if arithmetic == "float" else "f16")
    is_half = arithmetic == "half" or backend not in _FLOAT32_GPUS
    return Ceiling(compute="f16" if is_half else None, fast_math=True)


def _int8(fmt: Format) -> str:
    """Only a type with an offset needs the block sum of Q8_1, whose float16 limits the range."""
    return "q8_1" if fmt.code_bits or fmt.name not in GGUF_TYPES else "int8"


def _cpu_product(fmt: Format) -> Ceiling:
    """Activations are converted to the weights' own float type, or to int8."""
    if fmt.name == "F16":
        return Ceiling(("f16",), "f16" if _has_half_arithmetic() else "f32")
    if fmt.block == 1:
        return Ceiling(("bf16",) if fmt.name == "BF16" else ("f32",))
    return Ceiling(("int8" if fmt.block == SUPERBLOCK else _int8(fmt),))  # Q8_K's block sums are integers


def _has_half_arithmetic() -> bool:
    """ggml adds in float16 on Arm and RISC-V, and on x86 only with AVX512-FP16."""
    return platform.machine().lower() not in ("x86_64", "amd64") or "avx512_fp16" in cpu.devices()[0].features


def _gpu_product(fmt: Format) -> Ceiling:
    """Weights may be decoded into float16 tiles, which are summed in float16 too."""
    if fmt.name == "BF16":  # cuBLAS is asked for a bfloat16 result
        return Ceiling(("bf16",), compute="bf16")
    if fmt.name == "F8_E4M3":  # FP8 tensor cores need both operands in it
        return Ceiling(("f16", "fp8"), "f16")
    if fmt.block == 1:
        return Ceiling(("f16",) if fmt.name == "F16" else ("tf32", "f16"), "f16")
    return Ceiling(("f16", _int8(fmt), "rescaled"), "f16")
