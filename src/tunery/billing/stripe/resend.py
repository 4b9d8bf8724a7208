"""Implements `tunery billing resend`, with which an operator sends a failed batch to Stripe again.

To avoid billing twice, a batch is resent only if Stripe's totals show that Stripe lacks it.
"""

import time

import stripe
from sqlmodel import Session, col, select

from tunery.billing import months
from tunery.billing.stripe import batches, export, invoices, setup, shortfalls, summaries
from tunery.billing.stripe.client import client_for_route
from tunery.billing.stripe.invoices import Invoiced
from tunery.billing.stripe.subscriptions import customer_of
from tunery.billing.stripe.tables import BatchRow, CustomerRow
from tunery.core.errors import ApiError
from tunery.core.leases import wake
from tunery.core.platform import Platform
from tunery.core.settings import HOUR
from tunery.schemas.billing import Batch


def resend(platform: Platform, batch_id: str) -> Batch:
    """Queue a batch again, under a new identifier and today's date, so that it goes on the open invoice."""
    with platform.db.read() as session:
        before, customer = _find(session, batch_id)
    month = before.month if before.meter == "adjustments" else months.month_of(before.timestamp)
    with client_for_route(platform.settings) as client:
        invoiced = invoices.read(client, customer, month)
        in_stripe = _amounts_in_stripe(client, customer, before)
    with platform.db.write() as session:
        batch, customer = _find(session, batch_id)
        if (batch.round, batch.timestamp) != (before.round, before.timestamp) or batch.status in ("pending", "empty"):
            raise ApiError(409, f"{batch_id} is {batch.status}, so there is nothing to do.")
        if batch.invoiced_at:
            raise ApiError(409, f"{batch_id} has been left to a one-off invoice, so resending would bill it twice.")
        if reason := _obstacle(batch, customer, month, invoiced):
            raise ApiError(409, reason)
        stripe_lacks = _balance_lacks if batch.meter == "adjustments" else _meter_lacks
        if not stripe_lacks(session, batch, in_stripe):
            raise ApiError(409, f"Stripe may already have {batch_id}, so resending could bill it twice.")
        batch.status = "pending"
        batch.round += 1
        batch.timestamp = int(time.time())
        batch.first_try_at = batch.last_try_at = batch.error = None
        wake(customer)
        return Batch(**batch.model_dump(include={"id", "tenant_id", "meter", "status"}), amount_micros=batch.micros)


def _obstacle(batch: BatchRow, customer: CustomerRow, month: str, invoiced: Invoiced) -> str | None:
    """Return why the customer's subscriptions or invoices rule out a resend, with what to do instead, or None."""
    subscribed = time.time() < batches.closes_at(customer.periods, time.time())
    if not shortfalls.is_stranded(batch, invoiced):
        if subscribed or batch.meter == "adjustments":  # the customer's balance needs no subscription
            return None
        return (
            "The tenant has no subscription now. Resend the batch when it subscribes again, or collect the amount "
            "some other way and make the tenant payment-exempt."
        )
    if reason := shortfalls.doubt(customer, month, invoiced, [batch]):
        return reason
    command = f"tunery billing invoice {batch.tenant_id} {month}"
    if invoiced.one_off_count and batch.timestamp < (customer.restored_at or 0):
        return (
            f"{batch.id} may be on a one-off invoice that was sent before the restore from backup. "
            f"To bill only what the invoices lack: {command}"
        )
    return None if subscribed else f"The tenant has no subscription now. To invoice the batch without one: {command}"


def _find(session: Session, batch_id: str) -> tuple[BatchRow, CustomerRow]:
    batch = session.get(BatchRow, batch_id)
    customer = batch and customer_of(session, batch.tenant_id)
    if not (batch and customer):
        raise ApiError(404, f"No batch has the id {batch_id!r:.100}.", code="not_found")
    return batch, customer


def _amounts_in_stripe(client: stripe.StripeClient, customer: CustomerRow, batch: BatchRow) -> dict[str, int]:
    """Return what Stripe has: the month's adjustments by batch id, or the meter's total for the batch's hours."""
    if batch.meter == "adjustments":
        return export.adjustments_in_stripe(client, customer.id, batch.month)
    meter_id = setup.meter_ids(client)[batch.meter]
    return {batch.meter: summaries.total(client, meter_id, customer.id, *_possible_hours(batch))}


def _possible_hours(batch: BatchRow) -> tuple[int, int]:
    """Return the start and end of the hours under which Stripe may have counted the batch.

    Usage that a backup holds as unsent may have been sent together with later rows, and so under their later time.
    """
    latest = batch.last_try_at if batch.error == batches.FROM_BACKUP else None
    return summaries.hour_of(batch.timestamp), summaries.hour_of(int(latest or batch.timestamp)) + HOUR


def _balance_lacks(session: Session, batch: BatchRow, in_stripe: dict[str, int]) -> bool:
    """Return whether an adjustment batch is certainly not in the customer's balance.

    After a restore, a batch id that only Stripe knows may stand for the same ledger rows.
    """
    maybe_under_other_id = batch.error == batches.FROM_BACKUP and any(
        not session.get(BatchRow, batch_id) for batch_id in in_stripe
    )
    return batch.id not in in_stripe and not maybe_under_other_id


def _meter_lacks(session: Session, batch: BatchRow, in_stripe: dict[str, int]) -> bool:
    """Return whether Stripe's total is short of a usage batch. Raise a 409 error if it is too early to tell."""
    if not batch.last_try_at:
        return True
    start, end = _possible_hours(batch)
    of_meter = select(BatchRow).where(BatchRow.tenant_id == batch.tenant_id, BatchRow.meter == batch.meter)
    tried = of_meter.where(col(BatchRow.timestamp).between(start, end - 1), col(BatchRow.last_try_at).is_not(None))
    rows = session.exec(tried).all()
    wait = max(row.last_try_at or 0 for row in rows) + summaries.SETTLE_SECONDS - time.time()
    if wait > 0:
        raise ApiError(409, f"Stripe's summaries may not show {batch.id} yet. Try again in {wait / HOUR:.1f} hours.")
    gap = sum(row.micros for row in rows) - in_stripe[batch.meter]
    return summaries.may_lack(gap, batch.micros, (row.micros for row in rows if row.id != batch.id))
