"""Reads Tunery's own records of one tenant's meter for one month, for comparison with Stripe's."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import func, or_
from sqlmodel import Session, col, select

from tunery.accounts.tables import TenantRow
from tunery.billing import months, usage
from tunery.billing.stripe import batches, summaries
from tunery.billing.stripe.subscriptions import customer_of
from tunery.billing.stripe.tables import BatchRow, CustomerRow
from tunery.billing.tables import MILLION, LedgerRow
from tunery.core.platform import Platform
from tunery.schemas.billing import Difference
from tunery.schemas.usage import UsageFilter, UsageLine


@dataclass(frozen=True)
class LocalRecords:
    """Tunery's records of one tenant's meter for one month, all read at the same moment."""

    tenant_id: str
    meter: str
    month: str
    customer: CustomerRow | None
    payment_exempt: bool
    ledger: int  # the month's total, in micro-dollars
    unsubscribed: Sequence[UsageLine]  # used while there was no subscription
    before_subscribing: int  # the cost of the part of that from before the first subscription
    waiting: int  # the cost of the rows that are still waiting for a batch
    unbatched_since: float | None  # the time of the oldest ledger row that is still waiting for a batch
    batches: Sequence[BatchRow]  # of this month's usage, or on this month's invoice

    @property
    def lapsed(self) -> int:
        """The cost of what was used after one subscription had ended and before any other began, and is in no batch."""
        if cost(self.unsubscribed) == self.before_subscribing:
            return 0
        batched = sum(batch.micros for batch in self.batches if batch.month == self.month)
        return self.ledger - batched - self.waiting - self.before_subscribing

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
        if rows and all(row.invoiced_at for row in rows):
            detail = f"{detail} It has been left to a one-off invoice."
            needs_action = False
        return Difference(
            tenant_id=self.tenant_id,
            meter=self.meter,
            kind=kind,
            amount_micros=micros,
            detail=detail,
            batch_ids=ids,
            needs_action=needs_action,
        )


def read(platform: Platform, tenant_id: str, meter: str, month: str) -> LocalRecords:
    start, end = months.bounds(month)
    with platform.db.read() as session:

        def used(since: int, until: int) -> usage.Tally:
            return usage.tally(session, tenant_id, UsageFilter(start_time=since, end_time=until, meter=meter))

        customer = customer_of(session, tenant_id)
        gaps = []
        unbatched = []
        covered_until = start
        # Walk through the subscription periods and the gap before each. An empty period at the end adds the last gap.
        for period_start, period_end in [*(customer.periods if customer else []), [end, end]]:
            gaps.append(used(covered_until, min(period_start, end)))
            unbatched += _unbatched(session, tenant_id, meter, max(period_start, covered_until), min(period_end, end))
            covered_until = max(covered_until, period_end)
        of_meter = select(BatchRow).where(BatchRow.tenant_id == tenant_id, BatchRow.meter == meter)
        in_month = or_(col(BatchRow.month) == month, col(BatchRow.timestamp).between(start, end - 1))
        batch_rows = session.exec(of_meter.where(in_month).order_by(col(BatchRow.created_at))).all()
        whole_month = used(start, end)
        payment_exempt = session.get_one(TenantRow, tenant_id).payment_exempt
    gap_lines = [gap.finish(platform.blobs).data for gap in gaps]
    return LocalRecords(
        tenant_id=tenant_id,
        meter=meter,
        month=month,
        customer=customer,
        payment_exempt=payment_exempt,
        ledger=whole_month.finish(platform.blobs).total_micros,
        unsubscribed=[line for lines in gap_lines for line in lines],
        before_subscribing=cost(gap_lines[0]),
        waiting=sum(rate * int(quantity) for rate, quantity, _ in unbatched) // MILLION,
        unbatched_since=min((oldest for _, _, oldest in unbatched), default=None),
        batches=batch_rows,
    )


def cost(lines: Sequence[UsageLine]) -> int:
    return sum(line.amount_micros for line in lines)


def _unbatched(session: Session, tenant_id: str, meter: str, start: int, end: int) -> list[tuple[int, int, float]]:
    """Return each rate of the rows that are in no batch, with their quantity and the time of the oldest."""
    query = select(LedgerRow.rate, func.sum(LedgerRow.quantity), func.min(LedgerRow.created_at))
    conditions = batches.unbatched_conditions(tenant_id, meter, start, end)
    return list(session.exec(query.where(*conditions).group_by(col(LedgerRow.rate))))
