"""The `gate.kernel` decorator, and the suite that it adds to while a worker imports a file."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from gate.engine.api.declaration import Kernel, Limit, Override, Route, as_tuple
from gate.engine.case import LAYOUTS
from gate.engine.errors import UsageError, unknown
from gate.engine.ops.base import Op
from gate.engine.ops.custom import FormatDescription, OpDescription
from gate.engine.ops.registry import Catalog
from gate.reference.block_formats import SUPERBLOCK
from gate.reference.precision import ACCUMULATORS, INT8_RUN

F = TypeVar("F", bound=Callable[..., Any])
Names = str | Sequence[str]

_NAME = re.compile(r"[\w.+-]{1,100}")


@dataclass(frozen=True)
class DeclaredKernel:
    """A kernel with its code. With a source, `function` describes the launch."""

    kernel: Kernel
    function: Callable[..., Any]
    prepare: Callable[..., Any] | None = None


@dataclass
class Suite:
    """All that one suite declares."""

    catalog: Catalog = field(default_factory=Catalog)
    kernels: dict[str, DeclaredKernel] = field(default_factory=dict)  # by test id
    ops: list[OpDescription] = field(default_factory=list)
    formats: list[FormatDescription] = field(default_factory=list)

    def add(self, declared: DeclaredKernel) -> None:
        for type in declared.kernel.types:
            test = declared.kernel.test_id(type)
            if test in self.kernels:
                first = self.kernels[test].kernel.declared_at
                raise UsageError(f"{test} is already declared at {first}; give one of them another name=")
            self.kernels[test] = declared


# Outside a worker, declarations are checked and then dropped, so that a suite can be imported anywhere.
_collecting: list[Suite] = []
_default_catalog = Catalog()


@contextmanager
def collecting() -> Iterator[Suite]:
    _collecting.append(Suite())
    try:
        yield _collecting[-1]
    finally:
        _collecting.pop()


def current_suite() -> Suite:
    return _collecting[-1] if _collecting else Suite(_default_catalog)


def kernel(
    *,
    op: str,
    backend: str,
    types: Names | None = None,
    name: str | None = None,
    operands: Names = "f32",
    accumulate: str = "f32",
    activation_block: int = SUPERBLOCK,
    overrides: Sequence[Override] = (),
    layouts: Names = "contiguous",
    needs: Names = (),
    limits: Mapping[str, Limit] | None = None,
    params: Mapping[str, Sequence[int | float | str] | int | float | str] | None = None,
    matches: str | None = None,
    prepare: Callable[..., Any] | None = None,
    source: str | Path | None = None,
    options: Names = (),
    route: Route | None = None,
) -> Callable[[F], F]:
    """Declare the decorated function as a kernel or, with `source`, as the launch of one.

    The function gets `(case, *inputs, out)`. A kernel fills `out` in place; its arrays are NumPy's on `cpu`
    and CuPy's on `cuda`. With `source`, the function gets a `gate.Buffer` for each array and returns a
    `gate.Launch`, or a list of them that runs in order. Each test's id is `backend/op/name[type]`.

    - `op`: what the kernel computes: a built-in op such as `"matmul"`, or one from `gate.op`.
    - `backend`: `"cpu"`, `"cuda"` or `"vulkan"`. For any other, use `gate.program`.
    - `types`: the formats to test, such as `["Q4_0", "F16"]`, with one test for each. It is required
      unless the op has only F32.
    - `name`: the kernel's name. The default is the function's.
    - `operands`: the precision in which the kernel holds its operands: `"f32"`, `"tf32"`, `"f16"`, `"bf16"`,
      `"int8"`, `"q8_1"`, or a list whose errors add up. A kernel that is more accurate passes too.
    - `accumulate`: the precision of its arithmetic, `"f32"` or `"f16"`.
    - `activation_block`: the most activations that share one int8 scale, a multiple of 32.
    - `overrides`: a list of `gate.Override`, for a precision that depends on the type or batch size.
    - `layouts`: any of `"contiguous"`, `"strided"` (padded rows) and `"offset"` (a base pointer that is
      not aligned for vector loads).
    - `needs`: features that the device must have, such as `"sm_75"`, `"shaderFloat16"` or `"avx2"`. Without
      one of them the test is `unsupported`, and nothing is compiled. `gate devices --json` lists them.
    - `limits`: the sizes that the kernel accepts, as `{"cols": gate.Limit(multiple_of=64)}`.
    - `params`: the values of the op's parameters that the kernel accepts, as `{"pairs": "halves"}`.
    - `matches`: another kernel, as `"name"` or `"backend/name"`. Adds a test that both give the same bits.
    - `prepare`: `prepare(case, w)` returns what the kernel gets in place of its first input. With more
      parameters, it takes and returns that many inputs.
    - `source`: a `.cu`, `.comp`, `.glsl` or `.spv` file, as a path from the declaring file.
    - `options`: flags for that file's compiler.
    - `route`: for gate's own use. `gate.program` and `--ggml` set it.
    """
    file, line = caller_location()
    suite = current_suite()
    definition = suite.catalog.op(op)
    draft = Kernel(
        name="",
        op=definition.name,
        backend=checked_name("backend", backend).lower(),
        types=_types(suite.catalog, definition, types),
        operands=_choices("operands", operands, definition.operands),
        accumulate=_choices("accumulate", [accumulate], ACCUMULATORS)[0],
        activation_block=activation_block,
        overrides=tuple(_override(suite.catalog, definition, override) for override in overrides),
        layouts=tuple(layout for layout in LAYOUTS if layout in _choices("layout", layouts, LAYOUTS)),
        needs=tuple(checked_name("need", need) for need in _names("needs", needs)),
        limits={dim: _limit(definition, dim, limit) for dim, limit in (limits or {}).items()},
        params=_params(definition, params or {}),
        matches=_match(matches, backend, definition),
        route=route or Route(backend.lower()),
        source=None if source is None else _source(Path(file).parent / source),
        options=_names("options", options),
        declared_at=f"{file}:{line}",
    )
    if not isinstance(activation_block, int) or activation_block < 1 or activation_block % INT8_RUN:
        raise UsageError(f"activation_block is {activation_block!r}; it must be a multiple of {INT8_RUN}")
    if prepare is not None and not callable(prepare):
        raise UsageError(f"prepare must be a function, not {prepare!r}")

    def declare(function: F) -> F:
        _check_signature(function, definition)
        kernel_name = name or getattr(function, "__name__", "")
        if not name and not _NAME.fullmatch(kernel_name):
            raise UsageError("this callable has no name of its own: pass name=")
        suite.add(DeclaredKernel(replace(draft, name=checked_name("name", kernel_name)), function, prepare))
        return function

    return declare


def caller_location() -> tuple[str, int]:
    """The file and line in the suite that called into the engine."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def checked_name(what: str, name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise UsageError(f"{what} is {name!r}; use up to 100 letters, digits, '_', '.', '+' or '-'")
    return name


