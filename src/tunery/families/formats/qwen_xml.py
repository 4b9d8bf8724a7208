"""The format of Qwen3.5 and Qwen3-Coder. Each argument is bare text, so its type comes from the tool's schema.

<tool_call>
<function=find>
<parameter=id>
7
</parameter>
</function>
</tool_call>
"""

import re
from collections.abc import Mapping
from itertools import islice
from typing import Any

from pydantic_core import from_json

from tunery.families.formats.chat_format import CALL, END_CALL, CallSyntax, ChatFormat, ParsedCalls, Tools
from tunery.families.formats.json_calls import function_call

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
# The chat template writes these three as Python does.
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_TYPES: dict[str, set[type]] = {
    "string": {str},
    "integer": {int},
    "number": {int, float},
    "boolean": {bool},
    "null": {type(None)},
    "array": {list},
    "object": {dict},
}
_MAX_SCHEMA_PARTS = 32  # references may form a loop, and an argument's cost must not grow with its schema


def _parse(text: str, tools: Tools) -> ParsedCalls:
    function = _FUNCTION.match(text)
    if not function:
        raise ValueError("a call must start with its function")
    name = function[1]
    schema = next((tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == name), None)
    arguments = {}
    position = function.end()
    while parameter := _PARAMETER.match(text, position):
        arguments[parameter[1]] = _typed(parameter[2], _allowed_types(schema, parameter[1]))
        position = parameter.end()
    if text[position:].strip() != "</function>":
        raise ValueError("a call must end after its parameters")
    return ParsedCalls([function_call(name, arguments)])


def _typed(text: str, allowed: set[type]) -> object:
    """Return the JSON value that `text` spells, or the text itself if it is not JSON or only fits as a string."""
    try:
        value = from_json(_PYTHON_CONSTANTS.get(text.strip(), text), allow_inf_nan=False)
    except ValueError:
        return text
    fits = type(value) in allowed or str not in allowed
    return value if fits and not isinstance(value, str) else text


def _allowed_types(schema: object, parameter: str) -> set[type]:
    """Return the types that a function's schema names for one parameter, following unions and local references."""
    allowed: set[type] = set()
    parts = [_inside(schema, "properties", parameter)]
    for part in islice(parts, _MAX_SCHEMA_PARTS):  # the list grows as it is read
        for name in _listed(part, "type"):
            allowed |= _PYTHON_TYPES.get(str(name), set())
        allowed |= {type(value) for value in _listed(part, "enum") + _listed(part, "const")}
        parts += _listed(part, "anyOf") + _listed(part, "oneOf") + _listed(part, "allOf")
        parts += [_inside(schema, *str(reference).split("/")[1:]) for reference in _listed(part, "$ref")]
    return allowed


def _inside(value: object, *keys: str) -> object:
    """Return what lies at this path of keys, or None. A tool's schema can be any JSON."""
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _listed(schema: object, keyword: str) -> list[Any]:
    """Return a keyword's value as a short list, which is empty if the schema lacks the keyword."""
    value = _inside(schema, keyword)
    if value is None:
        return []
    return value[:_MAX_SCHEMA_PARTS] if isinstance(value, list) else [value]


_QUOTES = re.compile("(<parameter=|</parameter>)")
# Qwen3.5 sometimes goes from its reasoning to a call with no `</think>`.
QWEN_XML = ChatFormat("qwen-xml", CallSyntax(CALL, END_CALL, _parse, _QUOTES, ends_reasoning=True))
