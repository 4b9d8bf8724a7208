"""Aliases. An alias is a tenant's stable name for a model, and can be pointed at another model."""

from typing import Annotated, Literal

from pydantic import Field

from tunery.schemas.actors import Actor
from tunery.schemas.base import Input, Name, Output
from tunery.schemas.graders import ShortName

AliasName = ShortName
ExpectedVersion = Annotated[
    int | None,
    Field(
        ge=0,
        description="Refuse the change with 409 unless the alias is at this version. 0 means that it does not exist.",
    ),
]


class CanaryRequest(Input):
    """A second model, which gets a share of an alias's requests so that it can be tried on real traffic."""

    model: Name
    weight: float = Field(gt=0, lt=1, description="The share of the alias's requests that go to the canary.")


class AliasRequest(Input):
    model: Name
    canary: CanaryRequest | None = None
    keep_canary: bool = Field(
        False, description="If no canary is given, keep the current one, unless it becomes the alias's model."
    )
    expected_version: ExpectedVersion = None


class RollbackRequest(Input):
    expected_version: ExpectedVersion = None


class Canary(Output):
    model: str
    weight: float


class AliasTarget(Output):
    """Where an alias sends its requests."""

    model: str
    canary: Canary | None


class Alias(Output):
    """One version of an alias. Each change to the alias makes a new version."""

    id: str
    object: Literal["alias"] = "alias"
    created_at: int
    name: str
    version: int
    model: str
    canary: Canary | None
    rollback_to: int | None = Field(description="The version that a rollback would bring back.")
    changed_by: Actor | None = Field(None, description="Who made this version. Null if that was not recorded.")
    rollback_target: AliasTarget | None = Field(
        None, description="In the list of aliases, where a rollback would send the requests."
    )
    removed_canary: Canary | None = Field(
        None, description="In the reply to setting an alias, its earlier canary, if that model now gets no requests."
    )
