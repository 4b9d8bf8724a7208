"""Turns live Python functions into the source of a module that the server can run."""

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
    """Return a module's source that defines the functions and everything that they use.

    With `as_grade`, the module also gives the first function the name `grade`.
    """
    return _Closure(functions).source(as_grade)


class _Closure:
    """Collects the source of some functions, and of the imports, constants and helpers that they use."""

    def __init__(self, functions: Sequence[FunctionType]) -> None:
        self._functions = functions
        self._modules = [function.__module__ for function in functions]
        self._values: dict[str, object] = {}
        self._parts = ["from __future__ import annotations"]

    def source(self, as_grade: bool) -> str:
        for function in self._functions:
            self._add(function.__name__, function)
        name = self._functions[0].__name__
        if as_grade and name != "grade":
            if "grade" in self._values:
                raise TuneryError("The grader uses something else called 'grade'. Rename that.")
            self._parts.append(f"grade = {name}")
        return "\n\n".join(self._parts) + "\n"

    def _add(self, name: str, value: Any) -> None:
        """Add the statement that binds `name` to `value`: an import, a definition or a literal."""
        if name in self._values:
            if self._values[name] is not value:
                raise TuneryError(f"The grader uses two different things called {name!r}. Rename one.")
            return
        self._values[name] = value
        module = getattr(value, "__module__", None)
        real_name = getattr(value, "__name__", "")
        if isinstance(value, ModuleType):
            if _is_user_module(real_name):
                raise TuneryError(f"The grader uses your module {real_name!r}. Import what it needs from it by name.")
            self._parts.append(f"import {real_name}" + ("" if real_name == name else f" as {name}"))
        elif real_name and module and (module in self._modules or _is_user_module(module)):
            self._add_definition(name, value)
        elif module and getattr(sys.modules.get(module), real_name, None) is value:
            self._parts.append(f"from {module} import {real_name} as {name}")
        elif isinstance(value, re.Pattern):
            self._parts.append(f"{name} = __import__('re').compile({value.pattern!r}, {value.flags})")
        else:
            self._parts.append(f"{name} = {_literal(name, value)}")

    def _add_definition(self, name: str, value: Any) -> None:
        """Add the source of a function or a class, after adding every outside name that it uses."""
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
        for used_name in sorted(set(global_names(table)) & scope.keys() - {value.__name__}):
            self._add(used_name, scope[used_name])
            self._parts += _submodule_imports(scope[used_name], used_name, source)
        alias = "" if value.__name__ == name else f"\n{name} = {value.__name__}"
        self._parts.append(source.strip() + alias)


def _is_user_module(module: str) -> bool:
    """Return whether a module is neither in the standard library nor installed, so that the server will lack it."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if not file or module.partition(".")[0] in sys.stdlib_module_names:
        return False
    return not {"site-packages", "dist-packages"} & set(Path(file).parts)


def _dedent(source: str) -> str:
    """Remove a nested definition's indentation. This uses the parser, as dedenting the text would alter its strings."""
    if not source[0].isspace():
        return source
    block: Any = ast.parse(f"if True:\n{source}").body[0]
    return ast.unparse(block.body[0])


def global_names(table: symtable.SymbolTable) -> Iterator[str]:
    """Yield the global names that a scope and its nested scopes use."""
    for symbol in table.get_symbols():
        if symbol.is_global() and (symbol.is_referenced() or symbol.is_declared_global()):
            yield symbol.get_name()
    for child in table.get_children():
        yield from global_names(child)


def _submodule_imports(value: object, name: str, source: str) -> list[str]:
    """Return the imports for the submodules of `value` that `source` uses.

    `import urllib.parse` binds only `urllib`, so the submodule shows only in how the name is used.
    """
    if not isinstance(value, ModuleType):
        return []
    paths = [match.split(".") for match in re.findall(rf"\b{name}((?:\.\w+)+)", source)]
    modules = {value.__name__ + ".".join(parts[:end]) for parts in paths for end in range(2, len(parts) + 1)}
    return [f"__import__({module!r})" for module in sorted(modules & sys.modules.keys())]


def _literal(name: str, value: object) -> str:
    """Return a Python literal that equals `value`, or raise TuneryError if there is none."""
    text = repr(set(value) if isinstance(value, frozenset) else value)
    try:
        if ast.literal_eval(text) == value:
            return f"frozenset({text})" if isinstance(value, frozenset) else text
    except (ValueError, SyntaxError):
        pass
    raise TuneryError(f"The grader uses {name!r}, a {type(value).__name__}, which cannot be sent. {USE_A_FILE}")
