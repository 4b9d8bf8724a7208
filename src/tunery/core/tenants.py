"""Tenants and their keys. Only a key's hash is stored."""

import hmac
from dataclasses import dataclass

from sqlmodel import Session, col, select

from tunery.core import idempotency
from tunery.core.ids import digest, new_id, new_secret
from tunery.core.platform import Platform
from tunery.core.scope import Paging, page
from tunery.core.tables import KeyRow, TenantRow
from tunery.schemas.base import Page
from tunery.schemas.tenants import NewTenant, Tenant


@dataclass(frozen=True)
class Caller:
    tenant_id: str
    key_id: str


OPERATOR = Caller(tenant_id="", key_id="")


def authenticate(platform: Platform, secret_hash: str) -> Caller | None:
    configured = platform.settings.admin_key
    if configured and hmac.compare_digest(digest(configured.get_secret_value()), secret_hash):
        return OPERATOR
    with platform.db.read() as session:
        key = session.exec(select(KeyRow).where(KeyRow.secret_hash == secret_hash)).first()
    if key and key.tenant_id:
        return Caller(key.tenant_id, key.id)
    # Setting TUNERY_ADMIN_KEY retires the generated key, which is how a lost or leaked one is replaced.
    return OPERATOR if key and not configured else None


def ensure_admin_key(platform: Platform) -> str | None:
    """Generate and return the operator's key if there has never been one."""
    with platform.db.write() as session:
        if platform.settings.admin_key or session.exec(select(KeyRow).where(col(KeyRow.tenant_id).is_(None))).first():
            return None
        return _issue_key(session, None)[1]


def create_tenant(platform: Platform, name: str, idempotency_key: str | None) -> NewTenant:
    """A repeat returns the same tenant with a further key, because the first cannot be read back."""
    tenant = TenantRow(id=new_id("org-"), name=name)
    with platform.db.write() as session:
        if earlier := idempotency.earlier_id(session, "tenants", idempotency_key, digest(name), tenant.id):
            tenant = session.get_one(TenantRow, earlier)
        session.add(tenant)
        session.flush()
        key_id, secret = _issue_key(session, tenant.id)
    return NewTenant(**_describe(tenant).model_dump(), api_key=secret, api_key_id=key_id)


def list_tenants(platform: Platform, paging: Paging) -> Page[Tenant]:
    with platform.db.read() as session:
        rows, more = page(session, select(TenantRow), TenantRow, None, paging)
    return Page.of([_describe(row) for row in rows], more)


def _describe(tenant: TenantRow) -> Tenant:
    return Tenant(id=tenant.id, name=tenant.name, created_at=int(tenant.created_at))


def _issue_key(session: Session, tenant_id: str | None) -> tuple[str, str]:
    key_id, secret = new_id("key-"), new_secret()
    session.add(KeyRow(id=key_id, tenant_id=tenant_id, secret_hash=digest(secret)))
    return key_id, secret
