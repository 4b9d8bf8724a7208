"""Tool definitions and tool calls, and the JSON schemas that tools and `response_format` carry."""

from itertools import chain
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field
from pydantic_core import from_json, to_json

from tunery.schemas.base import Input

MAX_TOOLS = 128
MAX_SCHEMA_BYTES = 64 * 1024
MAX_SCHEMA_DEPTH = 40
# An engine enforces a schema with a grammar. That has a rule for each array item up to `minItems` or `maxItems`, and
# building a million rules takes seconds.
MAX_COUNTED_ITEMS = 5000
# The time to build a grammar grows with the square of the number of properties.
MAX_PROPERTIES = 2000
# An engine walks through all of the text that a schema dictates, anew for each token of it.
MAX_FIXED_CHARACTERS = 2000


def require_small(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON schema, or refuse it if building its grammar would hold up an engine that tenants share."""
    if len(to_json(schema)) > MAX_SCHEMA_BYTES:
        raise ValueError(f"a schema to enforce may have at most {MAX_SCHEMA_BYTES // 1024} kB")
    level: list[Any] = [schema]  # the schema is walked one level of nesting at a time
    counted: float = 0
    properties = 0
    for _ in range(MAX_SCHEMA_DEPTH):
        objects = [node for node in level if isinstance(node, dict)]
        arrays = [node for node in level if isinstance(node, list)]
        for node in objects:
            counted += max(_item_count(node.get("minItems")), _item_count(node.get("maxItems")))
            properties += len(_property_names(node))
            if any(len(text) > MAX_FIXED_CHARACTERS for text in _fixed_texts(node)):
                raise ValueError(
                    f"a const, enum value or property name may have {MAX_FIXED_CHARACTERS:,} characters at most"
                )
        level = list(chain(*map(dict.values, objects), *arrays))  # every value that is nested one level deeper
    if level:
        raise ValueError(f"a schema to enforce may be nested at most {MAX_SCHEMA_DEPTH} deep")
    if counted > MAX_COUNTED_ITEMS:
        raise ValueError(f"the minItems or maxItems of a schema's arrays may add up to at most {MAX_COUNTED_ITEMS:,}")
    if properties > MAX_PROPERTIES:
        raise ValueError(f"a schema to enforce may have at most {MAX_PROPERTIES:,} properties in all")
    return schema


def _property_names(node: dict[str, Any]) -> list[str]:
    properties = node.get("properties")
    return list(properties) if isinstance(properties, dict) else []


def _fixed_texts(node: dict[str, Any]) -> list[str]:
    """Return the strings that a schema can make an answer spell out."""
    enum = node.get("enum")
    values = [node.get("const"), *(enum if isinstance(enum, list) else []), *_property_names(node)]
    return [value for value in values if isinstance(value, str)]


def _item_count(limit: object) -> float:
    """Return what a `minItems` or `maxItems` counts for, clamped because a huge integer would overflow a float."""
    return min(abs(limit), MAX_COUNTED_ITEMS + 1) if isinstance(limit, int | float) else 0


ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$", max_length=64)]


class Function(Input):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, exclude=True)


class Tool(Input):
    type: Literal["function"]
    function: Function


class FunctionName(Input):
    name: ToolName


class NamedTool(Input):
    """A `tool_choice` that makes the model call this function."""

    type: Literal["function"]
    function: FunctionName


class FunctionCall(BaseModel):
    name: str
    arguments: str = Field(description="A JSON object, as text.")

    @property
    def parsed_arguments(self) -> dict[str, Any]:
        """Return the arguments as a chat template takes them, or an empty dict if they are not a JSON object.

        As on vLLM, a malformed call earlier in a conversation does not make the request fail.
        """
        try:
            parsed = from_json(self.arguments)
        except ValueError:
            return {}
        return parsed if isinstance(parsed, dict) else {}


class ToolCall(BaseModel):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class NamedSchema(Input):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: Annotated[dict[str, Any], AfterValidator(require_small)] = Field(alias="schema")


class ResponseFormat(Input):
    type: Literal["json_object", "json_schema"]
    json_schema: NamedSchema | None = None
