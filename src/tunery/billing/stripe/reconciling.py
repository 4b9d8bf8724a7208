"""Compares a month of the ledger with Stripe, and accounts for every micro-dollar between the two."""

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
from tunery.billing.stripe.client import asking
from tunery.billing.stripe.subscriptions import customer_of
from tunery.billing.stripe.tables import BatchRow, CustomerRow
from tunery.billing.tables import LedgerRow
from tunery.billing.usage import usage
from tunery.core.platform import Platform
from tunery.core.settings import HOUR
from tunery.schemas.billing import Difference, MeterTotals, Reconciliation
from tunery.schemas.usage import UsageFilter, UsageLine


@dataclass(frozen=True)
class _Books:
    """Our side of one tenant's meter for one month, read at one moment."""

    tenant_id: str
    meter: str
    month: str
    customer: CustomerRow | None
    ledger: int
    unsubscribed: Sequence[UsageLine]  # used while there was no subscription
    unfrozen_since: float | None  # the oldest row that a batch should take and has not
    batches: Sequence[BatchRow]  # of this month's usage, or on this month's invoice

    def invoice_month(self, batch: BatchRow) -> str:
        return batch.month if self.meter == "adjustments" else months.month_of(batch.timestamp)

    def landing(self, *statuses: str) -> list[BatchRow]:
        return [each for each in self.batches if each.status in statuses and self.invoice_month(each) == self.month]

    def slot(self, batch: BatchRow) -> object:
        """The finest grain at which Stripe can be asked about it."""
        return batch.id if self.meter == "adjustments" else summaries.hour_of(batch.timestamp)

    def difference(
        self, kind: str, micros: int, detail: str, rows: Sequence[BatchRow] = (), act: bool = True
    ) -> Difference:
        ids = [row.id for row in sorted(rows, key=lambda row: -row.micros)]
        return Difference(
            tenant_id=self.tenant_id,
            meter=self.meter,
            kind=kind,
            amount_micros=micros,
            detail=detail,
            batch_ids=ids,
            needs_action=act,
        )


def reconcile(platform: Platform, month: str, tenant: str | None) -> Reconciliation:
    with platform.db.read() as session:
        everyone = {*spenders(session, month), *session.exec(select(CustomerRow.tenant_id))}
        tenant_ids = [tenant if tenant in everyone else find_tenant(session, tenant).id] if tenant else sorted(everyone)
    report = Reconciliation(month=month, totals=[], differences=[])
    with asking(platform.settings) as client:
        meter_ids = setup.meter_ids(client)
        for tenant_id in tenant_ids:
            for meter in batches.METERS:
                books, held = _compare(platform, client, tenant_id, meter, meter_ids.get(meter), month)
                report.differences += [each for each in _differences(books, held) if each.amount_micros]
                if books.ledger or held.total():
                    totals = MeterTotals(
                        tenant_id=tenant_id, meter=meter, ledger_micros=books.ledger, stripe_micros=held.total()
                    )
                    report.totals.append(totals)
    return report


def _compare(
    platform: Platform, client: stripe.StripeClient, tenant_id: str, meter: str, meter_id: str | None, month: str
) -> tuple[_Books, Counter[object]]:
    """Where the two differ, ours is read again, so that a batch on its way does not look like a surplus."""
    with platform.db.read() as session:
        books = _read(session, tenant_id, meter, month)
    held: Counter[object] = Counter()
    if not books.customer:
        return books, held
    customer_id, (start, end) = books.customer.id, months.bounds(month)
    if not meter_id:
        held.update(export.adjustments_in_stripe(client, customer_id, month))
    elif summaries.total(client, meter_id, customer_id, start, end) != sum(
        each.micros for each in books.landing("sent")
    ):
        held.update(summaries.by_hour(client, meter_id, customer_id, start, end))
    else:
        for batch in books.landing("sent"):
            held[books.slot(batch)] += batch.micros
        return books, held
    _clear_doubts(platform, books, held)
    with platform.db.read() as session:
        return _read(session, tenant_id, meter, month), held


def _clear_doubts(platform: Platform, books: _Books, held: Counter[object]) -> None:
    """An hour that Stripe has in full shows that its unconfirmed batches arrived."""
    tried = [
        each
        for each in books.landing("sent", "pending", "in_doubt", "rejected")
        if each.status == "sent" or each.last_try_at
    ]
    expected: Counter[object] = Counter()
    for batch in tried:
        expected[books.slot(batch)] += batch.micros
    for batch in tried:
        if batch.status != "sent" and (slot := books.slot(batch)) in held and held[slot] >= expected[slot]:
            with platform.db.write() as session:
                if (row := session.get_one(BatchRow, batch.id)).round == batch.round:
                    row.status, row.error = "sent", None


