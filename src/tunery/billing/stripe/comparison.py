"""Builds the report of `tunery billing reconcile`, which compares a month of the ledger with Stripe.

The report accounts for every micro-dollar between the two, and docs/billing.md explains each kind of difference. This
is reconciliation in the accounting sense. The background reconciler is in `export.py`.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import stripe
from sqlalchemy import or_
from sqlmodel import Session, col, select

from tunery.accounts.tenants import find_tenant
from tunery.billing import months
from tunery.billing.statements import spenders
from tunery.billing.stripe import batches, export, setup, summaries
from tunery.billing.stripe.client import client_for_route
from tunery.billing.stripe.subscriptions import customer_of
from tunery.billing.stripe.tables import BatchRow, CustomerRow
from tunery.billing.tables import LedgerRow
from tunery.billing.usage import usage
from tunery.core.platform import Platform
from tunery.core.settings import HOUR
from tunery.schemas.billing import Difference, MeterTotals, Reconciliation
from tunery.schemas.usage import UsageFilter, UsageLine


@dataclass(frozen=True)
class _LocalRecords:
    """Tunery's records of one tenant's meter for one month, all read at the same moment."""

    tenant_id: str
    meter: str
    month: str
    customer: CustomerRow | None
    ledger: int  # the month's total, in micro-dollars
    unsubscribed: Sequence[UsageLine]  # used while there was no subscription
    unbatched_since: float | None  # the time of the oldest ledger row that is still waiting for a batch
    batches: Sequence[BatchRow]  # of this month's usage, or on this month's invoice

    def invoice_month(self, batch: BatchRow) -> str:
        """Return the month whose invoice has the batch. Usage that was sent late is on a later month's than its own."""
        return batch.month if self.meter == "adjustments" else months.month_of(batch.timestamp)

    def on_invoice(self, *statuses: str) -> list[BatchRow]:
        """Return the batches with one of these statuses that belong on this month's invoice."""
        return [row for row in self.batches if row.status in statuses and self.invoice_month(row) == self.month]

    def bucket(self, batch: BatchRow) -> object:
        """Return the finest unit for which Stripe gives a total: the batch's hour, or its id if it is an adjustment."""
        return batch.id if self.meter == "adjustments" else summaries.hour_of(batch.timestamp)

    def difference(
        self, kind: str, micros: int, detail: str, rows: Sequence[BatchRow] = (), needs_action: bool = True
    ) -> Difference:
        ids = [row.id for row in sorted(rows, key=lambda row: -row.micros)]
        return Difference(
            tenant_id=self.tenant_id,
            meter=self.meter,
            kind=kind,
            amount_micros=micros,
            detail=detail,
            batch_ids=ids,
            needs_action=needs_action,
        )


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
            for meter in batches.METERS:
                records, in_stripe = _compare(platform, client, tenant_id, meter, meter_ids.get(meter), month)
                report.differences += [gap for gap in _differences(records, in_stripe) if gap.amount_micros]
                if records.ledger or in_stripe.total():
                    totals = MeterTotals(
                        tenant_id=tenant_id, meter=meter, ledger_micros=records.ledger, stripe_micros=in_stripe.total()
                    )
                    report.totals.append(totals)
    return report


def _compare(
    platform: Platform, client: stripe.StripeClient, tenant_id: str, meter: str, meter_id: str | None, month: str
) -> tuple[_LocalRecords, Counter[object]]:
    """Return Tunery's records, and the micro-dollars that Stripe has in each bucket.

    Where the two may differ, the records are read again afterwards, so that a batch that was sent in between does not
    look like a surplus in Stripe.
    """
    with platform.db.read() as session:
        records = _read(session, tenant_id, meter, month)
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
        for batch in sent:
            in_stripe[records.bucket(batch)] += batch.micros
        return records, in_stripe
    _confirm_batches(platform, records, in_stripe)
    with platform.db.read() as session:
        return _read(session, tenant_id, meter, month), in_stripe


