"""Decides whether a tenant may store more, and holds room for its uploads while they arrive.

A quota limits bytes, and also the number of objects, which keeps measuring cheap. Work that has been paid for may go
over the quota: a job saves the checkpoint at which it pauses, and a merge that has begun keeps its weights.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy import delete, or_, update
from sqlmodel import Session, col, select

from tunery.accounts.storage_refusal import quota_error
from tunery.accounts.tables import TenantRow
from tunery.accounts.tenants import find_tenant
from tunery.billing import caps
from tunery.core.errors import ApiError
from tunery.core.ids import new_id
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.schemas.storage import Storage, StorageLine, in_bytes
from tunery.serving.traffic import totals as traffic_totals
from tunery.storage import usage
from tunery.storage.tables import ReservationRow

# Storage costs money, so a tenant that may spend no more can add to it only up to this. That is enough to estimate a
# job or to try a grader, which are free.
QUOTA_AT_CAP_BYTES = 100 * 10**6
QUOTA_BYTES_PER_OBJECT = 10**6
MIN_OBJECTS = 10_000  # how many objects even the smallest quota allows
RESERVATION_SECONDS = 60.0
_DELETE_COMMANDS = {
    "files": "tunery files delete",
    "models": "tunery adapters delete",
    "deployments": "tunery deployments delete",
    "jobs": "tunery jobs delete",
    "evaluations": "tunery evaluations delete",
    "graders": "tunery graders delete",
    "bundles": "tunery storage delete-bundle",
    "traffic": "tunery traffic delete",
}


@dataclass(frozen=True)
class Standing:
    """What a tenant stores at one moment, and what it is allowed to."""

    quota_bytes: int
    kinds: list[StorageLine]
    uploading_bytes: int = 0
    uploads: int = 0
    spending_error: ApiError | None = None  # set if the tenant may spend no more

    @property
    def used_bytes(self) -> int:
        return sum(line.bytes for line in self.kinds)

    @property
    def objects(self) -> int:
        return sum(line.objects or 0 for line in self.kinds)

    @property
    def max_objects(self) -> int:
        return max(MIN_OBJECTS, self.quota_bytes // QUOTA_BYTES_PER_OBJECT)

    @property
    def free_bytes(self) -> int:
        limit = min(self.quota_bytes, QUOTA_AT_CAP_BYTES) if self.spending_error else self.quota_bytes
        return limit - self.used_bytes - self.uploading_bytes

    @property
    def full_message(self) -> str | None:
        """Why background work must stop storing, or None if it need not. An upload in progress does not stop it."""
        if self.used_bytes < self.quota_bytes:
            return None
        return f"This account's storage quota of {in_bytes(self.quota_bytes)} is used up. {self._advice}"

    def refusal(self, size: int, adds_object: bool) -> ApiError | None:
        """Return the error that refuses `size` more bytes, or None if there is room for them."""
        if self.full_message:
            return quota_error(self.full_message)
        taken = self.used_bytes + self.uploading_bytes
        if taken + size > self.quota_bytes:
            held = f", and uploads in progress hold {in_bytes(self.uploading_bytes)}" if self.uploading_bytes else ""
            return quota_error(
                f"There is no room for {in_bytes(size)} more. This account uses {in_bytes(self.used_bytes)} of its "
                f"storage quota of {in_bytes(self.quota_bytes)}{held}. {self._advice}"
            )
        if (error := self.spending_error) and taken + size > QUOTA_AT_CAP_BYTES:
            reason = f"Storage is billed, so until then it may store no more than {in_bytes(QUOTA_AT_CAP_BYTES)}."
            return ApiError(error.status, f"{error.message} {reason}", code=error.code)
        if adds_object and self.objects + self.uploads >= self.max_objects:
            most = max(self.kinds, key=lambda line: line.objects or 0)
            return quota_error(
                f"This account's storage quota allows {self.max_objects:,} objects, and {most.objects:,} of its "
                f"objects are {most.kind}. Delete some with `{_DELETE_COMMANDS[most.kind]}`, or ask the operator "
                "for a larger quota."
            )
        return None

    @property
    def _advice(self) -> str:
        largest = max(self.kinds, key=lambda line: line.bytes)
        if not largest.bytes:
            return "Ask the operator for a larger quota."
        listing = "tunery traffic list" if largest.kind == "traffic" else f"tunery storage largest {largest.kind}"
        return (
            f"The largest part is {largest.kind}: list them with `{listing}`, and delete some with "
            f"`{_DELETE_COMMANDS[largest.kind]}`. Or ask the operator for a larger quota."
        )


def standing_of(session: Session, tenant_id: str) -> Standing:
    return Standing(
        session.get_one(TenantRow, tenant_id).storage_quota_bytes,
        usage.measure(session, tenant_id),
        *usage.uploading(session, tenant_id),
        caps.spending_error(session, tenant_id, ""),
    )


def refresh(platform: Platform, tenant_id: str) -> Standing:
    """Measure the tenant, and leave on its row whether it is full, for background work and gateways to read."""
    with platform.db.read() as session:
        tenant = session.get_one(TenantRow, tenant_id)
        standing = standing_of(session, tenant_id)
    if tenant.storage_refusal != standing.full_message:
        with platform.db.write() as session:
            standing = standing_of(session, tenant_id)
            session.get_one(TenantRow, tenant_id).storage_refusal = standing.full_message
    return standing


def refresh_active(platform: Platform) -> None:
    """Refresh each tenant that is full, or whose storage can grow without a request to the control plane."""
    working = select(AttemptRow.tenant_id).where(col(AttemptRow.ended_at).is_(None), AttemptRow.kind != "engine")
    active = or_(
        col(TenantRow.stores_traffic), col(TenantRow.storage_refusal).is_not(None), col(TenantRow.id).in_(working)
    )
    with platform.db.read() as session:
        tenant_ids = session.exec(select(TenantRow.id).where(col(TenantRow.deleted_at).is_(None), active)).all()
    for tenant_id in tenant_ids:
        traffic_totals.advance(platform.db, tenant_id)
        refresh(platform, tenant_id)


def get_storage(platform: Platform, tenant: str) -> Storage:
    """Describe the storage of a tenant, given its id or its name. This only reads, so it works on a full disk."""
    with platform.db.read() as session:
        standing = standing_of(session, find_tenant(session, tenant).id)
    refusal = standing.refusal(0, adds_object=True)
    return Storage(
        quota_bytes=standing.quota_bytes,
        used_bytes=standing.used_bytes,
        uploading_bytes=standing.uploading_bytes,
        objects=standing.objects,
        max_objects=standing.max_objects,
        kinds=standing.kinds,
        blocked=refusal.message if refusal else None,
    )


def require_room(platform: Platform, tenant_id: str, size: int, adds_object: bool) -> Standing:
    """Raise unless the tenant has room for `size` more bytes. Nothing is held, so this is for small requests."""
    standing = refresh(platform, tenant_id)
    if refusal := standing.refusal(size, adds_object):
        raise refusal
    return standing


def reserve(platform: Platform, tenant_id: str, size: int, adds_object: bool) -> str:
    """Hold room for `size` bytes, or raise. Return the reservation's id.

    Writers take turns, so two uploads cannot be given the same room, even on different servers.
    """
    require_room(platform, tenant_id, size, adds_object)  # a refusal seldom needs a turn
    row = ReservationRow(id=new_id("room-"), tenant_id=tenant_id, size=size, expires_at=_expiry())
    with platform.db.write() as session:
        if refusal := standing_of(session, tenant_id).refusal(size, adds_object):
            raise refusal
        session.add(row)
    return row.id


def resize(platform: Platform, reservation_id: str, size: int) -> None:
    """Make a reservation hold `size` bytes, for an upload that is stored in another form. Raise if there is no room."""
    with platform.db.write() as session:
        row = session.get_one(ReservationRow, reservation_id)
        row.size = 0
        session.flush()
        if refusal := standing_of(session, row.tenant_id).refusal(size, adds_object=False):
            raise refusal
        row.size = size


def renew(platform: Platform, reservation_id: str) -> None:
    with platform.db.write(exclusive=False) as session:
        session.exec(
            update(ReservationRow).where(col(ReservationRow.id) == reservation_id).values(expires_at=_expiry())
        )


def release(platform: Platform, reservation_id: str) -> None:
    """End a reservation. Whatever was stored with it must have been committed, so that it is counted in its place.

    This takes a writer's turn, so that no `reserve` can miss both the reservation and what was stored.
    """
    with platform.db.write() as session:
        session.exec(delete(ReservationRow).where(col(ReservationRow.id) == reservation_id))


@contextmanager
def room_for(platform: Platform, tenant_id: str, size: int) -> Iterator[None]:
    """Hold room for a new object whose content the server already has, while it is stored."""
    reservation_id = reserve(platform, tenant_id, size, adds_object=True)
    try:
        yield
    finally:
        release(platform, reservation_id)


def _expiry() -> float:
    return time.time() + RESERVATION_SECONDS
