"""Running a NumPy reference in float64, on arrays that pass each operation through the noise."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partialmethod, wraps
from typing import Any, NoReturn

import numpy as np

from gate.reference.dtypes import Array, dtype_named
from gate.reference.floats import rounded
from gate.reference.tracing.noise import RULES, Noise, Rule, Untraceable, refusing_float64, words

# These move, choose or compare values, and round none.
_EXACT = words(
    """absolute fabs negative positive sign copysign maximum minimum fmax fmin clip floor ceil rint trunc
    round around heaviside conjugate where select choose take take_along_axis put_along_axis putmask
    compress concatenate stack hstack vstack dstack column_stack block append insert delete split
    array_split hsplit vsplit unstack reshape ravel transpose matrix_transpose swapaxes moveaxis
    squeeze expand_dims flip fliplr flipud roll repeat tile resize broadcast_to broadcast_arrays
    atleast_1d atleast_2d atleast_3d pad tril triu diag diagonal fill_diagonal sliding_window_view
    meshgrid copy copyto max min amax amin nanmax nanmin partition unique nan_to_num real zeros_like
    ones_like full_like empty_like"""
)
# NumPy writes these in Python, with operations that are traced.
_COMPOSED = words("""sum prod mean var std cumsum cumprod cumulative_sum diff ptp kron astype trace""")
# These would return a plain array, on which later operations get no noise.
_MAKERS = words("""array asarray ascontiguousarray zeros ones full empty eye identity arange""")

_active: list[Noise] = []  # empty inside an operation, so that NumPy and the noise see plain arrays


def run(function: Callable[..., Any], inputs: Sequence[Array], noise: Noise) -> list[Array]:
    """Call `function(*inputs)`, and return its outputs. It may change an input that is writeable."""
    with _tracing(noise):
        returned = function(*(array.view(TracedArray) for array in inputs))
    outputs = [output for output in _listed(returned) if output is not None]
    for output in outputs:
        if not isinstance(output, TracedArray) and np.asarray(output).dtype.kind not in "biu":
            raise Untraceable(f"its result is a {type(output).__name__} that was computed outside NumPy")
    return [np.asarray(output) for output in outputs]


def _listed(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def _traced(maker: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(maker)
    def make(*args: Any, **keywords: Any) -> Any:
        if not _active:
            return maker(*args, **keywords)
        with _paused():
            return _wrap(_made(maker, _unwrap(args), _unwrap(keywords)))

    return make


_PLAIN_MAKERS = {name: getattr(np, name) for name in _MAKERS}
_TRACED_MAKERS = {name: _traced(maker) for name, maker in _PLAIN_MAKERS.items()}
_FINFO = np.finfo


@contextmanager
def _tracing(noise: Noise) -> Iterator[None]:
    vars(np).update(_TRACED_MAKERS, finfo=refusing_float64(_FINFO, np.dtype(np.float64)))
    _active.append(noise)
    try:
        yield
    finally:
        _active.clear()
        vars(np).update(_PLAIN_MAKERS, finfo=_FINFO)


def _made(maker: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """A float32 array is made as float64, so that no digit is lost on the way in."""
    args = [np.float64 if _is_float32(arg) else arg for arg in args]
    return maker(*args, **{key: np.float64 if _is_float32(arg) else arg for key, arg in keywords.items()})


def _is_float32(arg: object) -> bool:
    return isinstance(arg, type | str | np.dtype) and dtype_named(arg) is dtype_named("f32")


@contextmanager
def _paused() -> Iterator[Noise]:
    noise = _active.pop()
    try:
        yield noise
    finally:
        _active.append(noise)


def _unwrap(value: Any) -> Any:
    if isinstance(value, TracedArray):
        return np.ndarray.view(value, np.ndarray)
    if isinstance(value, dict):
        return {key: _unwrap(item) for key, item in value.items()}
    return type(value)(map(_unwrap, value)) if type(value) in (tuple, list) else value


def _wrap(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.floating):
        return _widened(np.asarray(value)).view(TracedArray)
    return type(value)(map(_wrap, value)) if type(value) in (tuple, list) else value


def _widened(array: Array) -> Array:
    return array.astype(np.float64) if array.dtype != np.float64 and _is_float(array) else array


def _is_float(value: object) -> bool:
    return isinstance(value, np.ndarray) and (value.dtype.kind in "fc" or "float" in value.dtype.name)


def _apply(name: str, function: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Run one operation, which gives a new result or a view."""
    with _paused() as noise:
        args = [_widened(arg) if isinstance(arg, np.ndarray) else arg for arg in _unwrap(args)]
        keywords = _unwrap(keywords)
        is_stable = keywords.get("stable") or keywords.get("kind") in ("stable", "mergesort")
        rule: Rule | None = None if name in _EXACT or is_stable else RULES.get(name)
        if rule:
            noise.count(max(np.size(arg) for arg in args))
        result = _made(function, args, keywords)
        if isinstance(result, np.ndarray) and result.base is None:
            noise.count(result.size)
        gives_floats = any(_is_float(np.asarray(part)) for part in _listed(result) if part is not None)
        if not rule and name not in _EXACT and gives_floats:
            raise Untraceable(f"it calls {name}, whose rounding gate does not know")
        if noise.is_on and rule and (gives_floats or rule == "order"):
            result = _with_noise(noise, rule, lambda *given: _made(function, given, keywords), args)
        return _wrap(result)


