"""Loads and calls a tenant's code. This runs inside the sandbox, so it needs the standard library alone."""

import ast
import inspect
import linecache
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

FILENAME = "grader.py"
PACKAGES = ".packages"  # in a bundle: where its requirements were installed


class Loaded:
    def __init__(self) -> None:
        self._module = sys.modules["grader"] = ModuleType("grader")
        self._functions: dict[str, Callable[..., Any]] = {}

    def load(
        self, source: str, folder: str | None = None, functions: list[str] | None = None
    ) -> dict[str, list[float]]:
        """The names of its reward functions. There are none if it has `grade`."""
        if folder:
            tempfile.tempdir = str(Path.cwd())
            os.chdir(folder)
            sys.path[:0] = [folder, str(Path(folder, PACKAGES))]
            self._module.__file__ = str(Path(folder, FILENAME))
        linecache.cache[FILENAME] = (len(source), None, source.splitlines(keepends=True), FILENAME)
        exec(compile(source, FILENAME, "exec"), names := vars(self._module))
        require_imports(source, folder)
        if not functions and "grade" in names:
            _require_grade(names["grade"])
            return {}
        for name in functions or [name for name, value in names.items() if _is_reward_function(name, value)]:
            if not callable(names.get(name)):
                raise TypeError(f"the source defines no function {name}")
            self._functions[name] = names[name]
        if not self._functions:
            raise TypeError("the source must define a plain function: def grade(sample, item), or TRL reward functions")
        return {name: [] for name in self._functions}

    def run(self, request: dict[str, Any]) -> float | dict[str, list[float | None]] | None:
        if not self._functions:
            return as_score(self._module.grade(request["sample"], request["item"]), "grade")
        state, count = SimpleNamespace(**request.pop("trainer_state")), len(request["completions"])
        unused = {"log_extra": lambda *_, **__: None, "log_metric": lambda *_, **__: None}
        scores = {}
        for name, function in self._functions.items():
            returned = finished(function(**request, **unused, trainer_state=state))
            if not hasattr(returned, "__len__") or len(returned) != count:
                raise TypeError(f"{name} must return a list with one score for each of its {count} completions")
            scores[name] = [as_score(score, name) for score in returned]
        return scores


def _require_grade(grade: Any) -> None:
    if not callable(grade) or inspect.iscoroutinefunction(grade):
        raise TypeError("the source must define a plain function: def grade(sample, item)")
    try:
        inspect.signature(grade).bind({}, {})
    except TypeError:
        raise TypeError("grade must take two arguments: def grade(sample, item)") from None


def _is_reward_function(name: str, value: Any) -> bool:
    if name.startswith("_") or not inspect.isfunction(value) or value.__module__ != "grader":
        return False
    parameters = inspect.signature(value).parameters
    return "completions" in parameters and any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def finished(result: Any) -> Any:
    """Run a coroutine with no event loop, which would need a socket."""
    if not inspect.iscoroutine(result):
        return result
    try:
        while True:
            result.send(None)
    except StopIteration as end:
        return end.value


def as_score(score: Any, function: str) -> float | None:
    if score is None:
        return None
    if isinstance(score, str) or not hasattr(score, "__float__"):
        raise TypeError(f"{function} returned a {type(score).__name__}; it must return a number or None")
    return float(score)


def require_imports(source: str, folder: str | None, main: str = FILENAME) -> None:
    """An import inside a function would otherwise fail only once training has begun."""
    files = [Path(getattr(module, "__file__", None) or "/") for module in list(sys.modules.values())]
    own = [p for p in files if folder and p.is_relative_to(folder) and PACKAGES not in p.parts and p.name != main]
    for tree in [ast.parse(source), *(ast.parse(path.read_bytes()) for path in own if path.suffix == ".py")]:
        for name in _sure_imports(tree):
            if name not in sys.modules and not find_spec(name):
                raise ModuleNotFoundError(f"No module named {name!r}. List it in its folder's requirements.txt.")


def _sure_imports(node: ast.AST) -> Iterator[str]:
    """Not those under a `try` or an `if`, which may be optional or never run."""
    if isinstance(node, ast.Import):
        yield from (alias.name.partition(".")[0] for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
        yield node.module.partition(".")[0]
    elif not isinstance(node, ast.Try | ast.If | ast.With | ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _sure_imports(child)
