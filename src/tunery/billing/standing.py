"""Adds to keys and tenants what they have spent this month, and a status that says whether they can spend more."""

import time
from collections.abc import Sequence
from typing import TypeVar

from sqlmodel import col, select

from tunery.accounts.callers import Allowance
from tunery.accounts.tables import TenantRow
from tunery.billing import caps
from tunery.billing.months import this_month
from tunery.billing.tables import SpendRow
from tunery.core.platform import Platform
from tunery.schemas.base import Page
from tunery.schemas.keys import Key
from tunery.schemas.tenants import Tenant

AnyKey = TypeVar("AnyKey", bound=Key)
AnyTenant = TypeVar("AnyTenant", bound=Tenant)


def of_key(platform: Platform, tenant_id: str, key: AnyKey) -> AnyKey:
    _fill_keys(platform, tenant_id, [key])
    return key


def of_keys(platform: Platform, tenant_id: str, page: Page[Key]) -> Page[Key]:
    _fill_keys(platform, tenant_id, page.data)
    return page


def of_tenant(platform: Platform, tenant: AnyTenant) -> AnyTenant:
    _fill_tenants(platform, [tenant])
    return tenant


def of_tenants(platform: Platform, page: Page[Tenant]) -> Page[Tenant]:
    _fill_tenants(platform, page.data)
    return page


def tenant_status(tenant: TenantRow, spent: float) -> str:
    """Return "suspended", "unpaid", "at_cap" or "active", for a tenant that has spent this much this month."""
    if tenant.suspended_at:
        return "suspended"
    if refusal := caps.allowance_error(Allowance.of(tenant, None), {"": spent}):
        return "unpaid" if refusal.code == "payment_required" else "at_cap"
    return "active"


def key_status(key: Key, spent: int, account_status: str) -> str:
    """Return the status of a key that has spent this much this month. `account_status` is its tenant's status."""
    if key.revoked_at:
        return "revoked"
    if key.expires_at and key.expires_at <= time.time():
        return "expired"
    if account_status == "suspended":
        return "suspended"
    if key.scope == "read":  # it spends nothing, so no cap stops it
        return "active"
    if key.monthly_cap_micros is not None and spent >= key.monthly_cap_micros:
        return "at_cap"
    return "account_at_cap" if account_status == "at_cap" else account_status


def _fill_keys(platform: Platform, tenant_id: str, keys: Sequence[Key]) -> None:
    with platform.db.read() as session:
        spending = caps.spent_by(session, tenant_id, ["", *(key.id for key in keys)], this_month())
        account_status = tenant_status(session.get_one(TenantRow, tenant_id), spending[""])
    for key in keys:
        key.spent_micros = round(spending[key.id])
        key.status = key_status(key, key.spent_micros, account_status)


def _fill_tenants(platform: Platform, tenants: Sequence[Tenant]) -> None:
    ids = [tenant.id for tenant in tenants]
    totals = select(SpendRow.tenant_id, SpendRow.micros).filter_by(owner_id="", month=this_month())
    with platform.db.read() as session:
        rows = {row.id: row for row in session.exec(select(TenantRow).where(col(TenantRow.id).in_(ids)))}
        spending = dict(session.exec(totals.where(col(SpendRow.tenant_id).in_(ids))).all())
    for tenant in tenants:
        tenant.spent_micros = round(spending.get(tenant.id, 0))
        tenant.status = tenant_status(rows[tenant.id], tenant.spent_micros)
