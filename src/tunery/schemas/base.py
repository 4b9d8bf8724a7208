"""The base classes of all wire types, and the wording of the errors that their validation raises."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, model_validator
from pydantic_core import CoreSchema

T = TypeVar("T")

MAX_FIELDS = 200
ONE_LINE = r"^[^\x00-\x1f\x7f]*$"
MONTH = r"^2[0-9]{3}-(0[1-9]|1[0-2])$"
TASK_NAME = r"^[A-Za-z0-9_-]{0,40}$"
# What to tell the user whose text does not match one of these patterns.
_PATTERN_MESSAGES = {
    ONE_LINE: "must be one line, without control characters",
    MONTH: "must be written as in 2026-03",
    TASK_NAME: "may hold up to 40 letters, digits, '-' and '_'",
}
Name = Annotated[str, Field(min_length=1, max_length=512, pattern=ONE_LINE)]
# A field's own `Field(max_length=...)` cannot shorten a `Name`, since pydantic lets the limit in the type win.
DisplayName = Annotated[Name, Field(max_length=100)]


def _fail_fast(node: object) -> None:
    """Set `fail_fast` on every list and dict in a pydantic core schema, in place."""
    if isinstance(node, dict):
        if node.get("type") in ("list", "dict"):
            node["fail_fast"] = True
        node = [child for name, child in node.items() if name != "default"]
    if isinstance(node, list):
        for child in node:
            _fail_fast(child)


class Untrusted(BaseModel):
    """A model for data from outside, whose lists and objects are validated only up to their first mistake.

    Otherwise, a body with a million mistakes would take a gigabyte of memory to list them.
    """

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        _fail_fast(schema)
        return schema


class Input(Untrusted):
    """Something a caller sends. An unknown field is refused, since ignoring it would hide a mistake."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _limit_field_count(cls, data: object) -> object:
        if isinstance(data, dict) and len(data) > MAX_FIELDS:
            raise ValueError(f"an object may have at most {MAX_FIELDS} fields")
        return data


class Output(BaseModel):
    """Something the server sends. Unknown fields are kept, so that an old SDK can read a newer server."""

    model_config = ConfigDict(extra="allow")


class Page(Output, Generic[T]):
    """One page of a list. If `has_more` is true, pass `last_id` as `after` to get the next page."""

    object: Literal["list"] = "list"
    data: list[T]
    has_more: bool = False
    first_id: str | None = None
    last_id: str | None = None

    @classmethod
    def of(cls, items: list[T], has_more: bool = False) -> Self:
        ids = [getattr(item, "id", None) for item in items] or [None]
        return cls(data=items, has_more=has_more, first_id=ids[0], last_id=ids[-1])


class Deleted(Output):
    id: str
    object: str
    deleted: bool = True


class ErrorDetail(Output):
    message: str
    type: str
    param: str | None = None
    code: str | None = None


class ErrorReply(Output):
    error: ErrorDetail


class InvalidInputError(ValueError):
    """A mistake that the user can correct. The message says how, and `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


def explain(errors: Sequence[Mapping[str, Any]], skip: int = 0) -> InvalidInputError:
    """Turn the first five of pydantic's errors into one message for the user.

    `skip` is the number of parts to leave off the start of each error's location, such as FastAPI's "body".
    """
    fields = [_field_path(error["loc"][skip:]) for error in errors[:5]]
    problems = [
        f"{field}: {_problem(error)}" if field else _problem(error)
        for field, error in zip(fields, errors, strict=False)
    ]
    return InvalidInputError("; ".join(problems), fields[0] or None)


def _field_path(location: Sequence[str | int]) -> str:
    """Write a pydantic location as a path, such as `messages[0].role`."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in location).lstrip(".")


def _problem(error: Mapping[str, Any]) -> str:
    """Say what is wrong with one field, in plainer words than pydantic's where those are obscure."""
    match error["type"]:
        case "extra_forbidden":
            return "this parameter is not supported"
        case "missing":
            return "this field is required"
        case "literal_error":
            return f"must be {error['ctx']['expected']}, not {error['input']!r:.80}"
        case "union_tag_invalid":
            return f"type must be one of {error['ctx']['expected_tags']}, not {error['ctx']['tag']!r:.80}"
        case "string_pattern_mismatch" if error["ctx"]["pattern"] in _PATTERN_MESSAGES:
            return _PATTERN_MESSAGES[error["ctx"]["pattern"]]
        case "union_tag_not_found":
            return "needs a type"
        case "model_type" | "model_attributes_type" | "dict_type":
            return "must be a JSON object"
    return str(error["msg"]).removeprefix("Value error, ")


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    """Return the body of an error reply, in OpenAI's shape."""
    types = {401: "authentication_error", 402: "billing_error", 403: "permission_error", 429: "rate_limit_error"}
    error_type = types.get(status, "invalid_request_error" if status < 500 else "server_error")
    return ErrorReply(error=ErrorDetail(message=message, type=error_type, param=param, code=code)).model_dump()