def _with_noise(noise: Noise, rule: Rule, function: Callable[..., Any], args: list[Any]) -> Array:
    places, results = [index for index, arg in enumerate(args) if _is_float(arg)], []

    def operation(operands: Sequence[Array]) -> list[Array]:
        replaced = dict(zip(places, operands, strict=True))
        results.append(np.array(function(*(replaced.get(index, arg) for index, arg in enumerate(args)))))
        return results[-1:]

    if rule in ("sum", "product"):  # integer codes are terms too, and their signs must not cancel
        places = [index for index, arg in enumerate(args) if isinstance(arg, np.ndarray) and arg.ndim][:2]
        places = [index for index in places if rule == "product" or _is_float(args[index])] or [0]
    noise.apply(rule, operation, [np.asarray(args[index], np.float64) for index in places])
    return results[-1]


def _refuse(self: "TracedArray", name: str, *args: Any) -> Any:
    if _active and _is_float(self):
        _escape(name)
    return getattr(np.ndarray, name)(self, *args)


def _escape(name: str) -> NoReturn:
    raise Untraceable(f"it takes a Python number from an array with {name}; keep the value in an array")


def _as_function(self: "TracedArray", name: str, *args: Any, **keywords: Any) -> Any:
    return getattr(np, name)(self, *args, **keywords)


class TracedArray(np.ndarray[Any, Any]):
    """Floats in it are always float64, whatever the reference converts them to."""

    item, tolist = partialmethod(_refuse, "item"), partialmethod(_refuse, "tolist")
    __float__ = partialmethod(_refuse, "__float__")
    # NumPy's own versions of these methods do not dispatch.
    dot, argmax = partialmethod(_as_function, "dot"), partialmethod(_as_function, "argmax")
    argmin, argsort = partialmethod(_as_function, "argmin"), partialmethod(_as_function, "argsort")

    def __getitem__(self, index: Any) -> Any:
        if not _active:
            return super().__getitem__(index)
        with _paused():
            return _wrap(_unwrap(self)[_unwrap(index)])

    def __setitem__(self, index: Any, value: Any) -> None:
        _unwrap(self)[_unwrap(index)] = _unwrap(value)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def astype(self, dtype: Any, *args: Any, **keywords: Any) -> Any:
        """A cast to float32 changes nothing. One to a narrower float is part of what the op computes."""
        if not _active:
            return super().astype(dtype, *args, **keywords)
        with _paused():
            plain, known = _unwrap(self), dtype_named(np.dtype(dtype))
            if known and known.is_narrow:
                return _wrap(rounded(plain, known.name))
            return _wrap(plain.astype(np.float64 if known and known.is_float else dtype, *args, **keywords))

    def view(self, *args: Any, **keywords: Any) -> Any:
        viewed = np.ndarray.view(self, *args, **keywords)
        if _active and _is_float(self) and viewed.dtype != self.dtype:
            raise Untraceable("it views the bits of a float, which is float64 here")
        return viewed

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if not _active:
            return getattr(ufunc, method)(*_unwrap(inputs), **_unwrap(keywords))
        name, function = ufunc.__name__, getattr(ufunc, method)
        if method not in ("__call__", "outer"):
            name = {"add": "sum", "subtract": "sum", "multiply": "prod"}.get(name, name)
        if method == "at":  # in place, and the indices are no operand
            target, index, *values = inputs
            target[...] = _apply(name, _scattering(function, _unwrap(index)), [target, *values], {})
            return None
        (out,) = keywords.pop("out", (None,))
        where = keywords.pop("where", True) if method == "__call__" else True
        result = _apply(name, function, inputs, keywords)
        if out is None:
            return result
        with _paused():
            np.copyto(_unwrap(out), _unwrap(result), casting="unsafe", where=_unwrap(where))
            return _wrap(_unwrap(out))

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        name = function.__name__
        if not _active:
            return function(*_unwrap(args), **_unwrap(keywords))
        if name in _COMPOSED:
            return super().__array_function__(function, types, args, keywords)
        if name in _WRITTEN_OUT:
            return _WRITTEN_OUT[name](*args, **keywords)
        if name == "sort":  # it returns values, so the order of ties does not show
            name = "partition"
        return _apply(name, function, args, keywords)


def _scattering(at: Callable[..., None], index: Any) -> Callable[..., Array]:
    def scattered(target: Array, *values: Any) -> Array:
        at(result := target.copy(), index, *values)
        return result

    return scattered


def _norm(x: Array, ord: float | None = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is not None and (ord != 2 or (x.ndim > 1 and not isinstance(axis, int))):
        raise Untraceable(f"it calls linalg.norm with ord={ord}; write that norm out")
    return np.sqrt(np.sum(x * x, axis=axis, keepdims=keepdims))


_WRITTEN_OUT: dict[str, Callable[..., Any]] = {
    "norm": _norm,
    "outer": lambda a, b: np.ravel(a)[:, None] * np.ravel(b),
}
