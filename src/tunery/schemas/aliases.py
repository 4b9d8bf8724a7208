"""Aliases: a tenant's own stable names for models."""

from typing import Literal

from pydantic import Field

from tunery.schemas.base import Input, Name, Output
from tunery.schemas.graders import ShortName

AliasName = ShortName


class CanaryRequest(Input):
    model: Name
    weight: float = Field(gt=0, lt=1, description="The share of requests that go to the canary.")


class AliasRequest(Input):
    model: Name
    canary: CanaryRequest | None = None


class Canary(Output):
    model: str
    weight: float


class Alias(Output):
    """One version of an alias. Each change makes a new one."""

    id: str
    object: Literal["alias"] = "alias"
    created_at: int
    name: str
    version: int
    model: str
    canary: Canary | None
    rollback_to: int | None = Field(description="The version that a rollback would bring back.")
