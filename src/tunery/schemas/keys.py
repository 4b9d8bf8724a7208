"""A tenant's API keys."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tunery.schemas.base import DisplayName, Input, Name, Output
from tunery.schemas.usage import END_OF_TIME, Micros

PerMinute = Annotated[int, Field(ge=1, lt=2**31)]
ModelNames = Annotated[list[Name], Field(min_length=1, max_length=100)]
KeyScope = Literal["full", "inference", "read", "train"]


class KeyRequest(Input):
    """A key to create.

    A `full` key can do all that the tenant can. A `train` key trains and evaluates, but cannot change keys, caps,
    billing or aliases. A `read` key changes and spends nothing. An `inference` key only calls and lists models.
    """

    name: DisplayName
    scope: KeyScope = "full"
    models: ModelNames | None = Field(None, description="For an inference key, the only model names that it may call.")
    expires_at: int | None = Field(None, le=END_OF_TIME)
    requests_per_minute: PerMinute | None = None
    tokens_per_minute: PerMinute | None = None
    monthly_cap_micros: Micros | None = None

    @model_validator(mode="after")
    def _require_inference_scope_for_models(self) -> Self:
        if self.models and self.scope != "inference":
            raise ValueError('models: only a key with the scope "inference" can be limited to models')
        return self


class Key(Output):
    id: str
    object: Literal["key"] = "key"
    created_at: int
    name: str
    ends_with: str
    scope: str
    models: list[str] | None
    expires_at: int | None
    revoked_at: int | None
    requests_per_minute: int | None
    tokens_per_minute: int | None
    monthly_cap_micros: int | None = None
    spent_micros: int | None = Field(None, description="What the key has spent this month, in UTC.")
    status: str | None = Field(
        None,
        description="active, revoked or expired, or else why the key can spend nothing now: at_cap (its own cap), "
        "account_at_cap, unpaid or suspended.",
    )


class NewKey(Key):
    api_key: str = Field(
        description="The key itself. It is shown only in this reply, since the server keeps only a hash."
    )
