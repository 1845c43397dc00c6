"""The suite of `gate run --ggml DIR`: every op and type, on every backend of that build."""

from collections.abc import Sequence
from functools import partial
from itertools import product

from gate.engine.api.declaration import Limit, Route
from gate.engine.api.kernel import current_suite, kernel
from gate.engine.errors import UsageError, unknown
from gate.engine.ops.base import Op
from gate.engine.ops.registry import BUILT_IN_OPS
from gate.reference.block_formats import GGUF_TYPES, Format, gguf_format
from gate.runners.backends.ggml.graph import KERNELS
from gate.runners.backends.ggml.library import load
from gate.runners.backends.ggml.precision import PRODUCTS, BackendPrecision, backend_precision

CACHE_TYPES = ("F16", "Q8_0")  # those whose precision in each backend is known
BLAS_LIMITS = dict.fromkeys(("rows", "cols", "batch"), Limit(min=32))  # it declines anything smaller


def declare(folder: str, *, kv_cache: Sequence[str] = ()) -> None:
    library, custom = load(folder), current_suite().catalog.own_formats
    for name in set(kv_cache) - custom.keys():
        raise UsageError(unknown("block format in kv_cache", name, custom))
    library.add_types(list(custom.values()))
    gguf = [gguf_format(name) for name in GGUF_TYPES if name in library.types]
    for backend in library.backends():
        for op in ["matmul"] if backend == "ggml-blas" else KERNELS:
            added = [fmt for fmt in custom.values() if op != "attention" or fmt.name in kv_cache]
            declare_op(Route("ggml", (folder, backend)), backend, op, gguf + added)


def declare_op(route: Route, backend: str, op: str, formats: list[Format]) -> None:
    by_precision: dict[BackendPrecision, list[str]] = {}
    for fmt in formats:
        if _takes(BUILT_IN_OPS[op], fmt):
            by_precision.setdefault(backend_precision(backend, op, fmt), []).append(fmt.name)
    float_types = {fmt.name for fmt in formats if fmt.block == 1}
    limits = BLAS_LIMITS if backend == "ggml-blas" else None
    for function, (precision, names) in product(KERNELS[op], by_precision.items()):
        declared = partial(kernel, op=op, backend=backend, limits=limits, route=route, **vars(precision))
        if backend == "ggml-vulkan" and op in PRODUCTS:
            # Padded rows are first copied into scratch buffers, and only for float types. That path has
            # faults of its own, so it gets a test of its own.
            declared(types=names)(function)
            if floats := [name for name in names if name in float_types]:
                declared(types=floats, layouts="strided", name=f"{function.__name__}_padded")(function)
        else:
            declared(types=names, layouts=_layouts(backend, op))(function)


def _takes(op: Op, fmt: Format) -> bool:
    types = CACHE_TYPES if op.name == "attention" else op.types or GGUF_TYPES
    return fmt.name in types if fmt.name in GGUF_TYPES else op.reads_packed


def _layouts(backend: str, op: str) -> list[str]:
    """Views with padded rows, for the backends that are known to decline those that they cannot take.

    GPU backends need aligned tensors, and ggml_soft_max asserts that its input is contiguous.
    """
    layouts = ["contiguous"]
    if backend in ("ggml-cpu", "ggml-vulkan") and op != "softmax":
        layouts.append("strided")
    if backend == "ggml-cpu":
        layouts.append("offset")
    return layouts
