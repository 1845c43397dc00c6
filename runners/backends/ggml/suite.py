"""The suite of `gate run --ggml DIR`: every op and type, on every backend of that build."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from gate.engine.api.declaration import Limit, Route
from gate.engine.api.kernel import current_suite, kernel
from gate.engine.errors import DeviceUnavailable, UsageError, unknown
from gate.engine.ops.base import Op
from gate.engine.ops.registry import BUILT_IN_OPS
from gate.reference.block_formats import GGUF_TYPES, SUPERBLOCK, Format, gguf_format
from gate.runners.backends.ggml.devices import find_all
from gate.runners.backends.ggml.executor import repacking_buffer_type
from gate.runners.backends.ggml.kernels import KERNELS, REPACKED
from gate.runners.backends.ggml.library import GgmlTensor, InitParams, Library, load
from gate.runners.backends.ggml.ops import NODE_OPS, NodeOp
from gate.runners.backends.ggml.ops.base import EVERY_TYPE
from gate.runners.backends.ggml.precision import BUILT_IN, Arithmetic, Ceiling, ceiling

CACHE_TYPES = ("F16", "Q8_0")
BLAS_LIMITS = dict.fromkeys(("rows", "cols", "batch"), Limit(min=32))  # it declines anything smaller
REPACK_LIMITS = {"rows": Limit(multiple_of=8)}  # it interleaves 4, 8 or more rows


def declare(folder: str, *, kv_cache: Sequence[str] = ()) -> None:
    library, custom = load(folder), current_suite().catalog.own_formats
    for name in set(kv_cache) - custom.keys():
        raise UsageError(unknown("block format in kv_cache", name, custom))
    library.add_types(list(custom.values()))
    gguf = [gguf_format(name) for name in GGUF_TYPES if name in library.types and name not in custom]
    add_node_ops()
    for backend in library.backends():
        route = Route("ggml", (folder, backend))
        for op in ["matmul"] if backend == "ggml-blas" else KERNELS:
            added = [fmt for fmt in custom.values() if op != "attention" or fmt.name in kv_cache]
            declare_op(route, backend, op, gguf, added)
        if backend == "ggml-cpu":
            repacked = _repacked_formats(library, gguf)
            for op, function in REPACKED.items():
                _declare(function, route, backend, "product", repacked, op=op, limits=REPACK_LIMITS)
        if backend != "ggml-blas":
            for node_op in NODE_OPS.values():
                _declare_node_op(route, backend, node_op, gguf)


def add_node_ops() -> None:
    for node_op in NODE_OPS.values():
        current_suite().add_op(node_op.own_op)


def declare_op(route: Route, backend: str, op: str, gguf: list[Format], own: Sequence[Format] = ()) -> None:
    formats = [fmt for fmt in gguf if _takes(BUILT_IN_OPS[op], fmt)]
    if BUILT_IN_OPS[op].reads_packed:
        formats += own
    limits = BLAS_LIMITS if backend == "ggml-blas" else None
    for function in KERNELS[op]:
        declared = partial(_declare, function, route, backend, BUILT_IN[op], op=op, limits=limits)
        if backend == "ggml-vulkan" and BUILT_IN[op] == "product":
            # Padded rows are first copied into scratch buffers, and only for float types. That path has
            # faults of its own, so it gets a test of its own.
            declared(formats)
            floats = [fmt for fmt in formats if fmt.block == 1]
            declared(floats, layouts="strided", name=f"{function.__name__}_padded")
        else:
            declared(formats, layouts=_layouts(backend, op))


def _declare_node_op(route: Route, backend: str, op: NodeOp, gguf: list[Format]) -> None:
    layouts = ["contiguous", "strided"] if op.strided else ["contiguous"]
    if op.types:
        formats = [fmt for fmt in gguf if op.types == EVERY_TYPE or fmt.name in op.types]
    else:
        formats = [gguf_format(dtype.upper()) for dtype in op.dtypes]
    declared = partial(_declare, op.build, route, backend, op.arithmetic, formats, op=op.key, layouts=layouts)
    declared(name=op.name)
    for regime, limits in op.regimes.items():
        declared(name=f"{op.name}_{regime}", limits=limits)


def _declare(
    function: Callable[..., Any],
    route: Route,
    backend: str,
    arithmetic: Arithmetic,
    formats: Sequence[Format],
    **keywords: Any,
) -> None:
    by_ceiling: dict[Ceiling, list[str]] = {}
    for fmt in formats:
        by_ceiling.setdefault(ceiling(backend, arithmetic, fmt), []).append(fmt.name)
    for precision, names in by_ceiling.items():
        kernel(backend=backend, route=route, types=names, **vars(precision), **keywords)(function)


def _takes(op: Op, fmt: Format) -> bool:
    return fmt.name in (CACHE_TYPES if op.name == "attention" else op.types or GGUF_TYPES)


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


def _repacked_formats(library: Library, formats: Sequence[Format]) -> list[Format]:
    """Those that the CPU backend would repack on this machine."""
    api, repacked = library.api, []
    with suppress(DeviceUnavailable):
        (entry, *_), context = find_all(library, "ggml-cpu"), api.init(InitParams(1 << 20, None, True))
        for fmt in formats:
            w, x = (
                GgmlTensor.from_address(
                    api.new_tensor_4d(context, library.types[name].number, SUPERBLOCK, 64, 1, 1)
                )
                for name in (fmt.name, "F32")
            )
            if repacking_buffer_type(library, entry, w, api.apply("mul_mat", context, w, x)):
                repacked.append(fmt)
        api.free(context)
    return repacked
