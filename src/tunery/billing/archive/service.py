"""Lets the operator ask for a month of the ledger to be archived, and see how far that has come."""

import time

from sqlmodel import select

from tunery.billing import months
from tunery.billing.archive.parts import MIN_AGE_DAYS, MIN_AGE_SECONDS
from tunery.billing.archive.tables import ArchiveRow
from tunery.core.errors import ApiError
from tunery.core.leases import wake
from tunery.core.platform import Platform
from tunery.core.scope import Paging, read_page
from tunery.schemas.base import Page
from tunery.schemas.billing import LedgerArchive


def archive(platform: Platform, month: str) -> LedgerArchive:
    """Start a pass over a month's tenants. A repeat moves whatever has been settled or billed since the last pass."""
    earliest = months.bounds(month)[1] + MIN_AGE_SECONDS
    if time.time() < earliest:
        day = time.strftime("%Y-%m-%d", time.gmtime(earliest))
        message = f"{month} can be archived from {day} UTC, which is {MIN_AGE_DAYS} days after its end."
        raise ApiError(409, message, "month", "month_not_settled")
    with platform.db.write() as session:
        row = session.get(ArchiveRow, month) or ArchiveRow(id=month)
        row.status = "archiving"
        row.done_through = ""
        row.waiting_for = {}
        wake(row)
        session.add(row)
    return _describe(row)


def get_archive(platform: Platform, month: str) -> LedgerArchive:
    with platform.db.read() as session:
        if not (row := session.get(ArchiveRow, month)):
            raise ApiError(404, f"{month} has not been archived.", code="not_found")
        return _describe(row)


def list_archives(platform: Platform, paging: Paging) -> Page[LedgerArchive]:
    return read_page(platform.db, select(ArchiveRow), ArchiveRow, None, paging, _describe, by=ArchiveRow.id)


def _describe(row: ArchiveRow) -> LedgerArchive:
    return LedgerArchive(id=row.id, status=row.status, charges=row.charges, bytes=row.size, waiting_for=row.waiting_for)
