"""Tenants, as operators see them."""

from typing import Literal

from pydantic import Field

from tunery.schemas.base import Input, Name, Output
from tunery.schemas.keys import ModelNames, PerMinute
from tunery.schemas.usage import Micros

# With the admin key, this header names the tenant to act for. Its value is percent-encoded.
ACT_FOR_HEADER = "Tunery-Tenant"


class TenantRequest(Input):
    name: Name = Field(max_length=100)


class TenantChanges(Input):
    """What is left out stays as it is."""

    suspended: bool = False
    permitted_models: ModelNames | None = Field(None, description="Base models; null permits the whole catalog.")
    requests_per_minute: PerMinute = 1000
    tokens_per_minute: PerMinute = 1_000_000
    dedicated_replicas: int = Field(2, ge=0, le=10_000, description="The most that its deployments may add up to.")
    monthly_cap_micros: Micros | None = None
    payment_exempt: bool = Field(False, description="Never suspend it for a failed payment or a cancellation.")


class Tenant(Output):
    id: str
    object: Literal["tenant"] = "tenant"
    created_at: int
    name: str
    suspended: bool
    permitted_models: list[str] | None
    requests_per_minute: int
    tokens_per_minute: int
    dedicated_replicas: int
    monthly_cap_micros: int | None = None
    payment_exempt: bool = False


class NewTenant(Tenant):
    api_key: str = Field(description="Shown only here; the server keeps a hash.")
    api_key_id: str


class Action(Output):
    """A request that an operator made for a tenant."""

    id: str
    object: Literal["action"] = "action"
    created_at: int
    method: str
    path: str


class AuditEntry(Output):
    """A change that was asked for with the admin key."""

    id: str = Field(description="The request's id.")
    object: Literal["audit_entry"] = "audit_entry"
    created_at: int
    method: str
    path: str
    acting_for: str | None = Field(description="The tenant's id, if it was made for one.")
    address: str | None = Field(description="Where it came from, as the server saw it.")
    body: str | None = Field(description="Its first 4 kB. A tenant's request may hold prompts or keys, so has none.")
    status: int | None = Field(description="Null if the server stopped before it answered.")
