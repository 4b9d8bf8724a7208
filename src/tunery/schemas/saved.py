"""What a tenant saves for reuse: named graders, bundles of code, and endpoints."""

from typing import Any, Literal

from pydantic import Field, SecretStr

from tunery.schemas.base import Input, Name, Output
from tunery.schemas.graders import GraderBody

MAX_BUNDLE_BYTES = 64 * 1024 * 1024
MAX_BUNDLE_FILES = 2000


class SaveGraderRequest(GraderBody):
    expected_version: int | None = Field(
        None,
        ge=0,
        lt=2**31,
        description="Refuse the request with a 409 if the latest version is another. 0 expects a name that is new.",
    )


class SavedGrader(Output):
    """One version of a grader that was saved by name."""

    id: str
    object: Literal["grader"] = "grader"
    created_at: int
    name: str
    version: int
    grader: dict[str, Any]


class Bundle(Output):
    """An uploaded folder of code and data for a grader or an environment, with its requirements installed."""

    id: str
    object: Literal["bundle"] = "bundle"


class EndpointRequest(Input):
    url: Name = Field(description="The service's address. For a model, the base URL, without `/chat/completions`.")
    api_key: SecretStr | None = Field(None, max_length=4096)


class Endpoint(Output):
    """The saved address of an outside model or service. Its key is stored encrypted, and is never shown."""

    id: str
    object: Literal["endpoint"] = "endpoint"
    created_at: int
    name: str
    url: str
    has_key: bool
    input_tokens: int = Field(description="The total over all calls, as the endpoint reported it.")
    output_tokens: int
