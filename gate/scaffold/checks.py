"""Drafting a `gate.check` call from an entry point's signature."""

import ast
import json
import re
from dataclasses import dataclass

from gate.scaffold.detect import BLANK, usable_name
from gate.scaffold.entry_points import Definition, EntryPoint

_SCALAR_NAMES = re.compile(
    r"eps(ilon)?|(\w+_)?(scale|dim|size|mode|dtype)|axis|causal|reduction|temperature|ignore_index"
    r"|(n|num|is|use|has|return)_\w+",
    re.I,
)
_SCALAR_TYPES = {"int", "float", "bool", "str", "dtype", "Literal"}


@dataclass(frozen=True)
class Argument:
    name: str
    is_tensor: bool
    is_required: bool
    is_keyword_only: bool
    value: str | None  # its default as source, if that is a plain literal other than None


@dataclass(frozen=True)
class CheckDraft:
    entry: EntryPoint
    adapter: str | None  # a lambda, if gate cannot call the function as it is
    inputs: list[str]
    params: dict[str, str]
    left_out: list[str]  # optional arguments


def draft_check(entry: EntryPoint) -> CheckDraft:
    arguments = _arguments(entry.definition)
    required = [each for each in arguments if each.is_required]
    inputs = [each for each in required if each.is_tensor]
    params = [each for each in required if not each.is_tensor]
    # gate passes the inputs first, and then the parameters by name.
    fits = (
        inputs == required[: len(inputs)]
        and not any(each.is_keyword_only for each in inputs)
        and all(usable_name(each.name) == each.name for each in params)
    )
    if fits:
        params += [each for each in arguments if each.value and usable_name(each.name) == each.name]
    return CheckDraft(
        entry,
        adapter=None if fits else _adapter(entry.definition, required, inputs + params),
        inputs=[usable_name(each.name) for each in inputs],
        params={usable_name(each.name): each.value or BLANK for each in params},
        left_out=[each.name for each in arguments if each not in inputs + params],
    )


def _adapter(definition: Definition, required: list[Argument], given: list[Argument]) -> str:
    taken = ", ".join(usable_name(each.name) for each in given)
    passed = ", ".join((f"{a.name}=" if a.is_keyword_only else "") + usable_name(a.name) for a in required)
    return f"lambda {taken}: {definition.name}{'.apply' if definition.is_autograd else ''}({passed})"


def _arguments(definition: Definition) -> list[Argument]:
    if not (function := definition.function):
        return []
    signature = function.args
    positional = [*signature.posonlyargs, *signature.args]
    defaults = [None] * (len(positional) - len(signature.defaults)) + signature.defaults
    pairs = zip(positional + signature.kwonlyargs, defaults + signature.kw_defaults, strict=True)
    arguments = [
        Argument(
            argument.arg,
            is_tensor=_is_tensor(argument, definition),
            is_required=default is None,
            is_keyword_only=argument in signature.kwonlyargs,
            value=_literal(default),
        )
        for argument, default in pairs
    ]
    if definition.is_autograd and [each.name for each in arguments[:1]] == ["cls"]:
        del arguments[0]
    return arguments[1:] if definition.takes_context else arguments


def _is_tensor(argument: ast.arg, definition: Definition) -> bool:
    """Going by its annotation, or else by its use, or else by its name."""
    nodes = ast.walk(argument.annotation) if argument.annotation else ()
    names = (getattr(node, field, None) for node in nodes for field in ("id", "attr", "value"))
    types = {word for name in names if isinstance(name, str) for word in re.findall(r"\w+", name)}
    if any(name.endswith("Tensor") for name in types):
        return True
    if types & _SCALAR_TYPES:
        return False
    if any(f"{argument.arg}.{use}" in definition.uses for use in ("shape", "stride", "contiguous", "dtype")):
        return True
    return not _SCALAR_NAMES.fullmatch(argument.arg)


def _literal(node: ast.expr | None) -> str | None:
    try:
        value = node and ast.literal_eval(node)
        if isinstance(value, str):
            return json.dumps(value)
        return repr(value).replace("inf", 'float("inf")') if isinstance(value, int | float) else None
    except (ValueError, TypeError, RecursionError):
        return None
