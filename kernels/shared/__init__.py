"""What the bundled kernels of all backends share. The headers here compile as both CUDA and GLSL."""

from gate import Buffer, Case

# In the order of their numbers in blocks.h.
FLOAT_TYPES = ("F32", "F16", "BF16")
_K_TYPES = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")
BLOCK_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4", *_K_TYPES)
TYPES = FLOAT_TYPES + BLOCK_TYPES
CACHE_TYPES = ("F16", "Q8_0")
LAYOUTS = ("contiguous", "strided", "offset")

RUN = 16  # weights that blocks.h decodes at a time
WIDEST_SPAN = 64  # weights that a lane takes at a time, in spans.h
SPAN_ALIGNMENTS = {"Q4_0": 4, "Q8_0": 4, "Q4_K": 16} | dict.fromkeys(FLOAT_TYPES, 16)  # in bytes
STAGERS = 256  # threads that bring activations into shared memory, in staging.h
# About what a large card runs at once. More blocks would only stage the same activations again.
MAX_MATVEC_THREADS = 1 << 17
INT8_BLOCK, INT8_BLOCK_BYTES = 32, 36  # 32 codes and a float32 scale
MAX_TOKENS = 8  # for matrix-vector kernels; larger batches go to a GEMM
WIDEST_HEAD = 1024  # attention gives each run of a head to one of at least 64 threads
MAX_GROUPS = 65_535  # in one launch, of a kernel that loops over its work


def type_number(case: Case) -> int:
    return TYPES.index(case.type)


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def is_aligned(matrix: Buffer, nbytes: int = 16) -> bool:
    """Whether each row starts at a multiple of `nbytes`."""
    return all(elements * matrix.itemsize % nbytes == 0 for elements in (matrix.offset, matrix.stride))


def has_aligned_spans(case: Case, w: Buffer, x: Buffer) -> bool:
    """Whether a matrix-vector kernel can load whole spans, as ALIGNED in spans.h requires."""
    if case.type not in SPAN_ALIGNMENTS or case.cols % WIDEST_SPAN:
        return False
    return is_aligned(w, SPAN_ALIGNMENTS[case.type]) and is_aligned(x)


def span_variant(aligned: bool) -> str:
    return "aligned spans" if aligned else "any alignment"


def groups(items: int, per_group: int = 1) -> int:
    return min(ceil_div(items, per_group), MAX_GROUPS)
