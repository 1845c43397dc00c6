"""Calling a kernel that is a Python function, on the arrays of NumPy, CuPy or PyTorch.

A backend passes `views`: each of the frame's buffers as its own kind of array, holding the stored bits.
PyTorch's tensors have their dtypes already.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from gate.engine.api.launch import Buffer
from gate.engine.ops.custom import GRADIENT
from gate.engine.text import counted
from gate.reference.dtypes import SPELLINGS, DType, dtype_named
from gate.reference.floats import Array
from gate.runners.backends.allocations import guarding, synchronise
from gate.runners.backends.base import Call, KernelFault


def run(call: Call, views: Sequence[Any], device_type: str) -> None:
    """Run one case, with guards on what the kernel allocates, and leave its results in `views`."""
    arrays = _arrays(call, views)
    if call.declared.check is None:
        with guarding(device_type):
            _filling(call, arrays)()
        return
    check, by_name = _Check(call, arrays), {b.name: view for b, view in zip(call.buffers, views, strict=True)}
    before = {name: _copy(by_name[name]) for name in call.declared.kernel.overwrites}
    with guarding(device_type):
        results = check.forward()
        on_host: list[tuple[DType | None, Array] | None] = [_to_host(result) for result in results]
        if check.differentiated:  # a backward pass may reuse the memory of its inputs and of the results
            before = {b.name: _copy(by_name[b.name]) for b in call.buffers if b.role != "out"} | before
            on_host += [
                None if gradient is None else _to_host(gradient) for gradient in check.backward(results)
            ]
    for name, content in before.items():
        _distinct(by_name[name])[...] = content
    for buffer, result in zip(check.written, on_host, strict=True):
        _write(by_name[buffer.name], _as_declared(buffer, result))


def timed(call: Call, views: Sequence[Any]) -> Callable[[], object]:
    """The call alone, with no guards and no copies. For a check, it includes any backward pass."""
    arrays = _arrays(call, views)
    if call.declared.check is None:
        return _filling(call, arrays)
    check = _Check(call, arrays)
    return lambda: check.backward(check.forward()) if check.differentiated else check.forward()


def _filling(call: Call, arrays: list[Any]) -> Callable[[], object]:
    inputs = sum(buffer.role != "out" for buffer in call.buffers)
    return partial(call.declared.function, call.case, *call.prepared(arrays[:inputs]), *arrays[inputs:])


def _arrays(call: Call, views: Sequence[Any]) -> list[Any]:
    dtypes = [SPELLINGS[buffer.dtype] for buffer in call.buffers]
    if call.declared.kernel.arrays == "torch":
        import torch

        if _is_tensor(views[0]):
            return list(views)
        tensors = (torch.from_numpy(v) if isinstance(v, np.ndarray) else torch.from_dlpack(v) for v in views)
        return [tensor.view(getattr(torch, d.long_name)) for tensor, d in zip(tensors, dtypes, strict=True)]
    return [_typed(view, dtype) for view, dtype in zip(views, dtypes, strict=True)]


def _typed(view: Any, dtype: DType) -> Any:
    lacks_the_type = not isinstance(view, np.ndarray) and dtype.is_float and dtype.storage == "uint8"
    return view if dtype.storage == dtype.long_name or lacks_the_type else view.view(dtype.numpy)


class _Check:
    """A function that returns its results, on one set of arrays."""

    def __init__(self, call: Call, arrays: list[Any]) -> None:
        description = call.declared.check
        assert description
        self._call, self.differentiated = call, description.backward
        self._arrays = {buffer.name: array for buffer, array in zip(call.buffers, arrays, strict=True)}
        self._inputs = dict(
            zip(description.inputs, call.prepared(arrays[: len(description.inputs)]), strict=True)
        )
        self._in_place = {buffer.name for buffer in call.buffers if buffer.role == "inout"}
        self._in_place.update(call.declared.kernel.overwrites)
        self.written = [buffer for buffer in call.buffers if buffer.role == "out"]  # results, then gradients
        self._results = self.written[: len(self.written) - len(self.differentiated)]
        self._leaves: list[Any] = []

    def forward(self) -> list[Any]:
        inputs, self._leaves = dict(self._inputs), []
        for name in self.differentiated:
            leaf = inputs[name].detach().requires_grad_()
            inputs[name] = _alias()(leaf) if name in self._in_place else leaf
            self._leaves.append(leaf)
        returned = self._call.declared.function(self._call.case, *inputs.values())
        results = [
            r for r in (returned if isinstance(returned, tuple | list) else [returned]) if r is not None
        ]
        if len(results) != len(self._results):
            counts = f"{counted(len(results), 'result')}, and the reference {len(self._results)}"
            raise KernelFault("bad_result", f"it returns {counts}")
        for buffer, result in zip(self._results, results, strict=True):
            _check_shape(buffer, result)
        return results

    def backward(self, results: list[Any]) -> Sequence[Any]:
        import torch

        upstream = [self._arrays.get(GRADIENT + buffer.name) for buffer in self._results]
        pairs = zip(results, upstream, strict=True)
        roots = [(result, given) for result, given in pairs if given is not None and result.requires_grad]
        if not roots:
            raise KernelFault("bad_result", "no result has a gradient, and the check has backward=")
        outputs, given = [result for result, _ in roots], [g.to(result.dtype) for result, g in roots]
        gradients: Sequence[Any] = torch.autograd.grad(outputs, self._leaves, given, allow_unused=True)
        return gradients


@cache
def _alias() -> Callable[[Any], Any]:
    """Autograd forbids changing a leaf in place. This gives the same memory as a tensor that is no leaf."""
    import torch

    class Alias(torch.autograd.Function):  # type: ignore[misc]
        forward = staticmethod(lambda ctx, leaf: leaf.detach())
        backward = staticmethod(lambda ctx, gradient: gradient)

    apply: Callable[[Any], Any] = Alias.apply
    return apply


def _check_shape(buffer: Buffer, result: Any) -> None:
    if not hasattr(result, "dtype"):
        raise KernelFault("bad_result", f"{buffer.name} is a {type(result).__name__}, and not an array")
    if tuple(result.shape) != buffer.shape:
        shapes = f"{tuple(result.shape)}, and the reference's has {buffer.shape}"
        raise KernelFault("bad_result", f"{buffer.name} has the shape {shapes}")


def _to_host(result: Any) -> tuple[DType | None, Array]:
    """A copy of its stored bits, and their dtype if gate has that."""
    dtype = dtype_named(result.dtype)
    if _is_tensor(result):
        synchronise(result)  # it may have used streams of its own
        if not dtype:
            return None, result.detach().to("cpu", copy=True).numpy()
        return dtype, _as_integers(result).to("cpu", copy=True).numpy().view(dtype.storage)
    if hasattr(result, "get"):
        result.device.synchronize()
        result = result.get()
    return dtype, np.array(result).view(dtype.storage) if dtype else np.array(result)


def _as_declared(buffer: Buffer, result: tuple[DType | None, Array] | None) -> Array:
    """A result in its buffer's dtype. Rounding a wider one to that is within every tolerance."""
    declared = SPELLINGS[buffer.dtype]
    if result is None:  # autograd's way to say that a gradient is zero
        return np.zeros(buffer.shape, declared.storage)
    dtype, stored = result
    holds_fp8 = dtype is SPELLINGS["u8"] and declared.is_float and declared.storage == "uint8"  # as CuPy does
    if dtype is declared or holds_fp8:
        return stored
    if dtype and declared.is_float and dtype.digits < declared.digits:
        advice = "" if buffer.name.startswith(GRADIENT) else "; if that is meant, declare it with out="
        raise KernelFault(
            "bad_result", f"{buffer.name} is {dtype.name}, which is narrower than {declared.name}{advice}"
        )
    values = dtype.decode(stored) if dtype else stored
    encoded = np.array(declared.encode(values))
    if not declared.is_float and not np.array_equal(encoded, values):
        raise KernelFault("bad_result", f"{buffer.name} holds a value that is no {declared.name}")
    if dtype and dtype.is_float:
        encoded[_bits(stored) == _poison(dtype)] = _poison(declared).view(declared.storage)
    return encoded


def _bits(stored: Array) -> Array:
    return stored.view(f"u{stored.itemsize}")


def _poison(dtype: DType) -> Any:
    return np.full(4, dtype.poison, np.uint16).view(f"u{np.dtype(dtype.storage).itemsize}")[0]


def _write(view: Any, content: Array) -> None:
    if isinstance(view, np.ndarray):
        view[...] = content
    elif _is_tensor(view):
        import torch

        _as_integers(view).copy_(torch.from_numpy(content.view(f"i{content.itemsize}")))
    else:
        import cupy

        view[...] = cupy.asarray(content)


def _is_tensor(array: Any) -> bool:
    return hasattr(array, "detach")


def _as_integers(tensor: Any) -> Any:
    """Its bits, in a type that every device can copy."""
    import torch

    return tensor.detach().view(getattr(torch, f"int{8 * tensor.itemsize}"))


def _distinct(view: Any) -> Any:
    """PyTorch refuses to write to a broadcast view, so this leaves out a tensor's repeats."""
    if not _is_tensor(view):
        return view
    return _as_integers(view)[tuple(slice(None) if step else slice(1) for step in view.stride())]


def _copy(view: Any) -> Any:
    return _distinct(view).clone() if _is_tensor(view) else view.copy()
