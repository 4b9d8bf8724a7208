"""Freezes ledger rows into batches. A row's `batch_id` is the only record of how far the export has come."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import get_args

from sqlalchemy import ColumnElement, update
from sqlmodel import Session, col, select

from tunery.billing import months
from tunery.billing.stripe.tables import BatchRow, CarryRow, CustomerRow
from tunery.billing.tables import MILLION, LedgerRow
from tunery.core.ids import new_id
from tunery.schemas.usage import Meter

METERS = (*get_args(Meter), "adjustments")
CENT = 10_000
ROWS_AT_ONCE = 10_000
# By default Stripe finalises an invoice an hour after its month, and takes some minutes to add events up.
CLOSING_SECONDS = 45 * 60
# Resending knows stored batches by these words, so changing them needs a migration.
FROM_BACKUP = "It comes from a backup, and may have been sent after that was made."


def freeze(session: Session, customer: CustomerRow) -> bool:
    """A batch for each meter and subscription that has new rows. Returns whether some rows may be left."""
    left, now = False, time.time()
    for meter in METERS:
        for start, end in customer.periods:
            rows = unsent(customer.tenant_id, meter, start, min(end, now + 1))
            times = select(LedgerRow.created_at).where(*rows).order_by(col(LedgerRow.created_at))
            if (first := session.exec(times.limit(1)).first()) is None:
                continue
            month, doubted = months.month_of(first), first < (customer.restored_at or 0)
            month_start, month_end = months.bounds(month)
            cut = min(month_end, (doubted and customer.restored_at) or end)
            last = session.exec(times.offset(ROWS_AT_ONCE - 1).limit(1)).first()
            rows += [col(LedgerRow.created_at).between(month_start, last or cut), col(LedgerRow.created_at) < cut]
            batch = _stamp(session, customer.tenant_id, meter, month, rows)
            if doubted and batch.micros:
                doubt(batch, customer.restored_at or now)
            left = left or last is not None or cut < min(end, now)
    return left


def unsent(tenant_id: str, meter: str, start: float, end: float) -> list[ColumnElement[bool]]:
    own = [col(LedgerRow.tenant_id) == tenant_id, col(LedgerRow.meter) == meter, col(LedgerRow.batch_id).is_(None)]
    return [*own, col(LedgerRow.created_at) >= start, col(LedgerRow.created_at) < end]


def closes_at(periods: Sequence[Sequence[int]], timestamp: float) -> float:
    """Until when an event of that time still gets onto an invoice."""
    month_end = months.bounds(months.month_of(timestamp))[1]
    ends = [end for start, end in periods if start <= timestamp < end]
    return max((month_end + CLOSING_SECONDS if end >= month_end else end for end in ends), default=0)


def note_restore(session: Session) -> None:
    """What a backup holds as unsent may have been sent since."""
    session.exec(update(CustomerRow).values(restored_at=time.time()))
    for batch in session.exec(select(BatchRow).where(BatchRow.status == "pending")):
        doubt(batch, time.time())


def doubt(batch: BatchRow, restored_at: float) -> None:
    batch.status, batch.last_try_at, batch.error = "in_doubt", restored_at, FROM_BACKUP


def _stamp(session: Session, tenant_id: str, meter: str, month: str, rows: list[ColumnElement[bool]]) -> BatchRow:
    batch_id, exact, latest = new_id("batch-"), Counter[str](), 0.0
    columns = (col(LedgerRow.model), col(LedgerRow.quantity), col(LedgerRow.rate), col(LedgerRow.created_at))
    stamped = update(LedgerRow).where(*rows).values(batch_id=batch_id).returning(*columns)
    for model, quantity, rate, created_at in session.connection().execute(stamped):
        exact[model] += quantity * rate
        latest = max(latest, created_at)
    micros, unit = 0, CENT if meter == "adjustments" else 1  # a customer's balance moves in whole cents
    for model, amount in exact.items():
        key = {"tenant_id": tenant_id, "month": month, "meter": meter, "model": model}
        row = session.get(CarryRow, key) or CarryRow(**key, carry=unit * MILLION // 2)
        units, row.carry = divmod(row.carry + amount, unit * MILLION)
        micros += units * unit
        session.add(row)
    batch = BatchRow(
        id=batch_id,
        tenant_id=tenant_id,
        meter=meter,
        month=month,
        micros=micros,
        timestamp=int(latest),
        status="pending" if micros else "empty",
    )
    session.add(batch)
    return batch
