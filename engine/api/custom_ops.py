"""`gate.op` and `gate.block_format`, with which a suite adds its own ops and weight formats."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from gate.engine.api.declaration import as_tuple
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
    """Add a weight format for `dequantize`, `matmul`, `moe` and `attention` kernels, and return its name.

    - `name`: what kernels list in `types`. It cannot be one of GGUF's own.
    - `block`: the number of values in a block, a multiple of 32.
    - `block_bytes`: the size of a packed block.
    - `decode`: turns uint8 `(n, block_bytes)` into floats `(n, block)`. It defines what is correct.
    - `encode`: does the reverse. It is used only to make test data.
    - `mixes`: the width of an orthonormal rotation in `decode`, such as a Walsh-Hadamard transform.
      The bound then scales with the length of each group of that many values, and not with each value.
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
    """Add an op, named after the decorated function, which is its reference.

    The function gets `(case, *inputs)`, with floats as float64, and returns a `gate.Answer`. It runs in a
    separate process from the kernels. If it raises, the test is an `error`.

    - `dims`: each dimension's name and largest size, as `{"rows": 64, "cols": 4096}`.
    - `inputs`: each input's name and axes, in the kernel's order, as `{"x": ["rows", "cols"]}`. An input
      is float32 unless it is given as a `gate.Tensor`.
    - `out`: the axes of the float32 output.
    - `multiple_of`: for any dimension, a number that its sizes must be a multiple of.
    - `params`: each parameter's name and its values to test, simplest first.
    - `fill`: `fill(case, rng)` returns a dict of input arrays, by name. gate generates the float32 and
      packed inputs that it leaves out.
    """
    steps = dict(multiple_of or {})
    values = {name: tuple(given) for name, given in (params or {}).items()}
    for name in (*dims, *values, *inputs):
        if not name.isidentifier() or name in (*_CASE_FIELDS, "out"):
            raise UsageError(f"{name!r} cannot name a dimension, parameter or input")
    for name in steps.keys() - dims.keys():
        raise UsageError(unknown("dimension", name, dims))
    sizes = (*dims.values(), *steps.values())
    if not all(isinstance(size, int) and 0 < size <= MAX_DIMENSION for size in sizes):
        raise UsageError(f"sizes in dims and multiple_of must be integers from 1 to {MAX_DIMENSION:,}")
    if not inputs or not all(values.values()):
        raise UsageError("an op needs at least one input, and each parameter at least one value")
    if "origin" in inputs:
        raise UsageError("a saved case uses the name 'origin'; give that input another")
    tensors = {name: _tensor(name, axes, dims) for name, axes in inputs.items()}
    packed = {tensor.axes[-1] for tensor in tensors.values() if tensor.dtype == "packed"}
    all_dims = tuple(Dim(name, high, steps.get(name, 1), name in packed) for name, high in dims.items())
    output = _tensor("out", as_tuple(out), dims)

    def declare(reference: Reference) -> Reference:
        name = checked_name("the op's name", reference.__name__)
        if name in BUILT_IN_OPS:
            raise UsageError(f"{name} is one of gate's own ops; give the reference another name")
        description = OpDescription(name, all_dims, tensors, output, values)
        suite = current_suite()
        suite.ops.append(description)
        suite.catalog.own_ops[name] = description.build(reference, fill)
        return reference

    return declare


def _tensor(name: str, given: Axes, dims: Mapping[str, int]) -> Tensor:
    axes, dtype = (given.axes, given.dtype) if isinstance(given, Tensor) else (given, "float32")
    tensor = Tensor(as_tuple(axes), dtype)
    if not tensor.axes:
        raise UsageError(f"{name} needs at least one axis")
    if dtype not in _INPUT_DTYPES:
        raise UsageError(unknown(f"dtype of {name}", dtype, _INPUT_DTYPES))
    for axis in set(tensor.axes) - dims.keys():
        raise UsageError(unknown(f"axis of {name}", axis, dims))
    return tensor
