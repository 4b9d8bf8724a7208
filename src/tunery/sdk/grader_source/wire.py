"""Turns what people call a grader (functions, a file, a script, a folder, a saved name) into its wire form."""

import ast
import inspect
import json
import os
import re
import tokenize
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any

from tunery.sdk.errors import TuneryError
from tunery.sdk.grader_source import script_source
from tunery.sdk.grader_source.folders import MAIN_FILE, folder_files, imported_files
from tunery.sdk.grader_source.function_source import USE_A_FILE, source_of

Function = Callable[..., Any]


@dataclass(frozen=True)
class RewardFunctions:
    """TRL's reward functions with their `reward_weights`: the functions themselves, or their names in `script`."""

    functions: Sequence[Function | str]
    weights: Sequence[float] | None = None
    script: str | os.PathLike[str] | None = None


# `grade(sample, item)`, or TRL's reward functions. A path to a Python file, a folder, or a JSON file with the wire
# form. "script.py:first,second". "saved:name" or "saved:name@2". The wire form, whose parts can be any of these.
GraderLike = Function | Sequence[Function] | RewardFunctions | str | os.PathLike[str] | Mapping[str, Any]


def wire_grader(grader: GraderLike, folder: Path = Path()) -> dict[str, Any]:
    """Where a grader has files, its `bundle` maps their names to their paths, until they are uploaded."""
    if isinstance(grader, Mapping):
        parts = grader.get("graders")
        if grader.get("type") == "multi" and isinstance(parts, Mapping):
            return {**grader, "graders": {key: wire_grader(part, folder) for key, part in parts.items()}}
        return dict(grader)
    if isinstance(grader, str) and (saved := re.fullmatch(r"saved:([^@]+)(?:@(\d+))?", grader)):
        return {"type": "saved", "name": saved[1], "version": int(saved[2]) if saved[2] else None}
    if isinstance(grader, str | os.PathLike):
        named = re.fullmatch(r"(.+\.py):([\w, ]+)", os.fspath(grader))
        return _from_path(folder / named[1], re.findall(r"\w+", named[2])) if named else _from_path(folder / grader, [])
    if isinstance(grader, RewardFunctions):
        names = [each if isinstance(each, str) else each.__name__ for each in grader.functions]
        made = (
            _from_path(Path(grader.script), names) if grader.script else _from_functions(grader.functions, as_trl=True)
        )
        return made | ({"weights": list(grader.weights)} if grader.weights else {})
    return (
        _from_functions(grader, as_trl=True)
        if isinstance(grader, Sequence)
        else _from_functions([grader], as_trl=False)
    )


def _from_functions(given: Sequence[object], as_trl: bool) -> dict[str, Any]:
    functions = [each for each in given if isinstance(each, FunctionType)]
    if len(functions) < len(given) or not given:
        other = next((type(each).__name__ for each in given if each not in functions), "list of nothing")
        raise TuneryError(f"A {other} cannot be sent as a grader. {USE_A_FILE}")
    as_trl = as_trl or "completions" in inspect.signature(functions[0]).parameters
    names = [each.__name__ for each in functions]
    wire = {"type": "python", "name": "+".join(names)[:100], "source": source_of(functions, as_grade=not as_trl)}
    return wire | ({"functions": names} if as_trl else {})


def _from_path(path: Path, names: list[str]) -> dict[str, Any]:
    main = path / MAIN_FILE if path.is_dir() else path
    source = text_of(main)
    if path.suffix.lower() == ".json" and main is path:
        try:
            return wire_grader(dict(json.loads(source)), path.parent)
        except (ValueError, TypeError, RecursionError) as error:
            raise TuneryError(f"{path} is not a grader in JSON: {error}") from None
    wire: dict[str, Any] = {"type": "python", "name": path.resolve().stem, "source": source}
    try:
        tree = ast.parse(source)
        if names or script_source.is_trainer_script(tree) or not script_source.defines_grade(tree):
            taken = script_source.extract(source, str(main), names)
            wire |= {"source": taken.source} | (
                {} if names == ["grade"] else {"functions": taken.functions, "weights": taken.weights}
            )
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return wire  # the server says where
    files = imported_files(wire["source"], path.parent) if main is path else folder_files(path)
    return wire | ({"bundle": files} if files else {})


def text_of(path: Path, noun: str = "grader") -> str:
    try:
        with tokenize.open(path) as file:
            return file.read()
    except OSError as error:
        raise TuneryError(f"The {noun}'s file {os.fspath(path)!r:.200} cannot be read: {error.strerror}.") from None
    except (SyntaxError, UnicodeDecodeError):
        raise TuneryError(f"The {noun}'s file {path} is not UTF-8 text. Save it as UTF-8.") from None
