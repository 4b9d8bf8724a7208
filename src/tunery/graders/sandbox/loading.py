"""Loads and calls a tenant's code. This module runs inside the sandbox, so it uses only the standard library."""

import ast
import inspect
import linecache
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

FILENAME = "grader.py"
PACKAGES = ".packages"  # the folder, inside a bundle of a tenant's code, where its requirements were installed


class GraderCode:
    """A tenant's grader, which has either `grade(sample, item)` or reward functions written for TRL."""

    def __init__(self) -> None:
        self._module = sys.modules["grader"] = ModuleType("grader")
        self._functions: dict[str, Callable[..., Any]] = {}

    def load(
        self, source: str, folder: str | None = None, functions: list[str] | None = None
    ) -> dict[str, list[float]]:
        """Run the source, and return a dict whose keys name its reward functions. It is empty if `grade` is used.

        `folder` is the grader's unpacked bundle, if any. `functions` names the reward functions, which are otherwise
        recognised by their parameters.
        """
        if folder:
            tempfile.tempdir = str(Path.cwd())
            os.chdir(folder)
            sys.path[:0] = [folder, str(Path(folder, PACKAGES))]
            self._module.__file__ = str(Path(folder, FILENAME))
        names = vars(self._module)
        exec(compile_source(source, FILENAME), names)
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
        """Return `grade`'s score for one sample, or each reward function's scores for a group of completions."""
        if not self._functions:
            return as_score(self._module.grade(request["sample"], request["item"]), "grade")
        state = SimpleNamespace(**request.pop("trainer_state"))
        count = len(request["completions"])
        loggers = {"log_extra": lambda *_, **__: None, "log_metric": lambda *_, **__: None}
        scores = {}
        for name, function in self._functions.items():
            returned = run_if_coroutine(function(**request, **loggers, trainer_state=state))
            if not hasattr(returned, "__len__") or len(returned) != count:
                raise TypeError(f"{name} must return a list with one score for each of its {count} completions")
            scores[name] = [as_score(score, name) for score in returned]
        return scores


def compile_source(source: str, filename: str) -> CodeType:
    """Compile source that is in no file, in such a way that tracebacks still show its lines."""
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    return compile(source, filename, "exec")


def _require_grade(grade: Any) -> None:
    if not callable(grade) or inspect.iscoroutinefunction(grade):
        raise TypeError("the source must define a plain function: def grade(sample, item)")
    try:
        inspect.signature(grade).bind({}, {})
    except TypeError:
        raise TypeError("grade must take two arguments: def grade(sample, item)") from None


def _is_reward_function(name: str, value: Any) -> bool:
    """Say whether this is a public function of the grader's own that takes `completions` and `**kwargs`."""
    if name.startswith("_") or not inspect.isfunction(value) or value.__module__ != "grader":
        return False
    parameters = inspect.signature(value).parameters
    return "completions" in parameters and any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
    )


def run_if_coroutine(result: Any) -> Any:
    """Return a function's result, first running it to its end if it is a coroutine.

    No event loop is used, because a loop needs a socket and the sandbox allows none.
    """
    if not inspect.iscoroutine(result):
        return result
    try:
        while True:
            result.send(None)
    except StopIteration as end:
        return end.value


def as_score(score: Any, function: str) -> float | None:
    """Return what `function` returned as a float or None, or raise TypeError if it is neither."""
    if score is None:
        return None
    if isinstance(score, str) or not hasattr(score, "__float__"):
        raise TypeError(f"{function} returned a {type(score).__name__}; it must return a number or None")
    return float(score)


def require_imports(source: str, folder: str | None, main: str = FILENAME) -> None:
    """Raise ModuleNotFoundError if the source, or a module that it loaded from `folder`, imports a missing package.

    An import inside a function would otherwise fail only once training has begun.
    """
    paths = [Path(getattr(module, "__file__", None) or "/") for module in list(sys.modules.values())]
    helpers = [
        path
        for path in paths
        if folder and path.is_relative_to(folder) and PACKAGES not in path.parts and path.name != main
    ]
    for tree in [ast.parse(source), *(ast.parse(path.read_bytes()) for path in helpers if path.suffix == ".py")]:
        for name in _required_imports(tree):
            if name not in sys.modules and not find_spec(name):
                raise ModuleNotFoundError(f"No module named {name!r}. List it in its folder's requirements.txt.")


def _required_imports(node: ast.AST) -> Iterator[str]:
    """Yield the imported packages, except under `try`, `if` or `with`, where an import may be optional or not run."""
    if isinstance(node, ast.Import):
        yield from (alias.name.partition(".")[0] for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
        yield node.module.partition(".")[0]
    elif not isinstance(node, ast.Try | ast.If | ast.With | ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _required_imports(child)
