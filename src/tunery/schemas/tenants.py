"""Tenants, as operators see them."""

from typing import Literal

from pydantic import Field

from tunery.schemas.base import Input, Name, Output


class TenantRequest(Input):
    name: Name = Field(max_length=100)


class Tenant(Output):
    id: str
    object: Literal["tenant"] = "tenant"
    created_at: int
    name: str


class NewTenant(Tenant):
    api_key: str = Field(description="Shown only here; the server keeps a hash.")
    api_key_id: str
