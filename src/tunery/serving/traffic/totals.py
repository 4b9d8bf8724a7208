"""The size of a tenant's stored traffic, which has too many rows to add up at each check of its quota.

Storing a completion changes no total, so that it stays one insert. The total covers the completions up to a moment a
little in the past, and the few that are newer are added when it is read.
"""

import time
from collections.abc import Iterable

from sqlalchemy import func
from sqlmodel import Session, col, select

from tunery.core.database import Database
from tunery.core.record_sizes import ROW_BYTES
from tunery.serving.traffic.tables import CompletionRow, TrafficTotalRow

# A completion is committed within this long of its creation, even allowing for servers' clocks.
SETTLED_SECONDS = 60


def stored_bytes(session: Session, tenant_id: str) -> int:
    total = _total(session, tenant_id)
    return max(0, total.size + _bytes_between(session, tenant_id, total.counted_until, float("inf")))


def adjust(session: Session, tenant_id: str, changes: Iterable[tuple[float, int]]) -> None:
    """Record that completions have grown, shrunk or gone. A change is a completion's creation time and its growth."""
    if total := session.get(TrafficTotalRow, tenant_id):
        total.size += sum(growth for created_at, growth in changes if created_at <= total.counted_until)


def advance(db: Database, tenant_id: str) -> None:
    """Add the completions that have settled to the tenant's total."""
    until = time.time() - SETTLED_SECONDS
    with db.read() as session:
        if not _bytes_between(session, tenant_id, _total(session, tenant_id).counted_until, until):
            return
    with db.write() as session:
        total = _total(session, tenant_id)
        total.size += _bytes_between(session, tenant_id, total.counted_until, until)
        total.counted_until = max(total.counted_until, until)
        session.add(total)


def recount(db: Database, tenant_id: str) -> None:
    """Correct the total for what a server of the previous release has deleted, unless the total changes meanwhile."""
    with db.read() as session:
        seen = _total(session, tenant_id)
        size = _bytes_between(session, tenant_id, 0, seen.counted_until)
    if size != seen.size:
        with db.write() as session:
            total = _total(session, tenant_id)
            if (total.size, total.counted_until) == (seen.size, seen.counted_until):
                total.size = size


def _total(session: Session, tenant_id: str) -> TrafficTotalRow:
    return session.get(TrafficTotalRow, tenant_id) or TrafficTotalRow(tenant_id=tenant_id, size=0, counted_until=0)


def _bytes_between(session: Session, tenant_id: str, after: float, until: float) -> int:
    query = select(func.sum(CompletionRow.size + ROW_BYTES)).where(
        CompletionRow.tenant_id == tenant_id,
        CompletionRow.created_at > after,
        CompletionRow.created_at <= until,
        col(CompletionRow.deleted_at).is_(None),
    )
    return int(session.exec(query).one() or 0)
