"""Meters what tenants store, once an hour, for the hour that has just ended. An hour that is missed is free."""

import math
import time
from typing import Any

from sqlalchemy import func, or_
from sqlmodel import Session, col, select

from tunery.accounts.tables import TenantRow
from tunery.billing import ledger, tariffs
from tunery.core.platform import Platform
from tunery.core.settings import HOUR
from tunery.files.tables import FileRow
from tunery.serving.adapters.tables import AdapterRow
from tunery.serving.deployments.tables import DeploymentRow
from tunery.serving.traffic.tables import CompletionRow

MEGABYTE = 1_000_000


def meter_storage(platform: Platform) -> None:
    """It is safe to repeat, and to run on several servers at once."""
    end = int(time.time() // HOUR) * HOUR
    due = select(TenantRow.id).where(
        col(TenantRow.deleted_at).is_(None), func.coalesce(TenantRow.storage_metered_at, TenantRow.created_at) < end
    )
    with platform.db.read() as session:
        tenant_ids = session.exec(due).all()
    for tenant_id in tenant_ids:
        with platform.db.read() as session:
            used = _megabyte_hours(session, tenant_id, end - HOUR, end)
        with platform.db.write() as session:
            if ((tenant := session.get_one(TenantRow, tenant_id)).storage_metered_at or 0) >= end:
                continue
            tenant.storage_carry, whole = math.modf(tenant.storage_carry + used)
            tenant.storage_metered_at = end
            rate = tariffs.for_storage(session).at(end - HOUR)["storage_mb_hours"]
            charge = ledger.Charge(tenant_id, "storage_mb_hours", str(end), int(whole), rate, "", created_at=end - 1)
            ledger.append(session, [charge])


def _megabyte_hours(session: Session, tenant_id: str, start: int, end: int) -> float:
    """Each thing counts for the part of the hour in which it was there. Two adapters that share files count once."""
    kinds: list[tuple[Any, Any, Any]] = [
        (FileRow, FileRow.id, FileRow.created_at),
        (AdapterRow, AdapterRow.blob_prefix, AdapterRow.created_at),
        (DeploymentRow, DeploymentRow.id, DeploymentRow.merged_at),
    ]
    byte_seconds = 0.0
    for table, identity, since in kinds:
        there = or_(table.deleted_at.is_(None), table.deleted_at > start)
        query = select(func.max(table.size), func.min(since), func.max(func.coalesce(table.deleted_at, end)))
        for size, first, last in session.exec(
            query.where(table.tenant_id == tenant_id, since < end, there).group_by(identity)
        ):
            byte_seconds += size * max(0, min(last, end) - max(first, start))
    # These are too many to count one by one, so only those that were there throughout count.
    throughout = select(func.sum(CompletionRow.size)).where(
        CompletionRow.tenant_id == tenant_id, CompletionRow.created_at < start
    )
    return (byte_seconds / HOUR + int(session.exec(throughout).one() or 0)) / MEGABYTE
