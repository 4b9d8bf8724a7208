"""The reconciler that moves a month's charges to the blob store, one tenant after another and one part in each step.

A part is stored and read back first. One short transaction then records it and deletes its rows. So a kill at any point
leaves at worst a file that nothing refers to, and the end of the pass deletes that.
"""

import logging
from collections import Counter

from sqlalchemy import ColumnElement, delete
from sqlmodel import Session, col, select

from tunery.billing import months
from tunery.billing.archive import parts, settlement
from tunery.billing.archive.tables import BLOB_KIND, ArchiveRow, PartRow
from tunery.billing.tables import LedgerRow, SpendRow
from tunery.core.checked_blobs import DamagedBlobError
from tunery.core.errors import OutageError
from tunery.core.ids import new_id
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.core.settings import HOUR
from tunery.core.tables import BlobRow

log = logging.getLogger(__name__)

# This bounds a step's memory, and the time for which it holds the write lock.
PART_ROWS = 2000
RETRY_SECONDS = HOUR


class _RowsChangedError(Exception):
    """A part's rows are no longer those that were read for it."""


def step(platform: Platform, lease: Lease[ArchiveRow]) -> float | None:
    """Move one part, or go on to the next tenant. Return the seconds until the next step."""
    month = lease.row.id
    spenders = select(SpendRow.tenant_id).where(
        SpendRow.owner_id == "", SpendRow.month == month, SpendRow.tenant_id > lease.row.done_through
    )
    with platform.db.read() as session:
        tenant_id = session.exec(spenders.order_by(col(SpendRow.tenant_id)).limit(1)).first()
        entries = _oldest_rows(session, tenant_id, month) if tenant_id else []
        obstacle = settlement.obstacle(platform.settings, session, tenant_id, month) if tenant_id and entries else None
    if not tenant_id:
        return _end_pass(platform, lease)
    if entries and not obstacle:
        try:
            _move(platform, lease, tenant_id, entries)
        except _RowsChangedError:
            return 0
        except (OSError, OutageError, DamagedBlobError) as error:
            log.warning("The charges of %s for %s could not be archived: %s", tenant_id, month, error)
            obstacle = f"The blob store failed: {error!s:.300}"
        else:
            return 0
    with lease.write() as (_, row):
        if row.done_through == lease.row.done_through:  # otherwise the operator has started a new pass
            row.done_through = tenant_id
            row.waiting_for = {**row.waiting_for, tenant_id: obstacle} if obstacle else row.waiting_for
    return 0


def _conditions(tenant_id: str, month: str) -> list[ColumnElement[bool]]:
    """Return the conditions for the rows to archive. Adjustments stay, since statements list each of them."""
    start, end = months.bounds(month)
    return [
        col(LedgerRow.tenant_id) == tenant_id,
        col(LedgerRow.created_at) >= start,
        col(LedgerRow.created_at) < end,
        col(LedgerRow.meter) != "adjustments",
    ]


def _up_to(tenant_id: str, month: str, last_at: float) -> list[ColumnElement[bool]]:
    """Return the conditions for the rows to archive that are no later than `last_at`."""
    return [
        col(LedgerRow.tenant_id) == tenant_id,
        col(LedgerRow.created_at).between(months.bounds(month)[0], last_at),
        col(LedgerRow.meter) != "adjustments",
    ]


def _oldest_rows(session: Session, tenant_id: str, month: str) -> list[parts.Entry]:
    """Return the next part's rows, oldest first. Rows of the same instant always go in the same part."""
    times = select(LedgerRow.created_at).where(*_conditions(tenant_id, month)).order_by(col(LedgerRow.created_at))
    full_at = session.exec(times.offset(PART_ROWS - 1).limit(1)).first()
    conditions = _conditions(tenant_id, month) if full_at is None else _up_to(tenant_id, month, full_at)
    rows = select(LedgerRow).where(*conditions).order_by(col(LedgerRow.created_at))
    return [dict(row) for row in session.connection().execute(rows).mappings()]


def _move(platform: Platform, lease: Lease[ArchiveRow], tenant_id: str, entries: list[parts.Entry]) -> None:
    part = PartRow(
        id=new_id("part-"),
        tenant_id=tenant_id,
        month=lease.row.id,
        first_at=entries[0]["created_at"],
        last_at=entries[-1]["created_at"],
    )
    size = parts.write(platform.blobs, part, entries)
    delete_rows = (
        delete(LedgerRow).where(*_up_to(tenant_id, part.month, part.last_at)).returning(col(LedgerRow.batch_id))
    )
    with lease.write() as (session, row):
        # The ledger changes only by a new row or a new `batch_id`, and either would change these counts.
        batch_ids = session.connection().execute(delete_rows).scalars().all()
        if Counter(batch_ids) != Counter(entry["batch_id"] for entry in entries):
            raise _RowsChangedError
        session.add(part)
        row.charges += len(entries)
        row.size += size


def _end_pass(platform: Platform, lease: Lease[ArchiveRow]) -> float | None:
    """Delete the files of the steps that were cut short, and either finish or schedule another pass."""
    month = lease.row.id
    if lease.row.status == "waiting":
        with lease.write() as (_, row):
            row.status = "archiving"
            row.done_through = ""
            row.waiting_for = {}
        return 0
    with platform.db.read() as session:
        recorded = session.exec(select(BlobRow.key).where(BlobRow.kind == BLOB_KIND, BlobRow.owner_id == month))
        unused = set(recorded) - {part.blob_key for part in session.exec(select(PartRow).filter_by(month=month))}
    # This checks the lease. While that holds, no other server can be about to record one of the unused files.
    with lease.write() as (_, row):
        if row.done_through != lease.row.done_through:
            return 0
    try:
        for key in unused:
            platform.blobs.delete(key)
    except (OSError, OutageError) as error:
        log.warning("An unused file of the archive of %s could not be deleted: %s", month, error)
    with lease.write() as (_, row):
        if row.done_through != lease.row.done_through:
            return 0
        row.status = "waiting" if row.waiting_for else "archived"
    return RETRY_SECONDS if row.waiting_for else None
