"""Turns live functions into the source that the server runs."""

import ast
import inspect
import re
import symtable
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from tunery.sdk.errors import TuneryError

USE_A_FILE = "Put the grader in a file that defines grade(sample, item), and pass its path."


def source_of(functions: Sequence[FunctionType], as_grade: bool) -> str:
    """`as_grade` gives the first function the name `grade` too."""
    return _Closure(functions).source(as_grade)


class _Closure:
    """Functions, with the imports, constants and helpers that they use."""

    def __init__(self, functions: Sequence[FunctionType]) -> None:
        self._functions = functions
        self._values: dict[str, object] = {}
        self._parts = ["from __future__ import annotations"]

    def source(self, as_grade: bool) -> str:
        for function in self._functions:
            self._add(function.__name__, function)
        if as_grade and (name := self._functions[0].__name__) != "grade":
            if "grade" in self._values:
                raise TuneryError("The grader uses something else called 'grade'. Rename that.")
            self._parts.append(f"grade = {name}")
        return "\n\n".join(self._parts) + "\n"

    def _add(self, name: str, value: Any) -> None:
        if name in self._values:
            if self._values[name] is not value:
                raise TuneryError(f"The grader uses two different things called {name!r}. Rename one.")
            return
        self._values[name] = value
        home, own_name = getattr(value, "__module__", None), getattr(value, "__name__", "")
        if isinstance(value, ModuleType):
            if _is_users_own(own_name):
                raise TuneryError(f"The grader uses your module {own_name!r}. Import what it needs from it by name.")
            self._parts.append(f"import {own_name}" + ("" if own_name == name else f" as {name}"))
        elif own_name and home and (home in [each.__module__ for each in self._functions] or _is_users_own(home)):
            self._add_definition(name, value)
        elif home and getattr(sys.modules.get(home), own_name, None) is value:
            self._parts.append(f"from {home} import {own_name} as {name}")
        elif isinstance(value, re.Pattern):
            self._parts.append(f"{name} = __import__('re').compile({value.pattern!r}, {value.flags})")
        else:
            self._parts.append(f"{name} = {_literal(name, value)}")

    def _add_definition(self, name: str, value: Any) -> None:
        if value.__name__ == "<lambda>":
            raise TuneryError("A lambda cannot be sent as a grader or its helper. Write it with def.")
        try:
            source = _dedent(inspect.getsource(value))
        except (OSError, TypeError):
            raise TuneryError(f"The source of {name!r} is not available. {USE_A_FILE}") from None
        function = inspect.unwrap(value)
        if isinstance(function, FunctionType):
            scope = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
        else:
            scope = vars(sys.modules[value.__module__])
        table = symtable.symtable(f"from __future__ import annotations\n{source}", name, "exec")
        for used in sorted(set(global_names(table)) & scope.keys() - {value.__name__}):
            self._add(used, scope[used])
            self._parts += _submodule_imports(scope[used], used, source)
        self._parts.append(source.strip() + ("" if value.__name__ == name else f"\n{name} = {value.__name__}"))


def _is_users_own(module: str) -> bool:
    """Neither the standard library nor an installed package, so the server will not have it."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if not file or module.partition(".")[0] in sys.stdlib_module_names:
        return False
    return not {"site-packages", "dist-packages"} & set(Path(file).parts)


def _dedent(source: str) -> str:
    """A nested definition goes through the parser, since dedenting its text would alter its strings."""
    if not source[0].isspace():
        return source
    block: Any = ast.parse(f"if True:\n{source}").body[0]
    return ast.unparse(block.body[0])


def global_names(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (
        s.get_name() for s in table.get_symbols() if s.is_global() and (s.is_referenced() or s.is_declared_global())
    )
    for child in table.get_children():
        yield from global_names(child)


def _submodule_imports(value: object, name: str, source: str) -> list[str]:
    """`import urllib.parse` binds only `urllib`, so the rest shows only in how the name is used."""
    if not isinstance(value, ModuleType):
        return []
    paths = [match.split(".") for match in re.findall(rf"\b{name}((?:\.\w+)+)", source)]
    modules = {value.__name__ + ".".join(parts[:end]) for parts in paths for end in range(2, len(parts) + 1)}
    return [f"__import__({module!r})" for module in sorted(modules & sys.modules.keys())]


def _literal(name: str, value: object) -> str:
    text = repr(set(value) if isinstance(value, frozenset) else value)
    try:
        if ast.literal_eval(text) == value:
            return f"frozenset({text})" if isinstance(value, frozenset) else text
    except (ValueError, SyntaxError):
        pass
    raise TuneryError(f"The grader uses {name!r}, a {type(value).__name__}, which cannot be sent. {USE_A_FILE}")
