"""`gate.op` and `gate.block_format`: how a suite adds its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from gate.engine.api.kernel import checked_name, current_suite
from gate.engine.errors import UsageError, unknown
from gate.engine.ops.base import Dim, Tensor
from gate.engine.ops.custom import FormatDescription, OpDescription
from gate.engine.ops.registry import BUILT_IN_OPS
from gate.reference.block_formats import GGUF_TYPES
from gate.reference.floats import Array
from gate.reference.ops.custom import Answer

Reference = TypeVar("Reference", bound=Callable[..., Answer])
Axes = Sequence[str] | Tensor

_CASE_FIELDS = ("op", "type", "shape", "params", "layout", "profile", "seed")
_INPUT_DTYPES = ("float32", "int32", "packed")
MAX_DIMENSION = 1 << 20


def block_format(
    name: str,
    *,
    block: int,
    block_bytes: int,
    decode: Callable[[Array], Array],
    encode: Callable[[Array], Array],
    mixes: int = 1,
) -> str:
    """Add a type that dequantize, matmul, moe and attention kernels can name, and return its name.

    `decode` turns uint8 (n, block_bytes) into floats (n, block), and defines what is correct. `encode`
    does the reverse; it only makes test data. `mixes` is the width of an orthonormal rotation in `decode`.
    """
    if checked_name("the format's name", name).upper() in GGUF_TYPES:
        raise UsageError(f"{name} is one of GGUF's own types; choose another name")
    if not all(isinstance(size, int) and 0 < size <= 1 << 16 for size in (block, block_bytes, mixes)):
        raise UsageError("block, block_bytes and mixes must be integers from 1 to 65,536")
    if block % 32 or block % mixes:
        raise UsageError(f"block is {block}; it must be a multiple of 32 and of mixes")
    description = FormatDescription(name, block, block_bytes, mixes)
    suite = current_suite()
    suite.formats.append(description)
    suite.catalog.own_formats[name] = description.build(decode, encode)
    return name


def op(
    *,
    dims: Mapping[str, int],
    inputs: Mapping[str, Axes],
    out: Sequence[str],
    multiple_of: Mapping[str, int] | None = None,
    params: Mapping[str, Sequence[int | float | str]] | None = None,
    fill: Callable[..., Mapping[str, Any]] | None = None,
) -> Callable[[Reference], Reference]:
    """Add an op named after the decorated reference, which gets `(case, *inputs)` in float64.

    `dims` gives each dimension's largest size, and `inputs` and `out` give each array's axes.
    """
    steps, values = dict(multiple_of or {}), {name: tuple(given) for name, given in (params or {}).items()}
    for name in (*dims, *values, *inputs):
        if not name.isidentifier() or name in (*_CASE_FIELDS, "out"):
            raise UsageError(f"{name!r} cannot name a dimension, parameter or input")
    for name in steps.keys() - dims.keys():
        raise UsageError(unknown("dimension", name, dims))
    if not all(
        isinstance(size, int) and 0 < size <= MAX_DIMENSION for size in (*dims.values(), *steps.values())
    ):
        raise UsageError(f"sizes in dims and multiple_of must be integers from 1 to {MAX_DIMENSION:,}")
    if not inputs or not all(values.values()):
        raise UsageError("an op needs at least one input, and each parameter at least one value")
    tensors = {name: _tensor(name, axes, dims) for name, axes in inputs.items()}
    packed = {tensor.axes[-1] for tensor in tensors.values() if tensor.dtype == "packed"}
    all_dims = tuple(Dim(name, high, steps.get(name, 1), name in packed) for name, high in dims.items())
    result = _tensor("out", tuple(out) if not isinstance(out, str) else out, dims)

    def declare(reference: Reference) -> Reference:
        name = checked_name("the op's name", reference.__name__)
        if name in BUILT_IN_OPS:
            raise UsageError(f"{name} is one of gate's own ops; give the reference another name")
        description = OpDescription(name, all_dims, tensors, result, values)
        suite = current_suite()
        suite.ops.append(description)
        suite.catalog.own_ops[name] = description.build(reference, fill)
        return reference

    return declare


def _tensor(name: str, given: Axes, dims: Mapping[str, int]) -> Tensor:
    axes, dtype = (given.axes, given.dtype) if isinstance(given, Tensor) else (given, "float32")
    tensor = Tensor((axes,) if isinstance(axes, str) else tuple(axes), dtype)
    if not tensor.axes:
        raise UsageError(f"{name} needs at least one axis")
    if dtype not in _INPUT_DTYPES:
        raise UsageError(unknown(f"dtype of {name}", dtype, _INPUT_DTYPES))
    for axis in set(tensor.axes) - dims.keys():
        raise UsageError(unknown(f"axis of {name}", axis, dims))
    return tensor
