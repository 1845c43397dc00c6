"""Conditions on a case, such as `cols % 256 != 0 and batch > 8`. They are parsed, and never executed."""

import ast
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gate.engine.case import Case
from gate.engine.errors import UsageError, unknown

MAX_CONDITION_CHARS = 500

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: lambda a, b: float(a) * float(b),
    ast.FloorDiv: operator.floordiv,
    ast.Mod: lambda a, b: float(a) % float(b),
    ast.Not: operator.not_,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, choices: item in choices,
    ast.NotIn: lambda item, choices: item not in choices,
}
_STRUCTURE = (ast.BoolOp, ast.And, ast.Or, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Tuple, ast.List)


@dataclass(frozen=True)
class CaseFilter:
    text: str
    tree: ast.expr

    def holds(self, case: Case) -> bool:
        names = {
            **case.shape,
            **case.params,
            "type": case.type,
            "layout": case.layout,
            "values": case.profile,
        }
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Name) and node.id not in names:
                raise UsageError(f"in {self.text!r}: {unknown(f'{case.op} name', node.id, names)}")
        try:
            return bool(_value(self.tree, names))
        except (TypeError, ValueError, ArithmeticError) as error:
            raise UsageError(f"cannot evaluate {self.text!r}: {error}") from None


def parse(text: str) -> CaseFilter:
    try:
        if len(text) > MAX_CONDITION_CHARS:
            raise ValueError(f"it is longer than {MAX_CONDITION_CHARS} characters")
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"cannot read {text[:80]!r}: {getattr(error, 'msg', error)}") from None
    for node in ast.walk(tree):
        if not isinstance(node, (*_OPERATORS, *_STRUCTURE, ast.Name, ast.Load, ast.Constant)):
            raise UsageError(
                f"cannot read {text!r}: use names, numbers, + - * // %, comparisons, and, or, not"
            )
    return CaseFilter(text, tree)


def _value(node: ast.expr, names: dict[str, Any]) -> Any:
    match node:
        case ast.Name():
            return names[node.id]
        case ast.Tuple() | ast.List():
            return [_value(item, names) for item in node.elts]
        case ast.BoolOp():
            return (all if isinstance(node.op, ast.And) else any)(_value(part, names) for part in node.values)
        case ast.BinOp():
            return _OPERATORS[type(node.op)](_value(node.left, names), _value(node.right, names))
        case ast.UnaryOp():
            return _OPERATORS[type(node.op)](_value(node.operand, names))
        case ast.Compare():
            values = [_value(part, names) for part in (node.left, *node.comparators)]
            return all(_OPERATORS[type(op)](*values[i : i + 2]) for i, op in enumerate(node.ops))
        case _:
            assert isinstance(node, ast.Constant)
            return node.value
