"""The operator's functions for creating, listing and changing tenants. A tenant is one customer's account."""

import time

from sqlalchemy import func
from sqlmodel import Session, col, select
from sqlmodel.sql.expression import SelectOfScalar

from tunery.accounts import keys
from tunery.accounts.tables import ActionRow, TenantRow
from tunery.catalog import service as catalog
from tunery.core import idempotency
from tunery.core.errors import ApiError
from tunery.core.ids import digest, new_id
from tunery.core.platform import Platform
from tunery.core.scope import Paging, owned, page, read_page
from tunery.schemas.base import Page
from tunery.schemas.keys import KeyRequest
from tunery.schemas.tenants import Action, NewTenant, Tenant, TenantChanges


def create_tenant(platform: Platform, name: str, idempotency_key: str | None, unique_name: bool = False) -> NewTenant:
    """Create a tenant with an API key. A repeated request adds another key, since the first secret is not stored."""
    limits = TenantChanges(storage_quota_bytes=platform.disk.default_quota())
    tenant = TenantRow(id=new_id("org-"), name=name, **limits.model_dump(exclude={"name", "suspended"}))
    with platform.db.write() as session:
        if earlier_id := idempotency.replay_id(session, "tenants", idempotency_key, digest(name), tenant.id):
            tenant = find_tenant(session, earlier_id)
        elif unique_name:
            _require_no_namesake(session, tenant.id, name)
        session.add(tenant)
        session.flush()
        return _with_new_key(session, tenant)


def list_tenants(platform: Platform, paging: Paging) -> Page[Tenant]:
    return read_page(platform.db, _undeleted_tenants(), TenantRow, None, paging, _describe)


def get_tenant(platform: Platform, tenant: str) -> Tenant:
    with platform.db.read() as session:
        return _describe(find_tenant(session, tenant))


def change_tenant(platform: Platform, tenant: str, changes: TenantChanges, unique_name: bool = False) -> Tenant:
    with platform.db.write() as session:
        row = find_tenant(session, tenant)
        if unique_name and changes.name:
            _require_no_namesake(session, row.id, changes.name)
        row.name = changes.name or row.name
        for model in changes.permitted_models or []:
            if not catalog.latest(session, model):
                raise ApiError(400, f"permitted_models: {model!r:.200} is not in the catalog", "permitted_models")
        row.sqlmodel_update(changes.model_dump(exclude_unset=True, exclude={"name", "suspended"}))
        if "suspended" in changes.model_fields_set:
            row.suspended_at = (row.suspended_at or time.time()) if changes.suspended else None
        return _describe(row)


def reissue_key(platform: Platform, tenant: str) -> NewTenant:
    """Replace the keys of the tenant's team with one full key. Inference keys stay, since its customers hold them."""
    with platform.db.write() as session:
        row = find_tenant(session, tenant)
        keys.revoke_team_keys(session, row.id)
        return _with_new_key(session, row)


def list_actions(platform: Platform, tenant: str, paging: Paging) -> Page[Action]:
    """List the requests that the operator has made as this tenant."""
    with platform.db.read() as session:
        tenant_id = find_tenant(session, tenant).id
        rows, more = page(session, owned(ActionRow, tenant_id), ActionRow, tenant_id, paging)
    return Page.of([Action(id=r.id, created_at=int(r.created_at), method=r.method, path=r.path) for r in rows], more)


def find_tenant(session: Session, id_or_name: str) -> TenantRow:
    if row := session.exec(_undeleted_tenants().where(TenantRow.id == id_or_name)).first():
        return row
    named = session.exec(_undeleted_tenants().where(TenantRow.name == id_or_name).limit(2)).all()
    if not named:
        raise ApiError(404, f"No tenant has the id or name {id_or_name!r:.100}.", code="not_found")
    if len(named) > 1:
        raise ApiError(400, f"Several tenants are called {id_or_name!r}. Use the tenant's id instead.")
    return named[0]


def _require_no_namesake(session: Session, tenant_id: str, name: str) -> None:
    """Raise 409 if another tenant has this name. Names that differ only in case or in outer spaces count as one."""
    same_name = func.lower(func.trim(TenantRow.name)) == func.lower(name.strip())
    if other := session.exec(_undeleted_tenants().where(same_name, TenantRow.id != tenant_id).limit(1)).first():
        raise ApiError(409, f"A tenant called {other.name!r} already exists ({other.id}).", "name", "name_taken")


def _undeleted_tenants() -> SelectOfScalar[TenantRow]:
    return select(TenantRow).where(col(TenantRow.deleted_at).is_(None))


def _with_new_key(session: Session, tenant: TenantRow) -> NewTenant:
    key = keys.issue(session, tenant.id, KeyRequest(name="from the operator"))
    return NewTenant(**_describe(tenant).model_dump(), api_key=key.api_key, api_key_id=key.id)


def _describe(row: TenantRow) -> Tenant:
    derived = {"created_at": int(row.created_at), "suspended": row.suspended_at is not None}
    return Tenant(**(row.model_dump(include=set(Tenant.model_fields)) | derived))