def _read(session: Session, tenant_id: str, meter: str, month: str) -> _Books:
    def used(start: int, end: int) -> list[UsageLine]:
        wanted = UsageFilter(start_time=start, end_time=end, meter=meter)
        return usage(session, tenant_id, wanted).data if start < end else []

    (start, end), customer = months.bounds(month), customer_of(session, tenant_id)
    unsubscribed, reached, oldest = list[UsageLine](), start, list[float]()
    for first, last in [*(customer.periods if customer else []), [end, end]]:
        unsubscribed, reached = unsubscribed + used(reached, min(first, end)), max(reached, last)
        rows = batches.unsent(tenant_id, meter, max(first, start), min(last, end))
        oldest += session.exec(select(LedgerRow.created_at).where(*rows).order_by(col(LedgerRow.created_at)).limit(1))
    own = select(BatchRow).where(BatchRow.tenant_id == tenant_id, BatchRow.meter == meter)
    concerned = or_(col(BatchRow.month) == month, col(BatchRow.timestamp).between(start, end - 1))
    found = session.exec(own.where(concerned).order_by(col(BatchRow.created_at))).all()
    return _Books(
        tenant_id, meter, month, customer, _cost(used(start, end)), unsubscribed, min(oldest, default=None), found
    )


def _cost(lines: Sequence[UsageLine]) -> int:
    return sum(line.amount_micros for line in lines)


def _differences(books: _Books, held: Counter[object]) -> Iterator[Difference]:
    own = [each for each in books.batches if each.month == books.month]
    yield from _not_sent(books, own)
    for batch in books.batches:
        if batch.status == "sent" and (invoice := books.invoice_month(batch)) != batch.month:
            sign = (batch.month == books.month) - (invoice == books.month)
            detail = f"Usage of {batch.month} was sent too late for its invoice, and is on that of {invoice}."
            yield books.difference("moved", sign * batch.micros, detail, [batch], act=False)
    yield from _not_counted(books, held)
    if books.customer and books.meter != "adjustments":
        yield from _not_invoiced(books, books.customer.periods)


def _not_sent(books: _Books, own: Sequence[BatchRow]) -> Iterator[Difference]:
    unfrozen = books.ledger - sum(each.micros for each in own)
    outside = unfrozen if books.unsubscribed and books.unfrozen_since is None else _cost(books.unsubscribed)
    yield books.difference("unsubscribed", outside, "It was used while the tenant had no subscription.", act=False)
    pending = [each for each in own if each.status == "pending"]
    waiting = sum(each.micros for each in pending)
    if books.unfrozen_since is not None:
        waiting += unfrozen - outside
    elif books.meter == "adjustments" and abs(unfrozen - outside) <= batches.CENT // 2:
        yield books.difference("rounding", unfrozen - outside, "A balance moves in whole cents.", act=False)
    else:
        yield books.difference("unbatched", unfrozen - outside, "The ledger and its batches differ. Was a row edited?")
    stuck = time.time() - min([books.unfrozen_since or time.time(), *(each.created_at for each in pending)]) > HOUR
    cause = (books.customer and books.customer.error) or "The export runs every five minutes."
    yield books.difference("waiting", waiting, f"It has not been sent yet. {cause}", act=stuck)
    for batch in own:
        if batch.status in ("in_doubt", "rejected", "uninvoiced"):
            yield books.difference(batch.status, batch.micros, batch.error or "", [batch])


def _not_counted(books: _Books, held: Counter[object]) -> Iterator[Difference]:
    sent: defaultdict[object, list[BatchRow]] = defaultdict(list)
    for batch in books.landing("sent"):
        sent[books.slot(batch)].append(batch)
    for slot in sorted({*sent, *held}, key=str):
        rows, where = (
            sent[slot],
            time.strftime("%Y-%m-%d %H:00 UTC", time.gmtime(slot)) if isinstance(slot, int) else slot,
        )
        lacking = sum(each.micros for each in rows) - held[slot]
        if not rows or (lacking < 0 and isinstance(slot, int)):
            yield books.difference("surplus", lacking, f"Stripe has more than is known to have been sent for {where}.")
        elif time.time() - max(each.last_try_at or each.created_at for each in rows) < summaries.SETTLE_SECONDS:
            yield books.difference("lagging", lacking, f"Stripe has yet to count all of {where}.", act=False)
        else:
            named = [
                row
                for row in rows
                if summaries.may_lack(lacking, row.micros, (other.micros for other in rows if other is not row))
            ]
            detail = f"Stripe took more for {where} than it has counted."
            yield books.difference("missing", lacking, detail, named or rows)


def _not_invoiced(books: _Books, periods: Sequence[Sequence[int]]) -> Iterator[Difference]:
    """These are in Stripe's summaries, so they are no part of the gap between the totals."""
    late, doubled = 0, 0
    for batch in books.landing("sent"):
        late += batch.micros * ((batch.last_try_at or 0) >= batches.closes_at(periods, batch.timestamp))
        doubled += batch.micros * (sum(start <= batch.timestamp < end for start, end in periods) > 1)
    yield books.difference("late", late, "Stripe counted it, perhaps after its invoice had closed. Check that invoice.")
    yield books.difference("two_subscriptions", -doubled, "Each of two subscriptions bills it. Cancel one in Stripe.")
