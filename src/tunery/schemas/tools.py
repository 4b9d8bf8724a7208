"""Tools, and the JSON schemas that they and `response_format` carry."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field
from pydantic_core import from_json, to_json

from tunery.schemas.base import Input

MAX_TOOLS = 128
MAX_SCHEMA_BYTES = 64 * 1024
MAX_SCHEMA_DEPTH = 40
# A grammar gets a rule for each item that an array is counted up to, and building a million takes seconds.
MAX_COUNTED_ITEMS = 5000
_COUNTS = ("minItems", "maxItems")


def require_small(schema: dict[str, Any]) -> dict[str, Any]:
    """Refuse a schema whose grammar would hold up an engine that others share."""
    if len(to_json(schema)) > MAX_SCHEMA_BYTES:
        raise ValueError(f"a schema to enforce may have at most {MAX_SCHEMA_BYTES // 1024} kB")
    level: list[Any] = [schema]
    counted: float = 0
    for _ in range(MAX_SCHEMA_DEPTH):
        objects = [node for node in level if isinstance(node, dict)]
        counted += sum(
            max(
                min(abs(n), MAX_COUNTED_ITEMS + 1) if isinstance(n := node.get(name), int | float) else 0
                for name in _COUNTS
            )
            for node in objects
        )
        level = [child for node in objects for child in node.values()] + [
            child for node in level if isinstance(node, list) for child in node
        ]
    if level:
        raise ValueError(f"a schema to enforce may be nested at most {MAX_SCHEMA_DEPTH} deep")
    if counted > MAX_COUNTED_ITEMS:
        raise ValueError(f"the minItems or maxItems of a schema's arrays may add up to at most {MAX_COUNTED_ITEMS:,}")
    return schema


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
    type: Literal["function"]
    function: FunctionName


class FunctionCall(BaseModel):
    name: str
    arguments: str = Field(description="A JSON object, as text.")

    @property
    def parsed_arguments(self) -> dict[str, Any]:
        """What a chat template is given. As on vLLM, a broken call in the history does not end a conversation."""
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
