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
        if batch.meter == "adjustments":
            short = not held
        else:
            short = not batch.last_try_at or _sent_in_its_hour(session, batch) - held >= batch.micros
        if not short:
            raise ApiError(409, f"Stripe does not lack as much as {batch_id} holds, so it could be billed twice.")
        batch.status, batch.round, batch.timestamp = "pending", batch.round + 1, int(time.time())
        batch.first_try_at = batch.last_try_at = batch.error = None
        wake(customer)
        return Batch(**batch.model_dump(include={"id", "tenant_id", "meter", "status"}), amount_micros=batch.micros)


def _find(session: Session, batch_id: str) -> tuple[BatchRow, CustomerRow]:
    if not ((batch := session.get(BatchRow, batch_id)) and (customer := customer_of(session, batch.tenant_id))):
        raise ApiError(404, f"No batch has the id {batch_id!r:.100}.", code="not_found")
    return batch, customer


def _held(client: stripe.StripeClient, customer: CustomerRow, batch: BatchRow) -> int:
    if batch.meter == "adjustments":
        return export.adjustments_in_stripe(client, customer.id).get(batch.id, ("", 0))[1]
    hour = summaries.hour_of(batch.timestamp)
    return summaries.total(client, setup.meter_ids(client)[batch.meter], customer.id, hour, hour + HOUR)


def _sent_in_its_hour(session: Session, batch: BatchRow) -> int:
    """All that Stripe may have counted for that hour."""
    hour = summaries.hour_of(batch.timestamp)
    own = select(BatchRow).where(BatchRow.tenant_id == batch.tenant_id, BatchRow.meter == batch.meter)
    tried = own.where(col(BatchRow.timestamp).between(hour, hour + HOUR - 1), col(BatchRow.last_try_at).is_not(None))
    rows = session.exec(tried).all()
    if (wait := max(row.last_try_at or 0 for row in rows) + summaries.SETTLE_SECONDS - time.time()) > 0:
        raise ApiError(409, f"Stripe's summaries may not show {batch.id} yet. Try again in {wait / HOUR:.1f} hours.")
    return sum(row.micros for row in rows)