def _confirm_batches(platform: Platform, records: _LocalRecords, in_stripe: Counter[object]) -> None:
    """Mark unconfirmed batches as sent where Stripe has their bucket's full amount, which shows that they arrived."""
    tried = [
        batch
        for batch in records.on_invoice("sent", "pending", "in_doubt", "rejected")
        if batch.status == "sent" or batch.last_try_at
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


def _read(session: Session, tenant_id: str, meter: str, month: str) -> _LocalRecords:
    def used(start: int, end: int) -> list[UsageLine]:
        filters = UsageFilter(start_time=start, end_time=end, meter=meter)
        return usage(session, tenant_id, filters).data if start < end else []

    start, end = months.bounds(month)
    customer = customer_of(session, tenant_id)
    unsubscribed: list[UsageLine] = []
    unbatched_times: list[float] = []
    covered_until = start
    # Walk through the subscription periods and the gap before each. An empty period at the end adds the last gap.
    for period_start, period_end in [*(customer.periods if customer else []), [end, end]]:
        unsubscribed += used(covered_until, min(period_start, end))
        covered_until = max(covered_until, period_end)
        conditions = batches.unbatched_conditions(tenant_id, meter, max(period_start, start), min(period_end, end))
        unbatched_times += session.exec(
            select(LedgerRow.created_at).where(*conditions).order_by(col(LedgerRow.created_at)).limit(1)
        )
    of_meter = select(BatchRow).where(BatchRow.tenant_id == tenant_id, BatchRow.meter == meter)
    in_month = or_(col(BatchRow.month) == month, col(BatchRow.timestamp).between(start, end - 1))
    batch_rows = session.exec(of_meter.where(in_month).order_by(col(BatchRow.created_at))).all()
    return _LocalRecords(
        tenant_id,
        meter,
        month,
        customer,
        _cost(used(start, end)),
        unsubscribed,
        min(unbatched_times, default=None),
        batch_rows,
    )


def _cost(lines: Sequence[UsageLine]) -> int:
    return sum(line.amount_micros for line in lines)


def _differences(records: _LocalRecords, in_stripe: Counter[object]) -> Iterator[Difference]:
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
    if records.customer and records.meter != "adjustments":
        yield from _not_invoiced(records, records.customer.periods)


def _not_sent(records: _LocalRecords, month_batches: Sequence[BatchRow]) -> Iterator[Difference]:
    """Explain the part of the month's ledger that has not been sent to Stripe."""
    unbatched = records.ledger - sum(batch.micros for batch in month_batches)
    # With no rows waiting for a batch, all that is unbatched is put down to the time without a subscription.
    unsubscribed = (
        unbatched if records.unsubscribed and records.unbatched_since is None else _cost(records.unsubscribed)
    )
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
        if batch.status in ("in_doubt", "rejected", "uninvoiced"):
            yield records.difference(batch.status, batch.micros, batch.error or "", [batch])


def _not_counted(records: _LocalRecords, in_stripe: Counter[object]) -> Iterator[Difference]:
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


def _not_invoiced(records: _LocalRecords, periods: Sequence[Sequence[int]]) -> Iterator[Difference]:
    """Find usage that Stripe has counted, but that may be on no invoice or on two.

    Stripe's totals include these amounts, so they are no part of the gap between the ledger and Stripe.
    """
    late = doubled = 0
    for batch in records.on_invoice("sent"):
        if (batch.last_try_at or 0) >= batches.closes_at(periods, batch.timestamp):
            late += batch.micros
        if sum(start <= batch.timestamp < end for start, end in periods) > 1:
            doubled += batch.micros
    yield records.difference(
        "late", late, "Stripe counted this, perhaps after its invoice had closed. Check that invoice."
    )
    yield records.difference("two_subscriptions", -doubled, "Two subscriptions each bill this. Cancel one in Stripe.")
