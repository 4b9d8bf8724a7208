"""The audit log, which records every request that changes something with the admin key."""

from sqlmodel import select

from tunery.accounts.tables import AuditRow
from tunery.core.platform import Platform
from tunery.core.scope import Paging, read_page
from tunery.schemas.base import Page
from tunery.schemas.tenants import AuditEntry

MAX_BODY_BYTES = 4096


def begin(
    platform: Platform, request_id: str, method: str, path: str, acting_for: str | None, address: str | None
) -> None:
    """Record a request. Call this before carrying it out, so that no change goes unrecorded.

    `acting_for` is the id of the tenant that the operator acts as, if any, and `address` is the client's IP address.
    """
    with platform.db.write(exclusive=False) as session:
        session.add(AuditRow(id=request_id, method=method, path=path[:1000], acting_for=acting_for, address=address))


def finish(platform: Platform, request_id: str, status: int, body: bytes) -> None:
    """Add the HTTP status and the start of the request's `body` to the entry that `begin` made."""
    with platform.db.write(exclusive=False) as session:
        row = session.get_one(AuditRow, request_id)
        row.status = status
        row.body = body[:MAX_BODY_BYTES].decode(errors="replace") or None


def list_entries(platform: Platform, paging: Paging) -> Page[AuditEntry]:
    return read_page(platform.db, select(AuditRow), AuditRow, None, paging, _describe)


def _describe(row: AuditRow) -> AuditEntry:
    return AuditEntry(**row.model_dump() | {"created_at": int(row.created_at)})
