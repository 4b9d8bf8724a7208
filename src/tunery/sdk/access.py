"""The SDK's operations on keys and, with the admin key, on tenants."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal, TypedDict, Unpack

from tunery.schemas.base import Deleted
from tunery.schemas.keys import Key, NewKey
from tunery.schemas.tenants import Action, AuditEntry, NewTenant, Tenant
from tunery.sdk.transport.plans import Plan, Request, fetch, fetch_all, path_of


class TenantOptions(TypedDict, total=False):
    suspended: bool
    permitted_models: list[str] | None
    requests_per_minute: int
    tokens_per_minute: int
    dedicated_replicas: int
    monthly_cap_micros: int | None
    payment_exempt: bool


def create_key(
    name: str,
    *,
    scope: Literal["full", "inference"] = "full",
    models: Sequence[str] | None = None,
    expires_at: datetime | None = None,
    requests_per_minute: int | None = None,
    tokens_per_minute: int | None = None,
    monthly_cap_micros: int | None = None,
) -> Plan[NewKey]:
    """An "inference" key, limited to `models`, is safe to hand to a customer. The secret is returned only here."""
    body = {
        "name": name,
        "scope": scope,
        "models": models,
        "expires_at": int(expires_at.timestamp()) if expires_at else None,
        "requests_per_minute": requests_per_minute,
        "tokens_per_minute": tokens_per_minute,
        "monthly_cap_micros": monthly_cap_micros,
    }
    return fetch(NewKey, Request("POST", "/keys", json=body, creates=True))


def list_keys(limit: int | None = None) -> Plan[list[Key]]:
    """Newest first, revoked ones too."""
    return fetch_all(Key, "/keys", limit)


def set_key_cap(key_id: str, monthly_cap_micros: int | None) -> Plan[Key]:
    """None removes it."""
    return fetch(Key, Request("PATCH", path_of("keys", key_id), json={"monthly_cap_micros": monthly_cap_micros}))


def revoke_key(key_id: str) -> Plan[Key]:
    return fetch(Key, Request("DELETE", path_of("keys", key_id)))


def create_tenant(name: str) -> Plan[NewTenant]:
    """The tenant's own key is returned only here."""
    return fetch(NewTenant, Request("POST", "/admin/tenants", json={"name": name}, creates=True))


def list_tenants(limit: int | None = None) -> Plan[list[Tenant]]:
    """Newest first."""
    return fetch_all(Tenant, "/admin/tenants", limit)


def update_tenant(tenant: str, **changes: Unpack[TenantOptions]) -> Plan[Tenant]:
    """`tenant` is an id or a name. What is left out stays as it is."""
    return fetch(Tenant, Request("PATCH", path_of("admin", "tenants", tenant), json=changes))


def reissue_key(tenant: str) -> Plan[NewTenant]:
    """Revoke the tenant's full keys and return a new one. Its inference keys stay."""
    return fetch(NewTenant, Request("POST", path_of("admin", "tenants", tenant, "reissue_key")))


def list_actions(tenant: str, limit: int | None = None) -> Plan[list[Action]]:
    """The requests that an operator made for the tenant, newest first."""
    return fetch_all(Action, path_of("admin", "tenants", tenant, "actions"), limit)


def delete_tenant(tenant: str) -> Plan[Deleted]:
    """Stop its work and delete all its data, for good. Its ledger stays."""
    return fetch(Deleted, Request("DELETE", path_of("admin", "tenants", tenant)))


def list_audit_log(limit: int | None = None) -> Plan[list[AuditEntry]]:
    """The changes that were asked for with the admin key, newest first."""
    return fetch_all(AuditEntry, "/admin/audit_log", limit)
