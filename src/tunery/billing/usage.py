"""Reads a tenant's usage. Money is rounded here, on totals, and nowhere else."""

from collections import Counter
from typing import Any

from sqlalchemy import func, select
from sqlmodel import Session, col

from tunery.billing.tables import LedgerRow, TotalRow
from tunery.core.settings import DAY
from tunery.schemas.usage import Usage, UsageFilter, UsageLine

MILLION = 1_000_000


def usage(session: Session, tenant_id: str, wanted: UsageFilter) -> Usage:
    """Whole days come from the running totals, and only the hours at either end from the ledger."""
    start, end = wanted.start_time, wanted.end_time
    first_day, end_day = -(-start // DAY), end // DAY
    spans: list[tuple[Any, Any, int, int]] = [(LedgerRow, LedgerRow.created_at, start, end)]
    if first_day < end_day:
        spans = [
            (LedgerRow, LedgerRow.created_at, start, first_day * DAY),
            (TotalRow, TotalRow.day, first_day, end_day),
            (LedgerRow, LedgerRow.created_at, end_day * DAY, end),
        ]
    quantities: Counter[tuple[str, str]] = Counter()
    exact_amounts: Counter[tuple[str, str]] = Counter()
    for table, when, low, high in spans:
        query = (
            select(table.model, table.meter, table.rate, func.sum(table.quantity))
            .where(table.tenant_id == tenant_id, col(when) >= low, col(when) < high)
            .filter_by(**{k: v for k, v in [("job_id", wanted.job_id), ("key_id", wanted.key_id)] if v})
            .group_by(table.model, table.meter, table.rate)
        )
        for model, meter, rate, quantity in session.connection().execute(query):
            quantities[model, meter] += int(quantity)
            exact_amounts[model, meter] += int(quantity) * rate
    lines = [
        UsageLine(model=model, meter=meter, quantity=n, amount_micros=_rounded(exact_amounts[model, meter]))
        for (model, meter), n in sorted(quantities.items())
    ]
    return Usage(data=lines, total_micros=sum(line.amount_micros for line in lines))


def _rounded(millionths_of_a_micro: int) -> int:
    return (millionths_of_a_micro + MILLION // 2) // MILLION
