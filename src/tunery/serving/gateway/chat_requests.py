"""Turns a chat request into what either engine is asked, and says how to read the answer.

Engines only render tools and follow a schema. Calls and reasoning are read here, so they are alike on both.
"""

from dataclasses import dataclass
from typing import Any

from tunery.answers import PLAIN, Layout
from tunery.catalog import service as catalog
from tunery.core.errors import ApiError
from tunery.schemas.inference import ChatRequest
from tunery.schemas.tools import Function, NamedTool, require_small
from tunery.serving.models import Target

# At most one space after a comma or a colon. Where any white space is allowed, small models fill the answer with it.
_SPACING = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}}


@dataclass(frozen=True)
class Asking:
    """`fields` go into the engine's request. `schema_param` names the parameter whose schema is enforced."""

    fields: dict[str, Any]
    layout: Layout = PLAIN
    schema_param: str | None = None


def ask(request: ChatRequest, target: Target) -> Asking:
    if request.tools or any(message.uses_tools for message in request.messages):
        catalog.require_tools(target.base, "tools" if request.tools else "messages")
    offered = [] if request.tool_choice == "none" else request.tools
    options: dict[str, Any] = {"enable_thinking": target.thinking}
    if offered:
        options["tools"] = [tool.model_dump(exclude_none=True) for tool in offered]
    fields = {"messages": [message.for_engine() for message in request.messages], "chat_template_kwargs": options}
    if offered and request.response_format:
        raise ApiError(400, 'response_format: with tools it needs a tool_choice of "none"', "response_format")
    if request.response_format:
        schema, layout, param = _answer_schema(request), PLAIN, "response_format"
    elif request.tool_choice not in ("auto", "none"):
        schema, layout, param = _call_schema(request), Layout(calls="bare"), "tools"
    else:
        return Asking(fields, Layout.of(target.base, target.thinking, bool(offered)))
    options["enable_thinking"] = False  # the schema holds from the first token
    return Asking({**fields, "structured_outputs": {"json": schema | _SPACING}}, layout, param)


def _answer_schema(request: ChatRequest) -> dict[str, Any]:
    if not request.response_format or request.response_format.type == "json_object":
        return {"type": "object"}
    if not request.response_format.json_schema:
        raise ApiError(400, "response_format.json_schema: this field is required", "response_format.json_schema")
    return request.response_format.json_schema.definition


def _call_schema(request: ChatRequest) -> dict[str, Any]:
    named = request.tool_choice.function.name if isinstance(request.tool_choice, NamedTool) else None
    if not (functions := [tool.function for tool in request.tools if named in (None, tool.function.name)]):
        raise ApiError(400, f"tool_choice: tools has no {named or 'function to call'}", "tool_choice")
    try:
        return require_small({"anyOf": [_call_of(function, number) for number, function in enumerate(functions)]})
    except ValueError as error:
        raise ApiError(400, f"tools: {error}", "tools") from None


def _call_of(function: Function, number: int) -> dict[str, Any]:
    # With an id of its own, a schema's references to "#/..." still mean itself.
    arguments = {"type": "object", **(function.parameters or {"additionalProperties": False}), "$id": f"tool{number}"}
    return {
        "type": "object",
        "properties": {"name": {"const": function.name}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }
