"""Implements `tunery billing invoice`, which bills what the end of a subscription has left on no invoice.

The amount is what Stripe's invoices lack, counting earlier one-off invoices, so a repeat bills nothing twice. A run
that is cut short leaves a draft, which the next run finishes.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import stripe
from sqlalchemy import update
from sqlmodel import col

from tunery.accounts.tables import TenantRow
from tunery.accounts.tenants import find_tenant
from tunery.billing import months
from tunery.billing.stripe import batches, invoices, records, setup, shortfalls, subscriptions
from tunery.billing.stripe.client import client_for_route
from tunery.billing.stripe.invoices import Invoiced
from tunery.billing.stripe.tables import BatchRow, CustomerRow
from tunery.core import leases
from tunery.core.errors import ApiError
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.schemas.billing import OneOffInvoice

DAYS_UNTIL_DUE = 14
LEASE_SECONDS = 120.0  # long enough to read a customer's invoices
_TITLES = {**setup.TITLES, "adjustments": "Credits and corrections", invoices.ALREADY_BILLED: "Already billed"}


def invoice(platform: Platform, tenant: str, month: str, already_billed_micros: int | None = None) -> OneOffInvoice:
    """Send a tenant, which may have been deleted, one invoice for all of a month that is on no other.

    `already_billed_micros` is how much of that the operator says was billed some other way. The invoice deducts it.
    """
    with platform.db.read() as session:
        tenant_id = (session.get(TenantRow, tenant) or find_tenant(session, tenant)).id
        customer = subscriptions.customer_of(session, tenant_id)
    with client_for_route(platform.settings) as client:
        if not customer:
            raise _nothing_owed(month)
        with _leased(platform, customer.id) as lease:
            subscriptions.refresh(platform.settings, client, lease)
            with platform.db.read() as session:
                customer = session.get_one(CustomerRow, customer.id)
            invoiced = invoices.read(client, customer, month)
            if invoiced.ended_at is None:
                raise _nothing_owed(month)
            if reason := shortfalls.obstacle(invoiced):
                raise ApiError(409, reason, code="cannot_invoice")
            stranded = [
                batch
                for meter in batches.METERS
                for batch in shortfalls.stranded_batches(records.read(platform, tenant_id, meter, month), invoiced)
            ]
            if already_billed_micros is None and (reason := shortfalls.doubt(customer, month, invoiced, stranded)):
                raise ApiError(409, reason, code="cannot_invoice")
            _mark_invoiced(lease, stranded)
            cents = {
                meter: _cents_owed(records.read(platform, tenant_id, meter, month), invoiced)
                for meter in batches.METERS
            }
            if not (any(cents.values()) or invoiced.one_off_draft or invoiced.balance >= shortfalls.MINIMUM_CHARGE):
                raise _nothing_owed(
                    month, settled=any(row.status != "sent" and not row.invoiced_at for row in stranded)
                )
            # The deduction goes first, so that no draft is left with the charges but without it.
            deduction = _cents_to_deduct(invoiced, already_billed_micros, sum(cents.values()))
            sent = _send(client, lease, invoiced, month, {invoices.ALREADY_BILLED: -deduction, **cents})
    return OneOffInvoice(
        id=sent.id,
        tenant_id=tenant_id,
        month=month,
        amount_micros=sent.amount_due * batches.CENT,
        url=sent.hosted_invoice_url,
    )


def _nothing_owed(month: str, settled: bool = False) -> ApiError:
    message = f"No subscription's end has left any of this tenant's usage for {month} off an invoice."
    if settled:
        message += " The invoices already cover its failed batches, which now need no action."
    return ApiError(409, message, code="nothing_to_invoice")


@contextmanager
def _leased(platform: Platform, customer_id: str) -> Iterator[Lease[CustomerRow]]:
    """Hold the customer's lease, which keeps out the export and any other run of this command."""
    for _ in range(20):
        with platform.db.write() as session:
            leases.wake(session.get_one(CustomerRow, customer_id))
        if lease := leases.claim(platform.db, CustomerRow, customer_id):
            break
        time.sleep(0.25)
    else:
        raise ApiError(409, "Other work with Stripe is in progress for this tenant. Try again shortly.", code="busy")
    try:
        lease.extend(LEASE_SECONDS)
        yield lease
    except leases.LeaseLostError:
        raise ApiError(502, "Stripe answered too slowly. It is safe to try again.", code="stripe_error") from None
    finally:
        leases.release(lease, 0)


def _mark_invoiced(lease: Lease[CustomerRow], stranded: list[BatchRow]) -> None:
    """Mark the stranded batches so that they can never be resent."""
    with lease.write() as (session, _):
        for batch in stranded:
            # A batch that was resent meanwhile has a new round, and goes on the new subscription's invoice.
            same = (col(BatchRow.id) == batch.id) & (col(BatchRow.round) == batch.round)
            session.exec(update(BatchRow).where(same).values(invoiced_at=batch.invoiced_at or time.time()))


def _cents_owed(local: records.LocalRecords, invoiced: Invoiced) -> int:
    cents = (shortfalls.owed(local, invoiced) + batches.CENT // 2) // batches.CENT
    return cents if local.meter == "adjustments" else max(0, cents)


def _cents_to_deduct(invoiced: Invoiced, already_billed_micros: int | None, total_cents: int) -> int:
    """Return what was already billed and no earlier one-off invoice has deducted, up to this invoice's total."""
    if already_billed_micros is None:
        micros = -invoiced.on_one_off_draft[invoices.ALREADY_BILLED]
    else:
        micros = already_billed_micros + invoiced.micros[invoices.ALREADY_BILLED]
    return max(0, min(total_cents, (micros + batches.CENT // 2) // batches.CENT))


def _send(
    client: stripe.StripeClient, lease: Lease[CustomerRow], invoiced: Invoiced, month: str, cents: dict[str, int]
) -> stripe.Invoice:
    """Create the invoice or take up its draft, add the items that it lacks, and finalise it."""

    def options(name: str) -> stripe.RequestOptions:
        lease.extend(LEASE_SECONDS)
        # A retry shares the key of a request that Stripe may still be working on. The key changes each minute, or
        # Stripe would replay a 500 for a day.
        return {"idempotency_key": f"{name}-{time.time() // 60:.0f}"}

    customer_id = lease.row.id
    invoice_id = invoiced.one_off_draft
    if not invoice_id:
        invoice_id = client.v1.invoices.create(
            {
                "customer": customer_id,
                "currency": "usd",
                "auto_advance": False,
                "collection_method": "send_invoice",
                "days_until_due": DAYS_UNTIL_DUE,
                "pending_invoice_items_behavior": "exclude",
                "description": f"Usage in {month} that no subscription's invoice covered",
                "metadata": {subscriptions.ONE_OFF_MARK: month},
            },
            options(f"one-off-{customer_id}-{month}-{invoiced.one_off_count}"),
        ).id
    start, end = months.bounds(month)
    for meter, wanted in cents.items():
        present = invoiced.on_one_off_draft[meter] // batches.CENT
        if wanted != present:
            client.v1.invoice_items.create(
                {
                    "customer": customer_id,
                    "invoice": invoice_id,
                    "amount": wanted - present,
                    "currency": "usd",
                    "description": _TITLES[meter],
                    "period": {"start": start, "end": end - 1},
                    "metadata": {invoices.METER_KEY: meter},
                },
                options(f"{invoice_id}-{meter}-{present}"),
            )
    return client.v1.invoices.finalize_invoice(invoice_id, {"auto_advance": True}, options(f"{invoice_id}-finalize"))
