"""What a tenant saves for reuse: named graders, bundles of code, and endpoints."""

from typing import Any, Literal

from pydantic import Field, SecretStr

from tunery.schemas.base import Input, Name, Output
from tunery.schemas.graders import MAX_SOURCE_CHARACTERS

MAX_BUNDLE_BYTES = 64 * 1024 * 1024
MAX_BUNDLE_FILES = 2000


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


class ScriptRequest(Input):
    source: str = Field(max_length=MAX_SOURCE_CHARACTERS, description="The text of a folder's `grader.py`.")


class Script(Output):
    """The fields of the Python grader that a file defines."""

    source: str = Field(description="The whole file if it defines `grade`, and otherwise what its functions need.")
    functions: list[str] | None = None
    weights: list[float] | None = None


class EndpointRequest(Input):
    url: Name = Field(description="The service's address. For a model, the base URL, without `/chat/completions`.")
    api_key: SecretStr | None = Field(None, max_length=4096)
    expected_revision: Name | None = Field(
        None, description="Refuse with a 409 if the `revision` is another. `none` expects a name that is new."
    )


class Endpoint(Output):
    """The saved address of an outside model or service. Its key is stored encrypted, and is never shown."""

    id: str
    object: Literal["endpoint"] = "endpoint"
    created_at: int
    name: str
    url: str
    has_key: bool
    revision: str = Field("", description="A value that changes whenever the URL or the key does.")
    input_tokens: int = Field(description="The total over all calls, as the endpoint reported it.")
    output_tokens: int
