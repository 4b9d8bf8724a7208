"""Parses the JSON that most formats write a call in. Each function raises `ValueError` for text that is not a call."""

import json
import re

from pydantic_core import from_json

from tunery.schemas.tools import FunctionCall

JSON_QUOTES = re.compile(r'\\.|(")', re.DOTALL)
_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")


def function_call(name: object, arguments: object) -> FunctionCall:
    """Return the call with this name and these arguments, which must be a JSON object with no NaN or infinity."""
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("a call needs a name, and an object of arguments")
    return FunctionCall(name=name, arguments=json.dumps(arguments, ensure_ascii=False, allow_nan=False))


def named_call(value: object) -> FunctionCall:
    """Return the call in a JSON object that has a `name`, and `arguments` or `parameters`."""
    match value:
        case {"name": name, "arguments": arguments} | {"name": name, "parameters": arguments}:
            return function_call(name, arguments)
    raise ValueError("a call needs a name and arguments")


def listed_calls(value: object) -> list[FunctionCall]:
    """Return the calls in a JSON list of one or more."""
    if not (value and isinstance(value, list)):
        raise ValueError("calls must come in a list")
    return [named_call(item) for item in value]


def json_at(text: str, start: int = 0) -> tuple[object, int]:
    """Return the first JSON value from `start` on, and the position after it. Any text may follow the value."""
    space = _SPACE.match(text, start)
    assert space
    try:
        _, end = _DECODER.raw_decode(text, space.end())
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    # The standard library finds the end, but it accepts halves of surrogate pairs, which no client could be sent.
    return from_json(text[space.end() : end]), end
