"""The worker process that a Python environment runs in. It is confined in the same way as a grader's worker.

One worker holds many episodes at once. Each episode runs the source anew, and has its own globals, helper modules,
random numbers and scratch folder.
"""

import gc
import inspect
import json
import os
import random
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, cast

from pydantic import TypeAdapter, ValidationError, validate_call
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from tunery.environments import MAX_RESULT_CHARACTERS
from tunery.graders import worker
from tunery.graders.reward_functions.results import as_score, run_if_coroutine
from tunery.graders.sandbox.loading import PACKAGES, compile_source, require_imports

FILENAME = "environment.py"
_HOOKS = {"reset": "reset(item)", "reward": "reward(sample, item)"}


class _Episode:
    """The state of the interpreter that belongs to one episode. `folder` is the environment's unpacked bundle."""

    def __init__(self, scratch: Path, folder: str | None, seed: int) -> None:
        self.module = ModuleType("environment")
        self.module.__file__ = str(Path(folder or "", FILENAME))
        self.scratch = tempfile.mkdtemp(dir=scratch)
        self._folder = folder
        self._modules = {"environment": self.module}
        self._random = random.Random(seed).getstate()

    @contextmanager
    def entered(self) -> Iterator[dict[str, Any]]:
        """Switch to this episode's folder, modules and random state, and yield its globals."""
        os.chdir(self.scratch)
        tempfile.tempdir = self.scratch
        sys.modules.update(self._modules)
        random.setstate(self._random)
        try:
            yield vars(self.module)
        finally:
            self._modules = {
                name: sys.modules.pop(name) for name, module in list(sys.modules.items()) if self._owns(module)
            }
            self._random = random.getstate()

    def close(self) -> None:
        """Shut down the episode's `multiprocessing` pools, which would hang if their processes were killed first."""
        if "multiprocessing.pool" in sys.modules:
            for module in self._modules.values():
                vars(module).clear()
            gc.collect()

    def _owns(self, module: ModuleType) -> bool:
        """Say whether the module is the tenant's own code. Installed packages are shared between episodes."""
        path = getattr(module, "__dict__", {}).get("__file__") or ""
        return module is self.module or bool(self._folder and path.startswith(self._folder) and PACKAGES not in path)


class _EnvironmentCode:
    """A tenant's environment, with the `load` and `run` methods that `graders.worker.main` calls."""

    _code: CodeType

    def __init__(self) -> None:
        self._episodes: dict[str, _Episode] = {}
        self._scratch = Path.cwd()
        self._needs_collection = True  # whether an episode has ended since garbage was last collected

    def load(self, source: str, folder: str | None) -> str:
        """Run the source once to check it, and return the environment's description as JSON."""
        if folder:
            sys.path[:0] = [folder, str(Path(folder, PACKAGES))]
        self._code = compile_source(source, FILENAME)
        self._folder = folder
        gc.freeze()  # later collections then look only at what episodes leave, which is quick
        with closing(_Episode(self._scratch, folder, 0)) as episode, episode.entered() as names:
            exec(self._code, names)
            require_imports(source, folder, FILENAME)
            for hook, form in _HOOKS.items():
                if hook in names and len(inspect.signature(names[hook]).parameters) != form.count(",") + 1:
                    raise TypeError(f"write {hook} as: def {form}")
            tools = _tools(names)
            if not tools:
                raise TypeError("the source defines no tool. A tool is any function whose name does not start with _")
            return json.dumps({"tools": list(map(_definition, tools.values())), "reward": "reward" in names})

    def run(self, request: dict[str, Any]) -> str:
        """Handle a `reset`, `call` or `finish` request, and return the reply as JSON.

        A `finish` with no `sample` drops the state of an episode that goes on in another worker, and gives no reward.
        """
        action = request["action"]
        episode_id = request["episode"]
        if action == "finish" and episode_id not in self._episodes:
            return "{}"
        if action == "reset":
            if self._needs_collection:  # a database that an episode left open is closed only by the garbage collector
                self._needs_collection = False
                gc.collect()
            self._episodes[episode_id] = _Episode(self._scratch, self._folder, request["seed"])
        episode = self._episodes[episode_id]
        with closing(episode) if action == "finish" else nullcontext(), episode.entered() as names:
            if action == "call":
                return _call(_tools(names)[request["name"]], request["arguments"])
            if action == "reset":
                exec(self._code, names)
                if "reset" in names:
                    run_if_coroutine(names["reset"](request["item"]))
                return "{}"
            del self._episodes[episode_id]
            self._needs_collection = True
            try:
                is_scored = "reward" in names and "sample" in request
                reward = run_if_coroutine(names["reward"](request["sample"], request["item"])) if is_scored else None
            finally:
                os.chdir(self._scratch)
                shutil.rmtree(episode.scratch, ignore_errors=True)
            return json.dumps({"reward": as_score(reward, "reward")})


def _tools(names: dict[str, Any]) -> dict[str, Callable[..., Any]]:
    """Return the tools by name: the source's `TOOLS` if it has that list, or else its public functions.

    The hooks `reset` and `reward` are not tools.
    """
    public = [
        value
        for name, value in names.items()
        if inspect.isfunction(value)
        and value.__module__ == "environment"
        and name == value.__name__
        and not name.startswith("_")
        and name not in _HOOKS
    ]
    return {tool.__name__: tool for tool in names.get("TOOLS", public)}


class _SchemaWithoutTitles(GenerateJsonSchema):
    """Generates JSON schemas without titles, which only repeat the names and would cost tokens in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _definition(tool: Callable[..., Any]) -> dict[str, Any]:
    """Describe a function as a tool in OpenAI's format, from its signature and its docstring."""
    for name, parameter in inspect.signature(tool).parameters.items():
        named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if parameter.annotation is parameter.empty or not named:
            raise TypeError(
                f"the tool {tool.__name__} must name and type each parameter, as in `{name}: str`. "
                "If it is a helper, start its name with _"
            )
    schema = TypeAdapter(cast(Any, tool)).json_schema(schema_generator=_SchemaWithoutTitles)
    parameters = {"type": "object"} | {name: value for name, value in schema.items() if name != "additionalProperties"}
    function = {"name": tool.__name__, "description": inspect.getdoc(tool), "parameters": parameters}
    return {"type": "function", "function": function}


def _call(tool: Callable[..., Any], arguments: dict[str, Any]) -> str:
    """Call a tool with validated arguments, and return JSON that holds either its `result` or an `error`."""
    field = "error"
    try:
        value = run_if_coroutine(validate_call(tool)(**arguments))
        text = value if isinstance(value, str) else _as_json(value)
        field = "result"
    except ValidationError as error:
        text = "; ".join(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
    # One character over the limit is kept, so that the parent can tell that the text was cut.
    return json.dumps({field: text[: MAX_RESULT_CHARACTERS + 1].encode(errors="replace").decode()})


def _as_json(value: object) -> str:
    """Return JSON with `json.dumps`'s default spacing, which a tenant's own agent loop will most likely send too."""
    return json.dumps(to_jsonable_python(value, fallback=str), ensure_ascii=False)


if __name__ == "__main__":
    worker.main(int(sys.argv[1]), _EnvironmentCode())
