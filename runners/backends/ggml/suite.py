"""The suite of `gate run --ggml DIR`: every op and type, on every backend of that build."""

from functools import partial
from itertools import product

from gate.engine.declaration import Limit, Route
from gate.engine.ops import BUILT_IN_OPS
from gate.engine.suite import kernel
from gate.reference.formats import GGUF_TYPES, gguf_format
from gate.runners.backends.ggml.library import load
from gate.runners.backends.ggml.models import PRODUCTS, Model, model
from gate.runners.backends.ggml.ops import KERNELS

BLAS_LIMITS = dict.fromkeys(("rows", "cols", "batch"), Limit(min=32))  # it declines anything smaller


def declare(folder: str) -> None:
    library = load(folder)
    types = [name for name in GGUF_TYPES if name in library.types]
    for backend in library.backends():
        for op in ["matmul"] if backend == "ggml-blas" else KERNELS:
            declare_op(Route("ggml", (folder, backend)), backend, op, types)


def declare_op(route: Route, backend: str, op: str, types: list[str]) -> None:
    by_model: dict[Model, list[str]] = {}
    for name in types:
        if name in (BUILT_IN_OPS[op].types or types):
            by_model.setdefault(model(backend, op, gguf_format(name)), []).append(name)
    limits = BLAS_LIMITS if backend == "ggml-blas" else None
    for function, (precision, names) in product(KERNELS[op], by_model.items()):
        declared = partial(kernel, op=op, backend=backend, limits=limits, route=route, **vars(precision))
        if backend == "ggml-vulkan" and op in PRODUCTS:
            # Padded rows are first copied into scratch buffers, and only for float types. That path has
            # faults of its own, so it gets a test of its own.
            declared(types=names)(function)
            if floats := [name for name in names if gguf_format(name).block == 1]:
                declared(types=floats, layouts="strided", name=f"{function.__name__}_padded")(function)
        else:
            declared(types=names, layouts=_layouts(backend, op))(function)


def _layouts(backend: str, op: str) -> tuple[str, ...]:
    """Views with padded rows, for the backends that are known to decline those that they cannot take.

    GPU backends need aligned tensors, and ggml_soft_max asserts that its input is contiguous.
    """
    strided = ("strided",) if backend in ("ggml-cpu", "ggml-vulkan") and op != "softmax" else ()
    return ("contiguous", *strided, *(("offset",) if backend == "ggml-cpu" else ()))
