"""Finding the op and the case that describe one node of a model."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from gate.engine.case import Case, Param, op_key
from gate.engine.ops.base import Inputs
from gate.engine.ops.tensor import PACKED, Axis, Tensor, extent, names_in
from gate.reference.block_formats import GGUF_TYPES, gguf_format
from gate.reference.dtypes import DTYPES
from gate.reference.floats import Array
from gate.runners.backends.ggml.model import ModelNode
from gate.runners.backends.ggml.ops import NODE_OPS, NodeOp
from gate.runners.backends.ggml.ops.products import MODEL_VALUES

_TYPES = {name.upper(): name for name in GGUF_TYPES}


@dataclass(frozen=True)
class Match:
    op: NodeOp
    case: Case
    inputs: Inputs
    output: Array  # as it is stored


def match(node: ModelNode, arrays: Mapping[str, Array]) -> Match | None:
    candidates = (op for op in NODE_OPS.values() if op.ggml_op == node.op and op.in_models)
    return next(filter(None, (_match(op, node, arrays) for op in candidates)), None)


def _match(op: NodeOp, node: ModelNode, arrays: Mapping[str, Array]) -> Match | None:
    description = op.description
    names = {str(at): name for at, name in enumerate(description.inputs)}
    (out,) = description.outputs.values()
    tensors = {key: description.inputs[name] for key, name in names.items()} | {"out": out}
    present = {key: tensor for key, tensor in tensors.items() if key in arrays}
    absent = [f"has_{names[key]}" for key in tensors.keys() - present.keys()]
    if arrays.keys() - tensors.keys() or set(absent) - description.params.keys():
        return None
    if not (typed := _type_of(op, present, node)):
        return None
    dtype, type = typed
    shapes = {key: _shape(arrays[key], node.types[key]) for key in present}
    if node.op in ("CPY", "CONT"):  # they may change the shape too
        shapes["out"] = shapes["0"]
    elif len(out.axes) == 1:
        shapes["out"] = (math.prod(shapes["out"]),)
    given = _params_of(op, node) | {n: n not in absent for n in description.params if n.startswith("has_")}
    axes = [pair for key, tensor in present.items() for pair in _paired(tensor, shapes[key])]
    if not (sizes := _solved(op, axes, given)):
        return None
    shape = {dim.name: int(sizes[dim.name] or 0) for dim in description.dims}
    params = {name: sizes[name] for name in description.params}
    case = Case(op_key(op.key, dtype), type, shape, params, profile=MODEL_VALUES)
    if min(shape.values()) < 1 or any(params[name] not in description.params[name] for name in op.closed):
        return None
    inputs = {names[key]: _stored(tensors[key], arrays.get(key), case) for key in names}
    return Match(op, case, inputs, arrays["out"].reshape(out.shape(case)))


def _type_of(op: NodeOp, tensors: Mapping[str, Tensor], node: ModelNode) -> tuple[str, str] | None:
    """The test's dtype and type, if each tensor has the one that the op declares."""
    packed = {_TYPES.get(node.types[key], "") for key, tensor in tensors.items() if tensor.dtype == PACKED}
    for dtype in op.dtypes:
        declared = {key: tensor.dtype or dtype for key, tensor in tensors.items() if tensor.dtype != PACKED}
        if op.canonical:
            declared["out"] = "i32"
        if all(node.types[key] == name.upper() for key, name in declared.items()) and "" not in packed:
            return dtype, next(iter(packed), dtype.upper())
    return None


def _shape(array: Array, type: str) -> tuple[int, ...]:
    if type.lower() in DTYPES or type not in _TYPES:
        return array.shape
    fmt = gguf_format(_TYPES[type])
    return *array.shape[:-1], array.shape[-1] // fmt.block_bytes * fmt.block


def _paired(tensor: Tensor, shape: tuple[int, ...]) -> Iterator[tuple[Axis, int]]:
    return zip([*[1] * (len(shape) - len(tensor.axes)), *tensor.axes], shape, strict=True)


def _params_of(op: NodeOp, node: ModelNode) -> dict[str, Param]:
    words, params = np.array(node.op_params, np.int32), op.description.params
    given: dict[str, Param] = {"view": params["view"][0]} if "view" in params else {}
    for at, name in enumerate(op.op_params):
        if name in params:
            is_float = isinstance(params[name][0], float)
            given[name] = float(words.view(np.float32)[at]) if is_float else int(words[at])
    return given


def _solved(op: NodeOp, axes: list[tuple[Axis, int]], given: dict[str, Param]) -> dict[str, Param] | None:
    """Each size and parameter, from axes that are linear in the one name of theirs that is not yet known."""
    known = dict(given)
    for _ in axes:
        for axis, size in axes:
            if len(unknown := names_in(axis) - known.keys()) == 1:
                (name,) = unknown
                at_0, at_1 = (extent(axis, known | {name: value}) for value in (0, 1))
                if at_1 != at_0:
                    known[name] = (size - at_0) // (at_1 - at_0)
    in_axes = {name for axis, _ in axes for name in names_in(axis)}
    defaults = {name: values[0] for name, values in op.description.params.items() if name in in_axes}
    known = defaults | known  # no size depends on these here
    if not {*op.description.params, *(dim.name for dim in op.description.dims)} <= known.keys():
        return None
    return known if all(extent(axis, known) == size for axis, size in axes) else None


def _stored(tensor: Tensor, array: Array | None, case: Case) -> Array:
    if array is None:  # the op ignores it
        return np.ones(tensor.shape(case), np.float32)
    if tensor.dtype == PACKED:
        return array.view(np.uint8).reshape(*tensor.shape(case)[:-1], -1)
    return array.reshape(tensor.shape(case))
