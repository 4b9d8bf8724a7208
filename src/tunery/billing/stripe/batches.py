"""Groups ledger rows into batches for Stripe.

To freeze a batch is to fix its rows and its amount for good. A ledger row's `batch_id` is the only record of how far
the export has come.
"""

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
CENT = 10_000  # micro-dollars
FAILED = ("in_doubt", "rejected", "uninvoiced")  # the statuses that need the operator
MAX_BATCH_ROWS = 10_000
# How long after a month's end an event still gets onto its invoice. By default Stripe finalises an invoice an hour
# after the month, and it takes some minutes to add events up.
CLOSING_SECONDS = 45 * 60
# `resend.py` recognises stored batches by this exact text, so changing it needs a migration.
FROM_BACKUP = "It comes from a backup, and may have been sent after that was made."


def freeze(session: Session, customer: CustomerRow) -> bool:
    """Create a batch for each meter and subscription period that has unbatched ledger rows.

    A batch never spans the end of a month or the time of a restore. Return whether some rows may still be left.
    """
    rows_left = False
    now = time.time()
    for meter in METERS:
        for start, end in customer.periods:
            conditions = unbatched_conditions(customer.tenant_id, meter, start, min(end, now + 1))
            times = select(LedgerRow.created_at).where(*conditions).order_by(col(LedgerRow.created_at))
            oldest = session.exec(times.limit(1)).first()
            if oldest is None:
                continue
            month = months.month_of(oldest)
            predates_restore = oldest < (customer.restored_at or 0)
            month_start, month_end = months.bounds(month)
            # The batch ends at the restore if its oldest row is from before that, and otherwise with the period.
            cutoff = min(month_end, (predates_restore and customer.restored_at) or end)
            # The time of the row that would fill the batch, or None if there are fewer rows than that.
            full_at = session.exec(times.offset(MAX_BATCH_ROWS - 1).limit(1)).first()
            conditions += [
                col(LedgerRow.created_at).between(month_start, full_at or cutoff),
                col(LedgerRow.created_at) < cutoff,
            ]
            batch = _create_batch(session, customer.tenant_id, meter, month, conditions)
            if predates_restore and batch.micros:
                mark_in_doubt(batch, customer.restored_at or now)
            rows_left = rows_left or full_at is not None or cutoff < min(end, now)
    return rows_left


def unbatched_conditions(tenant_id: str, meter: str, start: float, end: float) -> list[ColumnElement[bool]]:
    """Return the SQL conditions for a meter's ledger rows, from `start` to `end`, that are in no batch."""
    return [
        col(LedgerRow.tenant_id) == tenant_id,
        col(LedgerRow.meter) == meter,
        col(LedgerRow.batch_id).is_(None),
        col(LedgerRow.created_at) >= start,
        col(LedgerRow.created_at) < end,
    ]


def closes_at(periods: Sequence[Sequence[int]], timestamp: float) -> float:
    """Return the deadline for an event dated `timestamp` to get onto an invoice, or 0 if no subscription covers it."""
    month_end = months.bounds(months.month_of(timestamp))[1]
    ends = [end for start, end in periods if start <= timestamp < end]
    return max((month_end + CLOSING_SECONDS if end >= month_end else end for end in ends), default=0)


def note_restore(session: Session) -> None:
    """Record a restore from backup. Whatever the backup holds as unsent may have been sent since it was made."""
    session.exec(update(CustomerRow).values(restored_at=time.time()))
    for batch in session.exec(select(BatchRow).where(BatchRow.status == "pending")):
        mark_in_doubt(batch, time.time())


def mark_in_doubt(batch: BatchRow, restored_at: float) -> None:
    """Mark a restored batch as one that Stripe may already have, so that it is not sent automatically."""
    batch.status = "in_doubt"
    batch.last_try_at = restored_at
    batch.error = FROM_BACKUP


def _create_batch(
    session: Session, tenant_id: str, meter: str, month: str, conditions: list[ColumnElement[bool]]
) -> BatchRow:
    """Put the matching ledger rows into a new batch. The remainder from rounding is carried to the next batch."""
    batch_id = new_id("batch-")
    exact_amounts = Counter[str]()  # by model, in millionths of a micro-dollar
    latest = 0.0
    columns = (col(LedgerRow.model), col(LedgerRow.quantity), col(LedgerRow.rate), col(LedgerRow.created_at))
    assign_rows = update(LedgerRow).where(*conditions).values(batch_id=batch_id).returning(*columns)
    for model, quantity, rate, created_at in session.connection().execute(assign_rows):
        exact_amounts[model] += quantity * rate
        latest = max(latest, created_at)
    micros = 0
    unit = CENT if meter == "adjustments" else 1  # a customer's balance moves in whole cents
    for model, amount in exact_amounts.items():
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
