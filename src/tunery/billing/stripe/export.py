"""A customer's reconciler: it follows the subscription, freezes batches, and sends each until Stripe has it.

Stripe drops a repeat only for a day. So a try is written down before it is made, and a batch that Stripe may hold
is never sent again by itself once that day is nearly over.
"""

import logging
import time
from collections import Counter

import stripe
from sqlmodel import col, select

from tunery.billing.stripe import batches, subscriptions
from tunery.billing.stripe.client import complaint, connect, name_of
from tunery.billing.stripe.tables import BatchRow, CustomerRow
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.core.settings import HOUR

log = logging.getLogger(__name__)

EXPORT_SECONDS = 300
REFRESH_SECONDS = HOUR  # in case a webhook is lost
SAFE_SECONDS = 23 * HOUR
RETRY_SECONDS = 30
BATCH_MARK = "tunery_batch"


def step(platform: Platform, lease: Lease[CustomerRow]) -> float:
    try:
        return _advance(platform, connect(platform.settings), lease)
    except stripe.StripeError as error:
        log.warning("The export for %s will be tried again: Stripe %s", lease.row.tenant_id, complaint(error))
        with lease.write() as (_, row):
            row.error = f"Stripe {complaint(error)}"
        return RETRY_SECONDS


def _advance(platform: Platform, client: stripe.StripeClient, lease: Lease[CustomerRow]) -> float:
    row = lease.row
    if row.notices != row.notices_seen or time.time() - row.refreshed_at >= REFRESH_SECONDS:
        subscriptions.refresh(platform.settings, client, lease)
        return 0
    # Always the same one until it is through, so that an outage leaves only one in doubt.
    order = (col(BatchRow.meter) == "adjustments", col(BatchRow.first_try_at).is_(None), col(BatchRow.created_at))
    pending = select(BatchRow).where(BatchRow.tenant_id == row.tenant_id, BatchRow.status == "pending")
    with platform.db.read() as session:
        batch = session.exec(pending.order_by(*order).limit(1)).first()
    if batch and batch.meter != "adjustments":
        _send_usage(client, lease, batch)
    elif (wait := row.frozen_at + EXPORT_SECONDS - time.time()) <= 0:
        with lease.write() as (session, row):
            row.error = None
            if not batches.freeze(session, row):
                row.frozen_at = time.time()
    elif batch:  # last, since it has no invoice to catch and must not hold up what has
        _send_adjustment(client, lease, batch)
    else:
        return wait
    return 0


def _send_usage(client: stripe.StripeClient, lease: Lease[CustomerRow], before: BatchRow) -> None:
    with lease.write() as (session, customer):
        if not _begin_try(batch := session.get_one(BatchRow, before.id), customer, time.time()):
            return
    unrecorded = {"first_try_at": before.first_try_at, "last_try_at": before.last_try_at}
    try:
        client.v1.billing.meter_events.create(
            {
                "event_name": name_of(batch.meter),
                "identifier": batch.identifier,
                "timestamp": batch.timestamp,
                "payload": {"stripe_customer_id": lease.row.id, "value": str(batch.micros)},
            },
            # A new one each time, or Stripe would replay a 500.
            {"idempotency_key": f"{batch.identifier}.{batch.tries}"},
        )
    except stripe.InvalidRequestError as error:
        if error.code == "duplicate_meter_event" or "already exists" in str(error.user_message):
            _note(lease, batch, status="sent", last_try_at=before.last_try_at or batch.last_try_at)
        else:
            status = "in_doubt" if before.first_try_at else "rejected"
            _note(lease, batch, status=status, error=f"Stripe {complaint(error)}", **unrecorded)
    except (stripe.RateLimitError, stripe.AuthenticationError, stripe.PermissionError):
        _note(lease, batch, **unrecorded)
        raise
    else:
        _note(lease, batch, status="sent")


def _begin_try(batch: BatchRow, customer: CustomerRow, now: float) -> bool:
    """One that has missed its invoice goes on the next, unless Stripe may already hold it under the old date."""
    if batch.status != "pending":
        return False
    if batch.first_try_at and now - batch.first_try_at >= SAFE_SECONDS:
        batch.status, batch.error = "in_doubt", "Stripe never confirmed it, and would no longer notice a repeat."
        return False
    if not batch.first_try_at and now >= batches.closes_at(customer.periods, batch.timestamp):
        if now >= batches.closes_at(customer.periods, now):
            batch.status, batch.error = "uninvoiced", "The subscription ended before it was sent."
            return False
        batch.timestamp = int(now)
    batch.tries, batch.first_try_at, batch.last_try_at = batch.tries + 1, batch.first_try_at or now, now
    return True


def _send_adjustment(client: stripe.StripeClient, lease: Lease[CustomerRow], batch: BatchRow) -> None:
    """A meter cannot count down, so it goes to the customer's balance, which the next invoice settles.

    That list does not lag, so a repeat can look there first, however late it is.
    """
    _note(lease, batch, tries=batch.tries + 1)
    arrived = batch.tries and batch.id in adjustments_in_stripe(client, lease.row.id, batch.month)
    try:
        if not arrived:
            client.v1.customers.balance_transactions.create(
                lease.row.id,
                {
                    "amount": batch.micros // batches.CENT,
                    "currency": "usd",
                    "description": f"Credits and corrections, {batch.month}",
                    "metadata": {BATCH_MARK: batch.id, "month": batch.month},
                },
                {"idempotency_key": batch.identifier},
            )
    except stripe.InvalidRequestError as error:
        _note(lease, batch, status="rejected", error=f"Stripe {complaint(error)}")
    except stripe.APIError as error:
        if error.http_status == 500:  # Stripe would replay it for a day
            _note(lease, batch, round=batch.round + 1)
        raise
    else:
        _note(lease, batch, status="sent")


def adjustments_in_stripe(client: stripe.StripeClient, customer_id: str, month: str) -> Counter[str]:
    """Micro-dollars, by batch."""
    found: Counter[str] = Counter()
    for each in client.v1.customers.balance_transactions.list(customer_id, {"limit": 100}).auto_paging_iter():
        if each.metadata and BATCH_MARK in each.metadata and each.metadata["month"] == month:
            found[each.metadata[BATCH_MARK]] += each.amount * batches.CENT
    return found


def _note(lease: Lease[CustomerRow], batch: BatchRow, **changes: object) -> None:
    """Stripe's report of an error can overtake its 200."""
    with lease.write() as (session, _):
        if (row := session.get_one(BatchRow, batch.id)).status == "pending" and row.round == batch.round:
            row.sqlmodel_update(changes)
