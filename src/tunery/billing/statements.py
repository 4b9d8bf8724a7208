"""A month's statement, for one tenant or for all."""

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
        final=time.time() >= end + HOUR,  # by when its last hour's storage is metered
        lines=used.data,
        adjustments=adjustments.between(session, tenant_id, start, end),
        total_micros=used.total_micros,
    )


def all_statements(platform: Platform, month: str) -> Page[Statement]:
    """Of every tenant that used anything, deleted ones too."""
    with platform.db.read() as session:
        return Page.of([statement(session, tenant_id, month) for tenant_id in spenders(session, month)])


def spenders(session: Session, month: str) -> list[str]:
    return sorted(session.exec(select(SpendRow.tenant_id).where(SpendRow.owner_id == "", SpendRow.month == month)))


def as_csv(statements: list[Statement]) -> Iterator[bytes]:
    """Each adjustment has a row of its own, with its reason."""
    rows: list[list[object]] = [
        ["month", "tenant_id", "tenant_name", "model", "meter", "quantity", "amount_usd", "reason"]
    ]
    for each in statements:
        head = [each.month, each.tenant_id, each.tenant_name]
        for line in each.lines:
            if line.meter != "adjustments":
                rows.append([*head, line.model, line.meter, line.quantity, decimal_dollars(line.amount_micros), None])
        for it in each.adjustments:
            rows.append([*head, None, "adjustments", None, decimal_dollars(it.amount_micros), it.reason])
    return csv_lines(rows)
