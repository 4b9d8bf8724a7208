"""Turns a grader, in any of the forms that a user may give, into its wire form: the JSON that the API takes."""

import inspect
import json
import os
import re
import tokenize
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import BuiltinFunctionType
from typing import Any

from tunery.sdk.errors import TuneryError
from tunery.sdk.grader_source import script_source
from tunery.sdk.grader_source.folders import MAIN_FILE, folder_files, imported_files
from tunery.sdk.grader_source.function_source import USE_A_FILE, name_of, source_of

Function = Callable[..., Any]
_REWARD_PARAMETERS = {"prompts", "completions", "completion_ids", "solution_str", "solution_strs"}


@dataclass(frozen=True)
class RewardFunctions:
    """Reward functions written for TRL or verl, with their `reward_weights`.

    `functions` holds the functions themselves or, if `script` is given, their names in that script.
    """

    functions: Sequence[Function | str]
    weights: Sequence[float] | None = None
    script: str | os.PathLike[str] | None = None


# A grader can be given as any of these:
# - a function `grade(sample, item)`, or one or more reward functions for TRL or verl;
# - the path of a Python file, of a folder, or of a JSON file that holds the wire form;
# - "script.py:first,second", which names functions in a script;
# - "saved:name" or "saved:name@2";
# - the wire form. The parts of a `multi` grader can be any of these.
GraderLike = Function | Sequence[Function] | RewardFunctions | str | os.PathLike[str] | Mapping[str, Any]


def wire_grader(grader: GraderLike, folder: Path = Path()) -> dict[str, Any]:
    """Return the grader's wire form. Relative paths start from `folder`.

    If the grader needs other files, `bundle` maps their names to their paths until `sending.py` uploads them.
    """
    if isinstance(grader, Mapping):
        parts = grader.get("graders")
        if grader.get("type") == "multi" and isinstance(parts, Mapping):
            return {**grader, "graders": {key: wire_grader(part, folder) for key, part in parts.items()}}
        return dict(grader)
    if isinstance(grader, str) and (saved := re.fullmatch(r"saved:([^@]+)(?:@(\d+))?", grader)):
        return {"type": "saved", "name": saved[1], "version": int(saved[2]) if saved[2] else None}
    if isinstance(grader, str | os.PathLike):
        if script := re.fullmatch(r"(.+\.py):([\w, ]+)", os.fspath(grader)):
            return _from_path(folder / script[1], re.findall(r"\w+", script[2]))
        return _from_path(folder / grader, [])
    if isinstance(grader, RewardFunctions):
        if grader.script:
            names = [each if isinstance(each, str) else name_of(each) for each in grader.functions]
            wire = _from_path(Path(grader.script), names)
        else:
            wire = _from_functions(grader.functions, is_list=True)
        return wire | ({"weights": list(grader.weights)} if grader.weights else {})
    if isinstance(grader, Sequence):
        return _from_functions(grader, is_list=True)
    return _from_functions([grader], is_list=False)


def _from_functions(functions: Sequence[Any], is_list: bool) -> dict[str, Any]:
    """Return the wire form of live callables. Those in a list are reward functions, and one alone may be `grade`."""
    if not functions:
        raise TuneryError("The list of reward functions is empty. Add one.")
    for function in functions:
        if isinstance(function, str):
            raise TuneryError(
                f"{function!r:.100} is text, not a function. To name the functions in a file, pass "
                'RewardFunctions(names, script="train.py").'
            )
        if not callable(function) or isinstance(function, BuiltinFunctionType):
            raise TuneryError(f"A {type(function).__name__} cannot be sent as a grader. {USE_A_FILE}")
    as_grade = not (is_list or _is_reward_function(functions[0]))
    source, names = source_of(functions, as_grade)
    wire = {"type": "python", "name": "+".join(names)[:100], "source": source}
    return wire if as_grade else wire | {"functions": names}


def _is_reward_function(function: Function) -> bool:
    """Return whether a callable was written for TRL or verl, and is not `grade(sample, item)`."""
    parameters = inspect.signature(function).parameters
    is_verls_own = name_of(function) == "compute_score" and "ground_truth" in parameters
    takes_only_keywords = [each.kind for each in parameters.values()] == [inspect.Parameter.VAR_KEYWORD]
    return is_verls_own or takes_only_keywords or bool(_REWARD_PARAMETERS & parameters.keys())


def _from_path(path: Path, names: list[str]) -> dict[str, Any]:
    """Return the wire form of a file or a folder. `names` chooses functions from a script, and may be empty."""
    is_folder = path.is_dir()
    main_file = path / MAIN_FILE if is_folder else path
    source = read_source(main_file)
    if path.suffix.lower() == ".json" and not is_folder:
        try:
            return wire_grader(dict(json.loads(source)), path.parent)
        except (ValueError, TypeError, RecursionError) as error:
            raise TuneryError(f"{path} is not a grader in JSON: {error}") from None
    wire: dict[str, Any] = {"type": "python", "name": path.resolve().stem, "source": source}
    if not (fields := script_source.grader_fields(source, str(main_file), names)):
        return wire  # The server reports where the source is malformed.
    wire |= fields
    files = folder_files(path) if is_folder else imported_files(wire["source"], path.parent)
    return wire | ({"bundle": files} if files else {})


def read_source(path: Path, noun: str = "grader") -> str:
    """Read a source file in the encoding that Python would use. An error calls it "the `noun`'s file"."""
    try:
        with tokenize.open(path) as file:
            return file.read()
    except OSError as error:
        raise TuneryError(f"The {noun}'s file {os.fspath(path)!r:.200} cannot be read: {error.strerror}.") from None
    except (SyntaxError, UnicodeDecodeError):
        raise TuneryError(f"The {noun}'s file {path} is not UTF-8 text. Save it as UTF-8.") from None
