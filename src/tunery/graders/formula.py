"""A `multi` grader's formula. It is all in floats, so no power can take long."""

import ast
import math
import operator
from collections.abc import Callable, Collection, Mapping

from tunery.schemas.base import InvalidInputError

Formula = Callable[[Mapping[str, float]], float]

_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., float]] = {
    "min": lambda *values: min(values),
    "max": lambda *values: max(values),
    "abs": abs,
    **{name: getattr(math, name) for name in ("floor", "ceil", "exp", "sqrt", "log")},
}


def parse(text: str, names: Collection[str]) -> tuple[Formula, set[str]]:
    """The formula, and the names that it uses."""
    used: set[str] = set()

    def build(node: ast.expr) -> Formula:
        match node:
            case ast.Constant(int() | float() as number):
                constant = float(number)
                return lambda _: constant
            case ast.Name(name) if name in names:
                used.add(name)
                return lambda values: values[name]
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                function, operands = _OPERATORS[type(op)], [left, right]
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                function, operands = _OPERATORS[type(op)], [operand]
            case ast.Call(ast.Name(name), operands, []) if name in _FUNCTIONS and len(operands) in _counts(name):
                function = _FUNCTIONS[name]
            case _:
                allowed = f"the keys {', '.join(names)}, numbers, + - * / ^, and {', '.join(_FUNCTIONS)}"
                raise ValueError(f"{ast.unparse(node)!r:.100} is not allowed. Use {allowed}")
        built = [build(each) for each in operands]
        return lambda values: float(function(*[each(values) for each in built]))

    try:
        return build(ast.parse(" ".join(text.replace("^", "**").split()), mode="eval").body), used
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError) as error:
        raise InvalidInputError(
            f"calculate_output: {getattr(error, 'msg', error)}", "grader.calculate_output"
        ) from None


def _counts(function: str) -> range:
    return range(1, 1000 if function in ("min", "max") else 3 if function == "log" else 2)
