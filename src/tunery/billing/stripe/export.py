"""The reconciler that exports a tenant's usage to Stripe.

It runs in the background for each Stripe customer, under a lease, so only one server works on a customer at a time. It
refreshes the subscription, freezes new ledger rows into batches, and sends each batch until Stripe has it.

Stripe drops a repeated event only for a day. So each try is recorded before it is made, and a batch that Stripe may
already have is never sent again automatically once that day is nearly over.
"""

import logging
import time
from collections import Counter

import stripe
from sqlmodel import col, select

from tunery.billing import months
from tunery.billing.stripe import batches, subscriptions
from tunery.billing.stripe.client import connect, describe_error, stripe_name
from tunery.billing.stripe.tables import BatchRow, CustomerRow
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.core.settings import HOUR

log = logging.getLogger(__name__)

EXPORT_SECONDS = 300
REFRESH_SECONDS = HOUR  # in case a webhook is lost
RETRY_WINDOW_SECONDS = 23 * HOUR  # just under the day for which Stripe drops a repeat
RETRY_SECONDS = 30
BATCH_METADATA_KEY = "tunery_batch"


def step(platform: Platform, lease: Lease[CustomerRow]) -> float:
    """Do the next piece of work for one customer, and return the seconds until the next step."""
    try:
        return _advance(platform, connect(platform.settings), lease)
    except stripe.StripeError as error:
        log.warning("The export for %s will be tried again: Stripe %s", lease.row.tenant_id, describe_error(error))
        with lease.write() as (_, row):
            row.error = f"Stripe {describe_error(error)}"
        return RETRY_SECONDS


def _advance(platform: Platform, client: stripe.StripeClient, lease: Lease[CustomerRow]) -> float:
    row = lease.row
    if row.notices != row.notices_seen or time.time() - row.refreshed_at >= REFRESH_SECONDS:
        subscriptions.refresh(platform.settings, client, lease)
        return 0
    # A batch that has been tried goes first until it is confirmed, so that an outage leaves only one batch in doubt.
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
    elif batch:  # an adjustment goes last: it has no invoice deadline, and must not hold up usage, which has
        _send_adjustment(client, lease, batch)
    else:
        return wait
    return 0


def _send_usage(client: stripe.StripeClient, lease: Lease[CustomerRow], before: BatchRow) -> None:
    """Send a batch as one meter event, and record the outcome. `before` is the batch as it was before this try."""
    with lease.write() as (session, customer):
        batch = session.get_one(BatchRow, before.id)
        if not _begin_try(batch, customer, time.time()):
            return
    # These are put back if Stripe refuses the event, since this try then cannot have been counted.
    earlier_try_times = {"first_try_at": before.first_try_at, "last_try_at": before.last_try_at}
    try:
        client.v1.billing.meter_events.create(
            {
                "event_name": stripe_name(batch.meter),
                "identifier": batch.identifier,
                "timestamp": batch.timestamp,
                "payload": {"stripe_customer_id": lease.row.id, "value": str(batch.micros)},
            },
            # Each try has a new idempotency key, or Stripe would replay an earlier 500.
            {"idempotency_key": f"{batch.identifier}.{batch.tries}"},
        )
    except stripe.InvalidRequestError as error:
        if error.code == "duplicate_meter_event" or "already exists" in str(error.user_message):
            _update_pending(lease, batch, status="sent", last_try_at=before.last_try_at or batch.last_try_at)
        else:
            status = "in_doubt" if before.first_try_at else "rejected"
            _update_pending(lease, batch, status=status, error=f"Stripe {describe_error(error)}", **earlier_try_times)
    except (stripe.RateLimitError, stripe.AuthenticationError, stripe.PermissionError):
        _update_pending(lease, batch, **earlier_try_times)
        raise
    else:
        _update_pending(lease, batch, status="sent")


def _begin_try(batch: BatchRow, customer: CustomerRow, now: float) -> bool:
    """Record a try on the batch and return True, or return False if the batch must not be sent.

    A batch that has missed its invoice is redated onto the next one, unless Stripe may already have it under the old
    date.
    """
    if batch.status != "pending":
        return False
    if batch.first_try_at and now - batch.first_try_at >= RETRY_WINDOW_SECONDS:
        batch.status = "in_doubt"
        batch.error = "Stripe never confirmed this batch, and would no longer detect a duplicate."
        return False
    if not batch.first_try_at and now >= batches.closes_at(customer.periods, batch.timestamp):
        if now >= batches.closes_at(customer.periods, now):
            batch.status = "uninvoiced"
            batch.error = (
                "The subscription ended before this batch was sent. To invoice it: "
                f"tunery billing invoice {batch.tenant_id} {months.month_of(batch.timestamp)}"
            )
            return False
        batch.timestamp = int(now)
    batch.tries += 1
    batch.first_try_at = batch.first_try_at or now
    batch.last_try_at = now
    return True


def _send_adjustment(client: stripe.StripeClient, lease: Lease[CustomerRow], batch: BatchRow) -> None:
    """Add a batch of credits and corrections to the customer's balance, which the next invoice settles.

    A meter cannot take them, because it cannot count down. Stripe's list of balance transactions does not lag, so a
    retry, however late, can first check whether the batch has arrived.
    """
    _update_pending(lease, batch, tries=batch.tries + 1)
    arrived = batch.tries and batch.id in adjustments_in_stripe(client, lease.row.id, batch.month)
    try:
        if not arrived:
            client.v1.customers.balance_transactions.create(
                lease.row.id,
                {
                    "amount": batch.micros // batches.CENT,
                    "currency": "usd",
                    "description": f"Credits and corrections, {batch.month}",
                    "metadata": {BATCH_METADATA_KEY: batch.id, "month": batch.month},
                },
                {"idempotency_key": batch.identifier},
            )
    except stripe.InvalidRequestError as error:
        _update_pending(lease, batch, status="rejected", error=f"Stripe {describe_error(error)}")
    except stripe.APIError as error:
        if error.http_status == 500:  # under the same identifier, Stripe would replay this 500 for a day
            _update_pending(lease, batch, round=batch.round + 1)
        raise
    else:
        _update_pending(lease, batch, status="sent")


def adjustments_in_stripe(client: stripe.StripeClient, customer_id: str, month: str) -> Counter[str]:
    """Return the micro-dollars that Stripe has for each of a month's adjustment batches, by batch id."""
    amounts: Counter[str] = Counter()
    for entry in client.v1.customers.balance_transactions.list(customer_id, {"limit": 100}).auto_paging_iter():
        if entry.metadata and BATCH_METADATA_KEY in entry.metadata and entry.metadata["month"] == month:
            amounts[entry.metadata[BATCH_METADATA_KEY]] += entry.amount * batches.CENT
    return amounts


def _update_pending(lease: Lease[CustomerRow], batch: BatchRow, **changes: object) -> None:
    """Update a batch, unless it is no longer pending or has been given a new identifier.

    The check is needed because Stripe's error report about an event can arrive before its 200.
    """
    with lease.write() as (session, _):
        row = session.get_one(BatchRow, batch.id)
        if row.status == "pending" and row.round == batch.round:
            row.sqlmodel_update(changes)
