"""Bills tenants for what they store, once an hour, for the hour that has just ended. An hour that is missed is free."""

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
    """Charge each tenant that has not been charged for the last full hour.

    This is safe to repeat, and to run on several servers at once.
    """
    end = int(time.time() // HOUR) * HOUR
    start = end - HOUR
    due = select(TenantRow.id).where(
        col(TenantRow.deleted_at).is_(None), func.coalesce(TenantRow.storage_metered_at, TenantRow.created_at) < end
    )
    with platform.db.read() as session:
        tenant_ids = session.exec(due).all()
    for tenant_id in tenant_ids:
        with platform.db.read() as session:
            megabyte_hours = _megabyte_hours(session, tenant_id, start, end)
        with platform.db.write() as session:
            tenant = session.get_one(TenantRow, tenant_id)
            if (tenant.storage_metered_at or 0) >= end:  # another server has charged for this hour meanwhile
                continue
            # The ledger counts whole units, so the fraction is carried over to the next hour.
            tenant.storage_carry, whole = math.modf(tenant.storage_carry + megabyte_hours)
            tenant.storage_metered_at = end
            rate = tariffs.for_storage(session).at(start)["storage_mb_hours"]
            charge = ledger.Charge(
                tenant_id, "storage_mb_hours", str(end), int(whole), rate, model="", created_at=end - 1
            )
            ledger.append(session, [charge])


def _megabyte_hours(session: Session, tenant_id: str, start: int, end: int) -> float:
    """Return the storage that a tenant used between two times.

    Each file, adapter and deployment counts for the part of the hour in which it existed. Two adapters that share their
    files count once.
    """
    # Each table, the column that identifies a row's stored files, and the column that says when they were stored.
    tables: list[tuple[Any, Any, Any]] = [
        (FileRow, FileRow.id, FileRow.created_at),
        (AdapterRow, AdapterRow.blob_prefix, AdapterRow.created_at),
        (DeploymentRow, DeploymentRow.id, DeploymentRow.merged_at),
    ]
    byte_seconds = 0.0
    for table, identity, stored_at in tables:
        existed = or_(table.deleted_at.is_(None), table.deleted_at > start)
        query = select(func.max(table.size), func.min(stored_at), func.max(func.coalesce(table.deleted_at, end)))
        for size, since, until in session.exec(
            query.where(table.tenant_id == tenant_id, stored_at < end, existed).group_by(identity)
        ):
            byte_seconds += size * max(0, min(until, end) - max(since, start))
    # Stored completions are too many to time one by one, so a completion counts only if it existed for the whole hour.
    completion_bytes = select(func.sum(CompletionRow.size)).where(
        CompletionRow.tenant_id == tenant_id, CompletionRow.created_at < start
    )
    return (byte_seconds / HOUR + int(session.exec(completion_bytes).one() or 0)) / MEGABYTE