def _names(what: str, given: object) -> tuple[str, ...]:
    if isinstance(given, str):
        return (given,)
    names = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"{what} must be a string or a list of strings, not {given!r}")
    return names


def _choices(what: str, given: object, known: Sequence[str]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.lower() for name in _names(what, given)))
    if not names:
        raise UsageError(f"{what} is empty; choose from {', '.join(known)}")
    for name in names:
        if name not in known:
            raise UsageError(unknown(what, name, known))
    return names


def _types(catalog: Catalog, op: Op, given: Names | None) -> tuple[str, ...]:
    if given is None and op.types == ("F32",):
        return op.types
    names = () if given is None else _names("types", given)
    if not names:
        example = op.types or ("Q4_0", "Q4_K")
        raise UsageError(f"a {op.name} kernel needs types, such as types={list(example)}")
    return tuple(dict.fromkeys(catalog.type_name(op, name) for name in names))


def _override(catalog: Catalog, op: Op, override: object) -> Override:
    if not isinstance(override, Override):
        raise UsageError(f"overrides must hold gate.Override(...), not {override!r}")
    return replace(
        override,
        operands=override.operands and _choices("operands", override.operands, op.operands),
        accumulate=override.accumulate and _choices("accumulate", [override.accumulate], ACCUMULATORS)[0],
        types=tuple(catalog.type_name(op, name) for name in as_tuple(override.types)),
    )


def _limit(op: Op, dim: str, limit: object) -> Limit:
    dims = [known.name for known in op.dims]
    if dim not in dims:
        raise UsageError(unknown(f"{op.name} dimension", dim, dims))
    if not isinstance(limit, Limit):
        raise UsageError(f"the limit on {dim} must be gate.Limit(min=, max=, multiple_of=), not {limit!r}")
    bounds = (limit.min, limit.multiple_of, 1 if limit.max is None else limit.max)
    if not all(isinstance(bound, int) and bound >= 1 for bound in bounds) or limit.nearest(1, 1) is None:
        raise UsageError(f"no size of {dim} satisfies {limit}")
    return limit


def _params(op: Op, given: Mapping[str, Any]) -> dict[str, tuple[int | float | str, ...]]:
    accepted = {name: tuple(v for v in values if v not in op.opt_in) for name, values in op.params.items()}
    for name, values in given.items():
        if name not in op.params:
            raise UsageError(unknown(f"{op.name} parameter", name, op.params))
        accepted[name] = (values,) if isinstance(values, int | float | str) else tuple(values)
        words = [value for value in op.params[name] if isinstance(value, str)]
        are_valid = (value in words if words else not isinstance(value, str) for value in accepted[name])
        if not accepted[name] or not all(are_valid):
            raise UsageError(f"{name} is {values!r}; it takes {' or '.join(words) or 'numbers'}")
    return accepted


def _match(given: object, backend: str, op: Op) -> str | None:
    """A kernel's id from "name" on the same backend, or "backend/name"."""
    if given is None:
        return None
    if not isinstance(given, str):
        raise UsageError(f'matches names a kernel, as "name" or "backend/name", not {given!r}')
    other_backend, _, name = given.rpartition("/")
    return f"{(other_backend or backend).lower()}/{op.name}/{name}"


def _source(path: Path) -> str:
    if not path.is_file():
        raise UsageError(f"the source {path} does not exist (a path is relative to the file that names it)")
    return str(path.resolve())


def _check_signature(function: Callable[..., Any], op: Op) -> None:
    expected = ["case", *op.inputs, "out"]
    try:
        signature = inspect.signature(function)
    except ValueError:  # a builtin with no signature
        return
    try:
        signature.bind(*expected)
    except TypeError:
        raise UsageError(f"a {op.name} kernel takes ({', '.join(expected)}), not {signature}") from None
