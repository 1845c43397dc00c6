"""`gate.op` and `gate.block_format`, with which a suite adds its own ops and weight formats."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from gate.engine.api.kernel import Names, Params, checked_name, current_suite, dtype_name, param_values
from gate.engine.api.own_op import OwnOp
from gate.engine.case import Param
from gate.engine.errors import UsageError, unknown
from gate.engine.ops.base import Dim
from gate.engine.ops.custom import Fill, FormatDescription, OpDescription
from gate.engine.ops.registry import BUILT_IN_OPS
from gate.engine.ops.tensor import PACKED, Axis, Tensor, check_axis, divisions_in, names_in
from gate.reference.block_formats import GGUF_TYPES, NEWER_FORMATS
from gate.reference.dtypes import DTYPES
from gate.reference.floats import Array

Reference = TypeVar("Reference", bound=Callable[..., Any])
Axes = Sequence[Axis] | Tensor

# A case has the first seven as attributes, and a saved case has an entry "origin".
RESERVED_NAMES = ("op", "type", "shape", "params", "layout", "profile", "seed", "out", "origin")
MAX_DIMENSION = 1 << 31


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

    - `name`: what kernels list in `types`. It cannot be one of GGUF's own, apart from Q1_0 and Q2_0.
    - `block`: the number of values in a block, a multiple of 32.
    - `block_bytes`: the size of a packed block.
    - `decode`: turns uint8 `(n, block_bytes)` into floats `(n, block)`. It defines what is correct.
    - `encode`: does the reverse. It is used only to make test data.
    - `mixes`: the width of an orthonormal rotation in `decode`, such as a Walsh-Hadamard transform.
      The bound then scales with the length of each group of that many values, and not with each value.
    """
    if checked_name("the format's name", name).upper() in set(GGUF_TYPES) - set(NEWER_FORMATS):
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
    out: Axes | Mapping[str, Axes],
    multiple_of: Mapping[str, int] | None = None,
    params: Params | None = None,
    fill: Fill | None = None,
    arrays: str = "numpy",
    backward: bool | Names = False,
) -> Callable[[Reference], Reference]:
    """Add an op, named after the decorated function, which is its reference.

    The function gets `(case, *inputs)`, with floats as float64. It returns an array or a tuple of them, from
    which gate estimates the tolerance, or a `gate.Answer` for each. If it raises, the test is an `error`.

    - `dims`: each dimension's name and largest size, as `{"rows": 64, "cols": 4096}`.
    - `inputs`: each input's name and axes, in the kernel's order, as `{"x": ["rows", "cols"]}`. Give a
      `gate.Tensor` for one with a dtype or a range of its own.
    - `out`: the output's axes, or a dict like `inputs` for several. One that has an input's name is that
      input, which the reference and the kernel change in place.
    - `multiple_of`: for any dimension, a number that its sizes must be a multiple of.
    - `params`: each parameter's name and its values to test, simplest first.
    - `fill`: `fill(case, rng)` returns a dict of NumPy arrays, by name. gate generates the other inputs.
    - `arrays`: whose arrays the reference gets, `"numpy"` or `"torch"`.
    - `backward`: `True`, or the inputs to differentiate. It needs `arrays="torch"`. After the inputs,
      a kernel gets `grad_NAME` for each float output. After the outputs, it fills one for each such input.
    """
    draft = describe(dims, inputs, multiple_of, params, arrays=arrays, backward=backward)
    named = out if isinstance(out, Mapping) else {"out": out}
    results = {name: tensor_of(name, given, draft) for name, given in named.items() if name not in inputs}
    draft = draft.with_outputs(results, in_place=named.keys() & inputs.keys())

    def declare(reference: Reference) -> Reference:
        name = checked_name("the op's name", reference.__name__)
        if name in BUILT_IN_OPS:
            raise UsageError(f"{name} is one of gate's own ops; give the reference another name")
        description = replace(draft, name=name, dims=_with_steps(draft, results))
        current_suite().add_op(OwnOp(description, reference, fill, uses_torch=arrays.lower() == "torch"))
        return reference

    return declare


