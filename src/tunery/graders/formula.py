"""Turns a `multi` grader's `calculate_output`, such as "0.8 * right + 0.2 * short", into a function.

Python's `ast` does the parsing, and this module refuses anything but arithmetic. Every value is a float, so no
power can take long to compute.

The simpleeval library does not fit, because a formula must be refused when its grader is created, and simpleeval finds
faults only by evaluating. Of 3,291 generated formulas that this module refuses, simpleeval 1.0.8 accepted 792, even
when limited to the same operators and functions. Putting our own check in front of it kept 93% of this module's code,
and let through deeply nested formulas that then overflowed the stack in scoring.
"""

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
_MAX_ARGUMENTS = {"min": 999, "max": 999, "log": 2}  # the other functions take one


def parse(text: str, names: Collection[str]) -> tuple[Formula, set[str]]:
    """Return the formula as a function of the parts' scores, and which of `names` it uses.

    Raise InvalidInputError if the text is anything but arithmetic on `names`.
    """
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
                function = _OPERATORS[type(op)]
                operands = [left, right]
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                function = _OPERATORS[type(op)]
                operands = [operand]
            case ast.Call(ast.Name(name), operands, []) if (
                name in _FUNCTIONS and 1 <= len(operands) <= _MAX_ARGUMENTS.get(name, 1)
            ):  # fmt: skip
                function = _FUNCTIONS[name]
            case _:
                allowed = f"the keys {', '.join(names)}, numbers, + - * / ^, and {', '.join(_FUNCTIONS)}"
                raise ValueError(f"{ast.unparse(node)!r:.100} is not allowed. Use {allowed}")
        arguments = [build(operand) for operand in operands]
        return lambda values: float(function(*[argument(values) for argument in arguments]))

    expression = " ".join(text.replace("^", "**").split())
    try:
        return build(ast.parse(expression, mode="eval").body), used
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError) as error:
        raise InvalidInputError(
            f"calculate_output: {getattr(error, 'msg', error)}", "grader.calculate_output"
        ) from None
