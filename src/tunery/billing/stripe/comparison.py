"""Builds the report of `tunery billing reconcile`, which compares a month of the ledger with Stripe.

The report accounts for every micro-dollar between the two, and docs/billing.md explains each kind of difference. This
is reconciliation in the accounting sense. The background reconciler is in `export.py`.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import stripe
from sqlmodel import select

from tunery.accounts.tenants import find_tenant
from tunery.billing import months
from tunery.billing.statements import spenders
from tunery.billing.stripe import batches, export, invoices, setup, shortfalls, summaries
from tunery.billing.stripe.client import client_for_route
from tunery.billing.stripe.records import LocalRecords, cost
from tunery.billing.stripe.records import read as read_records
from tunery.billing.stripe.subscriptions import customer_of
from tunery.billing.stripe.tables import BatchRow, CustomerRow
from tunery.core.platform import Platform
from tunery.core.settings import HOUR
from tunery.schemas.billing import Difference, MeterTotals, Reconciliation


def reconcile(platform: Platform, month: str, tenant: str | None) -> Reconciliation:
    """Compare a month with Stripe, for one tenant (by id or name) or for all.

    As a side effect, unconfirmed batches that Stripe turns out to have are marked as sent.
    """
    with platform.db.read() as session:
        everyone = {*spenders(session, month), *session.exec(select(CustomerRow.tenant_id))}
        tenant_ids = sorted(everyone)
        if tenant:
            tenant_ids = [tenant if tenant in everyone else find_tenant(session, tenant).id]
    report = Reconciliation(month=month, totals=[], differences=[])
    with client_for_route(platform.settings) as client:
        meter_ids = setup.meter_ids(client)
        for tenant_id in tenant_ids:
            with platform.db.read() as session:
                customer = customer_of(session, tenant_id)
            invoiced = invoices.read(client, customer, month) if customer else invoices.Invoiced([], None)
            for meter in batches.METERS:
                records = read_records(platform, tenant_id, meter, month)
                if invoiced.customer_deleted:
                    in_stripe = _as_sent(records)
                else:
                    records, in_stripe = _compare(platform, client, records, meter_ids.get(meter))
                report.differences += [gap for gap in _differences(records, in_stripe, invoiced) if gap.amount_micros]
                if records.ledger or in_stripe.total():
                    totals = MeterTotals(
                        tenant_id=tenant_id, meter=meter, ledger_micros=records.ledger, stripe_micros=in_stripe.total()
                    )
                    report.totals.append(totals)
    return report


def _compare(
    platform: Platform, client: stripe.StripeClient, records: LocalRecords, meter_id: str | None
) -> tuple[LocalRecords, Counter[object]]:
    """Return Tunery's records, and the micro-dollars that Stripe has in each bucket.

    Where the two may differ, the records are read again afterwards, so that a batch that was sent in between does not
    look like a surplus in Stripe.
    """
    month = records.month
    in_stripe: Counter[object] = Counter()
    if not records.customer:
        return records, in_stripe
    customer_id = records.customer.id
    start, end = months.bounds(month)
    sent = records.on_invoice("sent")
    if not meter_id:  # adjustments have no meter in Stripe
        in_stripe.update(export.adjustments_in_stripe(client, customer_id, month))
    elif summaries.total(client, meter_id, customer_id, start, end) != sum(batch.micros for batch in sent):
        in_stripe.update(summaries.by_hour(client, meter_id, customer_id, start, end))
    else:  # the month's totals agree, so there is no need to ask for each hour
        return records, _as_sent(records)
    _confirm_batches(platform, records, in_stripe)
    return read_records(platform, records.tenant_id, records.meter, month), in_stripe


def _as_sent(records: LocalRecords) -> Counter[object]:
    """Return the micro-dollars in each bucket if Stripe has exactly what it was sent."""
    amounts: Counter[object] = Counter()
    for batch in records.on_invoice("sent"):
        amounts[records.bucket(batch)] += batch.micros
    return amounts


def _confirm_batches(platform: Platform, records: LocalRecords, in_stripe: Counter[object]) -> None:
    """Mark unconfirmed batches as sent where Stripe has their bucket's full amount, which shows that they arrived."""
    tried = [
        batch
        for batch in records.on_invoice("sent", "pending", "in_doubt", "rejected")
        # Stripe lists an adjustment under its batch's id, so finding it there proves that it arrived.
        if batch.status == "sent" or batch.last_try_at or batch.meter == "adjustments"
    ]
    expected: Counter[object] = Counter()
    for batch in tried:
        expected[records.bucket(batch)] += batch.micros
    for batch in tried:
        bucket = records.bucket(batch)
        if batch.status != "sent" and bucket in in_stripe and in_stripe[bucket] >= expected[bucket]:
            with platform.db.write() as session:
                row = session.get_one(BatchRow, batch.id)
                if row.round == batch.round:
                    row.status = "sent"
                    row.error = None


