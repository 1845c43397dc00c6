"""Conditions on a case, such as `cols % 256 != 0 and batch > 8`, as in a known failure's `where`."""

import ast
from dataclasses import dataclass

from simpleeval import DEFAULT_OPERATORS, EvalWithCompoundTypes

from gate.engine.case import Case
from gate.engine.errors import UsageError, unknown

MAX_CONDITION_CHARS = 500

# simpleeval knows more syntax than a condition may use, and would object only once it is evaluated.
_SYNTAX = (
    *(ast.Name, ast.Load, ast.Constant, ast.Tuple, ast.List),
    *(ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not, ast.USub),
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod),
    *(ast.Compare, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.In, ast.NotIn),
)
# These take only numbers: on a string, either could build one of any length.
_OPERATORS = DEFAULT_OPERATORS | {
    ast.Mult: lambda a, b: float(a) * float(b),
    ast.Mod: lambda a, b: float(a) % float(b),
}


@dataclass(frozen=True)
class CaseFilter:
    text: str
    tree: ast.expr

    def holds(self, case: Case) -> bool:
        names = case.shape | case.params | {"type": case.type, "layout": case.layout, "values": case.profile}
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Name) and node.id not in names:
                raise UsageError(f"in {self.text!r}: {unknown(f'{case.op} name', node.id, names)}")
        evaluator = EvalWithCompoundTypes(_OPERATORS, names=names)
        # Unlike in Python, (1, 2) equals [1, 2], and `and` and `or` give only true or false.
        nodes, and_or = evaluator.nodes, evaluator.nodes[ast.BoolOp]
        nodes[ast.Tuple], nodes[ast.BoolOp] = nodes[ast.List], lambda node: bool(and_or(node))
        try:
            return bool(evaluator.eval(self.text, self.tree))
        except (TypeError, ValueError, ArithmeticError) as error:
            raise UsageError(f"cannot evaluate {self.text!r}: {error}") from None


def parse(text: str) -> CaseFilter:
    try:
        if len(text) > MAX_CONDITION_CHARS:
            raise ValueError(f"it is longer than {MAX_CONDITION_CHARS} characters")
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"cannot read {text[:80]!r}: {getattr(error, 'msg', error)}") from None
    if not all(isinstance(node, _SYNTAX) for node in ast.walk(tree)):
        raise UsageError(f"cannot read {text!r}: use names, numbers, + - * // %, comparisons, and, or, not")
    return CaseFilter(text, tree)
