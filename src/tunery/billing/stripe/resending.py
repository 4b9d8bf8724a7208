"""Sends a batch again for an operator, but only where Stripe's summary is short of it."""

import time

import stripe
from sqlmodel import Session, col, select

from tunery.billing.stripe import batches, export, setup, summaries
from tunery.billing.stripe.client import asking
from tunery.billing.stripe.subscriptions import customer_of
from tunery.billing.stripe.tables import BatchRow, CustomerRow
from tunery.core.errors import ApiError
from tunery.core.leases import wake
from tunery.core.platform import Platform
from tunery.core.settings import HOUR
from tunery.schemas.billing import Batch


def resend(platform: Platform, batch_id: str) -> Batch:
    """It goes under a new identifier and today's date, so it is on the invoice that is open."""
    with platform.db.read() as session:
        seen, customer = _find(session, batch_id)
    with asking(platform.settings) as client:
        held = _held(client, customer, seen)
    with platform.db.write() as session:
        batch, customer = _find(session, batch_id)
        if (batch.round, batch.timestamp) != (seen.round, seen.timestamp) or batch.status in ("pending", "empty"):
            raise ApiError(409, f"{batch_id} is {batch.status}, so there is nothing to do.")
        if time.time() >= batches.closes_at(customer.periods, time.time()):
            raise ApiError(409, "The tenant has no subscription now, so no invoice would take it.")
        if not (_balance_lacks if batch.meter == "adjustments" else _meter_lacks)(session, batch, held):
            raise ApiError(409, f"Stripe does not seem to lack {batch_id}, so it could be billed twice.")
        batch.status, batch.round, batch.timestamp = "pending", batch.round + 1, int(time.time())
        batch.first_try_at = batch.last_try_at = batch.error = None
        wake(customer)
        return Batch(**batch.model_dump(include={"id", "tenant_id", "meter", "status"}), amount_micros=batch.micros)


def _find(session: Session, batch_id: str) -> tuple[BatchRow, CustomerRow]:
    if not ((batch := session.get(BatchRow, batch_id)) and (customer := customer_of(session, batch.tenant_id))):
        raise ApiError(404, f"No batch has the id {batch_id!r:.100}.", code="not_found")
    return batch, customer


def _held(client: stripe.StripeClient, customer: CustomerRow, batch: BatchRow) -> dict[str, int]:
    """The month's adjustments by batch, or the meter's total."""
    if batch.meter == "adjustments":
        return export.adjustments_in_stripe(client, customer.id, batch.month)
    return {batch.meter: summaries.total(client, setup.meter_ids(client)[batch.meter], customer.id, *_hours(batch))}


def _hours(batch: BatchRow) -> tuple[int, int]:
    """Where Stripe may hold it. What a backup has as unsent may have gone with later rows, under their time."""
    latest = batch.last_try_at if batch.error == batches.FROM_BACKUP else None
    return summaries.hour_of(batch.timestamp), summaries.hour_of(int(latest or batch.timestamp)) + HOUR


def _balance_lacks(session: Session, batch: BatchRow, held: dict[str, int]) -> bool:
    forgotten = batch.error == batches.FROM_BACKUP and any(not session.get(BatchRow, each) for each in held)
    return batch.id not in held and not forgotten


def _meter_lacks(session: Session, batch: BatchRow, held: dict[str, int]) -> bool:
    if not batch.last_try_at:
        return True
    start, end = _hours(batch)
    own = select(BatchRow).where(BatchRow.tenant_id == batch.tenant_id, BatchRow.meter == batch.meter)
    tried = own.where(col(BatchRow.timestamp).between(start, end - 1), col(BatchRow.last_try_at).is_not(None))
    rows = session.exec(tried).all()
    if (wait := max(row.last_try_at or 0 for row in rows) + summaries.SETTLE_SECONDS - time.time()) > 0:
        raise ApiError(409, f"Stripe's summaries may not show {batch.id} yet. Try again in {wait / HOUR:.1f} hours.")
    gap = sum(row.micros for row in rows) - held[batch.meter]
    return summaries.may_lack(gap, batch.micros, (row.micros for row in rows if row.id != batch.id))