def _differences(
    records: LocalRecords, in_stripe: Counter[object], invoiced: invoices.Invoiced
) -> Iterator[Difference]:
    yield from _not_sent(records, [batch for batch in records.batches if batch.month == records.month])
    for batch in records.batches:
        invoice_month = records.invoice_month(batch)
        if batch.status == "sent" and invoice_month != batch.month:
            # The sign is 1 if the usage moved out of this month, and -1 if it moved in.
            sign = (batch.month == records.month) - (invoice_month == records.month)
            detail = (
                f"Usage of {batch.month} was sent too late for its invoice, and is on the invoice for {invoice_month}."
            )
            yield records.difference("moved", sign * batch.micros, detail, [batch], needs_action=False)
    yield from _not_counted(records, in_stripe)
    if records.meter != "adjustments":
        yield from _not_invoiced(records, invoiced)
    yield from shortfalls.differences(records, invoiced)


def _not_sent(records: LocalRecords, month_batches: Sequence[BatchRow]) -> Iterator[Difference]:
    """Explain the part of the month's ledger that has not been sent to Stripe."""
    unbatched = records.ledger - sum(batch.micros for batch in month_batches)
    # With no rows waiting for a batch, all that is unbatched is put down to the time without a subscription.
    unsubscribed = unbatched if records.unsubscribed and records.unbatched_since is None else cost(records.unsubscribed)
    yield records.difference(
        "unsubscribed", unsubscribed, "This was used while the tenant had no subscription.", needs_action=False
    )
    remainder = unbatched - unsubscribed
    pending = [batch for batch in month_batches if batch.status == "pending"]
    waiting = sum(batch.micros for batch in pending)
    if records.unbatched_since is not None:
        waiting += remainder
    elif records.meter == "adjustments" and abs(remainder) <= batches.CENT // 2:
        yield records.difference("rounding", remainder, "Stripe's balances are in whole cents.", needs_action=False)
    else:
        yield records.difference("unbatched", remainder, "The ledger and its batches differ. Was a row edited?")
    stuck = time.time() - min([records.unbatched_since or time.time(), *(batch.created_at for batch in pending)]) > HOUR
    cause = (records.customer and records.customer.error) or "The export runs every five minutes."
    yield records.difference("waiting", waiting, f"This has not been sent yet. {cause}", needs_action=stuck)
    for batch in month_batches:
        if batch.status in batches.FAILED:
            yield records.difference(batch.status, batch.micros, batch.error or "", [batch])


def _not_counted(records: LocalRecords, in_stripe: Counter[object]) -> Iterator[Difference]:
    """Explain each bucket in which Stripe's total differs from what was sent."""
    sent: defaultdict[object, list[BatchRow]] = defaultdict(list)
    for batch in records.on_invoice("sent"):
        sent[records.bucket(batch)].append(batch)
    for bucket in sorted({*sent, *in_stripe}, key=str):
        rows = sent[bucket]
        label = time.strftime("%Y-%m-%d %H:00 UTC", time.gmtime(bucket)) if isinstance(bucket, int) else bucket
        shortfall = sum(row.micros for row in rows) - in_stripe[bucket]
        if not rows or (shortfall < 0 and isinstance(bucket, int)):
            yield records.difference(
                "surplus", shortfall, f"Stripe has more than is known to have been sent for {label}."
            )
        elif time.time() - max(row.last_try_at or row.created_at for row in rows) < summaries.SETTLE_SECONDS:
            yield records.difference(
                "lagging", shortfall, f"Stripe has yet to count all of {label}.", needs_action=False
            )
        else:
            suspects = [
                row
                for row in rows
                if summaries.may_lack(shortfall, row.micros, (other.micros for other in rows if other is not row))
            ]
            detail = f"Stripe accepted more for {label} than it has counted."
            yield records.difference("missing", shortfall, detail, suspects or rows)


def _not_invoiced(records: LocalRecords, invoiced: invoices.Invoiced) -> Iterator[Difference]:
    """Find usage of continuing subscriptions that Stripe has counted, but that may be on no invoice or on two.

    Stripe's totals include these amounts, so they are no part of the gap between the ledger and Stripe.
    """
    periods = invoiced.continuing
    late = doubled = 0
    for batch in records.on_invoice("sent"):
        if invoiced.ended_at is not None and not invoiced.continues_at(batch.timestamp):
            continue  # `shortfalls` has checked this against the invoices themselves
        if (batch.last_try_at or 0) >= batches.closes_at(periods, batch.timestamp):
            late += batch.micros
        if sum(start <= batch.timestamp < end for start, end in periods) > 1:
            doubled += batch.micros
    yield records.difference(
        "late", late, "Stripe counted this, perhaps after its invoice had closed. Check that invoice."
    )
    yield records.difference("two_subscriptions", -doubled, "Two subscriptions each bill this. Cancel one in Stripe.")