def describe(
    dims: Mapping[str, int],
    inputs: Mapping[str, Axes],
    multiple_of: Mapping[str, int] | None,
    params: Params | None,
    *,
    arrays: str,
    backward: bool | Names,
) -> OpDescription:
    """An op with no name or outputs yet, from the keywords that `gate.op` and `gate.check` share."""
    steps = dict(multiple_of or {})
    for keyword, given in (("dims", dims), ("inputs", inputs), ("params", params or {})):
        if not isinstance(given, Mapping):
            raise UsageError(f"{keyword} must be a dict by name, not {given!r}")
    values = {name: param_values(name, given) for name, given in (params or {}).items()}
    for name in (*dims, *values, *inputs):
        if not (isinstance(name, str) and name.isidentifier()) or name in RESERVED_NAMES:
            raise UsageError(f"{name!r} cannot name a dimension, parameter or input")
    for name in steps.keys() - dims.keys():
        raise UsageError(unknown("dimension", name, dims))
    if not all(
        isinstance(size, int) and 0 < size <= MAX_DIMENSION for size in (*dims.values(), *steps.values())
    ):
        raise UsageError(f"sizes in dims and multiple_of must be integers from 1 to {MAX_DIMENSION:,}")
    if not (inputs and dims):
        raise UsageError("an op needs at least one input and one dimension")
    draft = OpDescription(
        "", tuple(Dim(name, dims[name], steps.get(name, 1)) for name in dims), {}, {}, values
    )
    draft = replace(draft, inputs={name: tensor_of(name, given, draft) for name, given in inputs.items()})
    return replace(draft, dims=_with_steps(draft, draft.inputs), backward=_backward(backward, draft, arrays))


def tensor_of(name: str, given: Axes, draft: OpDescription) -> Tensor:
    tensor = given if isinstance(given, Tensor) else Tensor(given)
    axes = (tensor.axes,) if isinstance(tensor.axes, str | int) else tensor.axes
    if not isinstance(axes, Sequence):
        raise UsageError(f'{name} is {given!r}; give its axes, as in ["rows", "cols"], or a gate.Tensor')
    sizes = [dim.name for dim in draft.dims] + list(_integer_params(draft))
    for axis in axes:
        check_axis(f"axis of {name}", axis, sizes)
    dtype = tensor.dtype
    if tensor.below is not None:
        check_axis(f"`below` of {name}", tensor.below, sizes)
        dtype = dtype or "i64"
    tensor = replace(tensor, axes=tuple(axes), dtype=dtype and checked_dtype(name, dtype, PACKED))
    if tensor.dtype == PACKED and not any(axes[-1:] and axes[-1] == dim.name for dim in draft.dims):
        raise UsageError(f"{name} is packed, so its last axis must be a dimension")
    _check_range(name, tensor)
    return tensor


def checked_dtype(name: str, spelling: object, *others: str) -> str:
    dtype = dtype_name(spelling)
    if not isinstance(dtype, str) or dtype not in (*DTYPES, *others):
        raise UsageError(unknown(f"dtype of {name}", spelling, (*DTYPES, *others)))
    return dtype


def _check_range(name: str, tensor: Tensor) -> None:
    ends, dtype = [end for end in (tensor.low, tensor.high) if end is not None], tensor.element
    if not all(isinstance(end, int | float) and math.isfinite(end) for end in ends) or ends != sorted(ends):
        raise UsageError(
            f"{name} has low={tensor.low!r} and high={tensor.high!r}; give numbers, in that order"
        )
    if tensor.below is not None and (dtype is None or dtype.is_float):
        raise UsageError(f"{name} has `below`, so it holds indices and needs an integer dtype")
    if dtype and not all(dtype.lowest <= end <= dtype.largest for end in ends):
        raise UsageError(f"the range of {name} does not fit in {dtype.name}")


def _integer_params(draft: OpDescription) -> dict[str, tuple[Any, ...]]:
    def is_size(value: Param) -> bool:
        return type(value) is int and value >= 0

    return {name: values for name, values in draft.params.items() if all(map(is_size, values))}


def _with_steps(draft: OpDescription, tensors: Mapping[str, Tensor]) -> tuple[Dim, ...]:
    """A dimension is a multiple of whatever an axis divides it by. A packed one holds whole blocks."""
    divisors = _integer_params(draft)
    divisions = [pair for tensor in tensors.values() for axis in tensor.axes for pair in divisions_in(axis)]
    packed = {name for t in tensors.values() if t.dtype == PACKED for name in names_in(t.axes[-1])}
    dims = []
    for dim in draft.dims:
        step = dim.step
        for divisor in (divisor for name, divisor in divisions if name == dim.name):
            step = math.lcm(
                step, *([int(divisor)] if divisor.isdigit() else filter(None, divisors.get(divisor, ())))
            )
        if step > dim.high:
            raise UsageError(f"{dim.name} must be a multiple of {step}, and dims ends it at {dim.high}")
        dims.append(replace(dim, step=step, packed=dim.packed or dim.name in packed))
    return tuple(dims)


def _backward(given: bool | Names, draft: OpDescription, arrays: str) -> tuple[str, ...]:
    if not given:
        return ()
    if str(arrays).lower() != "torch":
        raise UsageError(
            'gate differentiates the reference with autograd, so a backward pass needs arrays="torch"'
        )
    floats = [name for name, tensor in draft.inputs.items() if tensor.is_float]
    chosen = floats if given is True else [given] if isinstance(given, str) else list(given)
    for name in chosen:
        if name not in floats:
            raise UsageError(unknown("float input in backward", name, floats))
    return tuple(name for name in floats if name in chosen)
