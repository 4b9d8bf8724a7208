"""What a tenant saves for its graders: versions by name, folders, and outside endpoints."""

from typing import Any, Literal

from pydantic import Field, SecretStr

from tunery.schemas.base import Input, Name, Output

MAX_BUNDLE_BYTES = 64 * 1024 * 1024
MAX_BUNDLE_FILES = 2000


class SavedGrader(Output):
    id: str
    object: Literal["grader"] = "grader"
    created_at: int
    name: str
    version: int
    grader: dict[str, Any]


class Bundle(Output):
    id: str
    object: Literal["bundle"] = "bundle"


class EndpointRequest(Input):
    url: Name = Field(description="For models, the address that `/chat/completions` follows.")
    api_key: SecretStr | None = Field(None, max_length=4096)


class Endpoint(Output):
    """Its key is stored encrypted, and never shown."""

    id: str
    object: Literal["endpoint"] = "endpoint"
    created_at: int
    name: str
    url: str
    has_key: bool
    input_tokens: int = Field(description="As the endpoint has reported them, over all calls.")
    output_tokens: int
