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
_loose_catalog = Catalog()


@contextmanager
def collecting() -> Iterator[Suite]:
    _collecting.append(Suite())
    try:
        yield _collecting[-1]
    finally:
        _collecting.pop()


def current_suite() -> Suite:
    return _collecting[-1] if _collecting else Suite(_loose_catalog)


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

    docs/kernels.md describes each keyword but `route`, which `gate.program` and `--ggml` set.
    """
    file, line = calling_place()
    suite = current_suite()
    the_op = suite.catalog.op(op)
    draft = Kernel(
        name="",
        op=the_op.name,
        backend=checked_name("backend", backend).lower(),
        types=_types(suite.catalog, the_op, types),
        operands=_choices("operands", operands, the_op.operands),
        accumulate=_choices("accumulate", [accumulate], ACCUMULATORS)[0],
        activation_block=activation_block,
        overrides=tuple(_override(suite.catalog, the_op, override) for override in overrides),
        layouts=tuple(layout for layout in LAYOUTS if layout in _choices("layout", layouts, LAYOUTS)),
        needs=tuple(checked_name("need", need) for need in _names("needs", needs)),
        limits={dim: _limit(the_op, dim, limit) for dim, limit in (limits or {}).items()},
        params=_params(the_op, params or {}),
        matches=_match(matches, backend, the_op),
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
        _check_signature(function, the_op)
        own_name = name or getattr(function, "__name__", "")
        if not name and not _NAME.fullmatch(own_name):
            raise UsageError("this callable has no name of its own: pass name=")
        suite.add(DeclaredKernel(replace(draft, name=checked_name("name", own_name)), function, prepare))
        return function

    return declare


def calling_place() -> tuple[str, int]:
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
    taken = {name: tuple(v for v in values if v not in op.opt_in) for name, values in op.params.items()}
    for name, values in given.items():
        if name not in op.params:
            raise UsageError(unknown(f"{op.name} parameter", name, op.params))
        taken[name] = (values,) if isinstance(values, int | float | str) else tuple(values)
        words = [value for value in op.params[name] if isinstance(value, str)]
        if not taken[name] or any(v not in words if words else isinstance(v, str) for v in taken[name]):
            raise UsageError(f"{name} is {values!r}; it takes {' or '.join(words) or 'numbers'}")
    return taken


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
    except ValueError:  # a builtin that does not say
        return
    try:
        signature.bind(*expected)
    except TypeError:
        raise UsageError(f"a {op.name} kernel takes ({', '.join(expected)}), not {signature}") from None
