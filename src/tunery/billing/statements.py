"""Monthly statements: a month's usage, adjustments and total, for one tenant or for all."""

import time
from collections.abc import Iterator

from sqlmodel import Session, select

from tunery.accounts.tables import TenantRow
from tunery.billing import adjustments, months
from tunery.billing.tables import SpendRow
from tunery.billing.usage import usage
from tunery.core.platform import Platform
from tunery.core.settings import HOUR
from tunery.datasets.export import csv_lines
from tunery.schemas.base import Page
from tunery.schemas.billing import Statement
from tunery.schemas.usage import UsageFilter, decimal_dollars


def statement(session: Session, tenant_id: str, month: str) -> Statement:
    start, end = months.bounds(month)
    used = usage(session, tenant_id, UsageFilter(start_time=start, end_time=end))
    return Statement(
        tenant_id=tenant_id,
        tenant_name=session.get_one(TenantRow, tenant_id).name,
        month=month,
        final=time.time() >= end + HOUR,  # storage for the month's last hour is metered in the hour after
        lines=used.data,
        adjustments=adjustments.between(session, tenant_id, start, end),
        total_micros=used.total_micros,
    )


def all_statements(platform: Platform, month: str) -> Page[Statement]:
    """Return the statement of every tenant that used anything in the month, including deleted tenants."""
    with platform.db.read() as session:
        return Page.of([statement(session, tenant_id, month) for tenant_id in spenders(session, month)])


def spenders(session: Session, month: str) -> list[str]:
    """Return the ids of the tenants that have a charge in the month."""
    return sorted(session.exec(select(SpendRow.tenant_id).where(SpendRow.owner_id == "", SpendRow.month == month)))


def as_csv(statements: list[Statement]) -> Iterator[bytes]:
    """Render statements as CSV. Each adjustment gets a row of its own, with its reason."""
    rows: list[list[object]] = [
        ["month", "tenant_id", "tenant_name", "model", "meter", "quantity", "amount_usd", "reason"]
    ]
    for bill in statements:
        prefix = [bill.month, bill.tenant_id, bill.tenant_name]
        for line in bill.lines:
            if line.meter != "adjustments":
                rows.append([*prefix, line.model, line.meter, line.quantity, decimal_dollars(line.amount_micros), None])
        for adjustment in bill.adjustments:
            rows.append(
                [*prefix, None, "adjustments", None, decimal_dollars(adjustment.amount_micros), adjustment.reason]
            )
    return csv_lines(rows)
