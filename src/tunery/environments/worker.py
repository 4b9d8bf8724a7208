"""The process that a Python environment runs in, confined as a grader's is. It holds many episodes at once.

Each episode runs the source anew, and has its own globals, helper modules, random numbers and folder.
"""

import gc
import inspect
import json
import linecache
import os
import random
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, cast

from pydantic import TypeAdapter, ValidationError, validate_call
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from tunery.environments import MAX_RESULT_CHARACTERS
from tunery.graders import worker
from tunery.graders.sandbox.loading import PACKAGES, as_score, finished, require_imports

FILENAME = "environment.py"
_HOOKS = {"reset": "reset(item)", "reward": "reward(sample, item)"}


class _Episode:
    def __init__(self, scratch: Path, folder: str | None, seed: int) -> None:
        self.module = ModuleType("environment")
        self.module.__file__ = str(Path(folder or "", FILENAME))
        self.scratch, self._folder = tempfile.mkdtemp(dir=scratch), folder
        self._modules, self._random = {"environment": self.module}, random.Random(seed).getstate()

    @contextmanager
    def entered(self) -> Iterator[dict[str, Any]]:
        os.chdir(self.scratch)
        tempfile.tempdir = self.scratch
        sys.modules.update(self._modules)
        random.setstate(self._random)
        try:
            yield vars(self.module)
        finally:
            own = [name for name, module in list(sys.modules.items()) if self._owns(module)]
            self._modules, self._random = {name: sys.modules.pop(name) for name in own}, random.getstate()

    def _owns(self, module: ModuleType) -> bool:
        path = getattr(module, "__dict__", {}).get("__file__") or ""
        return module is self.module or bool(self._folder and path.startswith(self._folder) and PACKAGES not in path)


class _Hosted:
    _code: CodeType

    def __init__(self) -> None:
        self._episodes: dict[str, _Episode] = {}
        self._scratch, self._ended = Path.cwd(), True

    def load(self, source: str, folder: str | None) -> str:
        sys.path[:0] = [folder, str(Path(folder, PACKAGES))] if folder else []
        linecache.cache[FILENAME] = (len(source), None, source.splitlines(keepends=True), FILENAME)
        self._code, self._folder = compile(source, FILENAME, "exec"), folder
        gc.freeze()  # so that collecting what episodes leave is quick
        with _Episode(self._scratch, folder, 0).entered() as names:
            exec(self._code, names)
            require_imports(source, folder, FILENAME)
            for hook, form in _HOOKS.items():
                if hook in names and len(inspect.signature(names[hook]).parameters) != form.count(",") + 1:
                    raise TypeError(f"write {hook} as: def {form}")
            if not (tools := _tools(names)):
                raise TypeError("the source defines no tool. Each function whose name has no leading _ is one")
            return json.dumps({"tools": list(map(_definition, tools.values())), "reward": "reward" in names})

    def run(self, request: dict[str, Any]) -> str:
        if request["action"] == "reset":
            if self._ended:  # a database that was left open is closed only by the collector
                self._ended = False
                gc.collect()
            self._episodes[request["episode"]] = _Episode(self._scratch, self._folder, request["seed"])
        with self._episodes[request["episode"]].entered() as names:
            if request["action"] == "call":
                return _call(_tools(names)[request["name"]], request["arguments"])
            if request["action"] == "reset":
                exec(self._code, names)
                finished(names.get("reset", lambda _: None)(request["item"]))
                return "{}"
            episode, self._ended = self._episodes.pop(request["episode"]), True
            try:
                reward = finished(names["reward"](request["sample"], request["item"])) if "reward" in names else None
            finally:
                os.chdir(self._scratch)
                shutil.rmtree(episode.scratch, ignore_errors=True)
            return json.dumps({"reward": as_score(reward, "reward")})


def _tools(names: dict[str, Any]) -> dict[str, Callable[..., Any]]:
    own = [
        value
        for name, value in names.items()
        if inspect.isfunction(value) and value.__module__ == "environment" and name == value.__name__
    ]
    public = [each for each in own if not each.__name__.startswith("_") and each.__name__ not in _HOOKS]
    return {each.__name__: each for each in names.get("TOOLS", public)}


class _Untitled(GenerateJsonSchema):
    """Titles repeat the names, and would be paid for in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _definition(tool: Callable[..., Any]) -> dict[str, Any]:
    for name, parameter in inspect.signature(tool).parameters.items():
        named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if parameter.annotation is parameter.empty or not named:
            raise TypeError(
                f"the tool {tool.__name__} must name and type each parameter, as in `{name}: str`. "
                "If it is a helper, start its name with _"
            )
    schema = TypeAdapter(cast(Any, tool)).json_schema(schema_generator=_Untitled)
    parameters = {"type": "object"} | {name: value for name, value in schema.items() if name != "additionalProperties"}
    function = {"name": tool.__name__, "description": inspect.getdoc(tool), "parameters": parameters}
    return {"type": "function", "function": function}


def _call(tool: Callable[..., Any], arguments: dict[str, Any]) -> str:
    try:
        value = finished(validate_call(tool)(**arguments))
        field, text = "result", value if isinstance(value, str) else _as_json(value)
    except ValidationError as error:
        field, text = "error", "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
    except Exception as error:
        field, text = "error", f"{type(error).__name__}: {error}"
    return json.dumps({field: text[: MAX_RESULT_CHARACTERS + 1].encode(errors="replace").decode()})


def _as_json(value: object) -> str:
    """Spaced as `json.dumps` does by default, which is what a tenant's own loop will most likely send."""
    return json.dumps(to_jsonable_python(value, fallback=str), ensure_ascii=False)


if __name__ == "__main__":
    worker.main(int(sys.argv[1]), _Hosted())
