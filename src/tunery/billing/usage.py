"""Reads a tenant's usage. Money is rounded on the total of each model and meter, never on a request."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, cast

from sqlalchemy import BindParameter, func, literal, select
from sqlmodel import Session, col

from tunery.accounts.tables import KeyRow
from tunery.billing.tables import MILLION, LedgerRow, TotalRow
from tunery.core.errors import ApiError
from tunery.core.scope import owned
from tunery.core.settings import DAY
from tunery.datasets.export import csv_lines
from tunery.schemas.usage import Usage, UsageFilter, UsageLine, decimal_dollars

MAX_LINES = 100_000
_Cell = tuple[str, str, int, str, str]  # model, meter, day, job and key


def usage(session: Session, tenant_id: str, wanted: UsageFilter) -> Usage:
    """However the lines are divided, they add up to the same total: each takes on what the last one's rounding left."""
    quantities: Counter[_Cell] = Counter()
    exact: Counter[_Cell] = Counter()
    for cell, rate, quantity in _sums(session, tenant_id, wanted):
        quantities[cell] += quantity
        exact[cell] += quantity * rate
        if len(quantities) > MAX_LINES:
            raise ApiError(
                400, f"That is more than {MAX_LINES:,} lines. Ask for a shorter time, or filter.", "group_by"
            )
    names = {key.id: key.name for key in session.exec(owned(KeyRow, tenant_id))} if "key" in wanted.group_by else {}
    lines, carries = [], dict[tuple[str, str], int]()
    for cell, quantity in sorted(quantities.items()):
        model, meter, day, job_id, key_id = cell
        micros, carries[model, meter] = divmod(carries.get((model, meter), MILLION // 2) + exact[cell], MILLION)
        lines.append(
            UsageLine(
                model=model,
                meter=meter,
                quantity=quantity,
                amount_micros=micros,
                day=time.strftime("%Y-%m-%d", time.gmtime(day * DAY)) if "day" in wanted.group_by else None,
                job_id=job_id or None,
                key_id=key_id or None,
                key_name=names.get(key_id),
            )
        )
    lines.sort(key=lambda line: (line.day or "", line.key_id or "", line.job_id or ""))
    return Usage(data=lines, total_micros=sum(line.amount_micros for line in lines))


def as_csv(lines: list[UsageLine]) -> Iterator[bytes]:
    fields = ["day", "key_id", "key_name", "job_id", "model", "meter", "quantity", "amount_micros"]
    rows = ([*(getattr(line, name) for name in fields), decimal_dollars(line.amount_micros)] for line in lines)
    return csv_lines([[*fields, "amount_usd"], *rows])


def _sums(session: Session, tenant_id: str, wanted: UsageFilter) -> Iterator[tuple[_Cell, int, int]]:
    """Whole days come from the running totals, and only the hours at either end from the ledger."""
    start, end = wanted.start_time, wanted.end_time
    first_day, end_day = -(-start // DAY), end // DAY
    head_end = min(end, first_day * DAY)
    spans: list[tuple[Any, Any, int, int, Any]] = [
        (LedgerRow, LedgerRow.created_at, start, head_end, literal(start // DAY)),
        (TotalRow, TotalRow.day, first_day, end_day, TotalRow.day),
        (LedgerRow, LedgerRow.created_at, max(head_end, end_day * DAY), end, literal(end_day)),
    ]
    filters = {name: value for name, value in wanted if name in ("job_id", "key_id", "model", "meter") and value}
    for table, when, low, high, day in spans:
        divided = {"day": day, "job": table.job_id, "key": table.key_id}
        columns = [
            table.model,
            table.meter,
            *(divided[name] if name in wanted.group_by else literal(0 if name == "day" else "") for name in divided),
            table.rate,
        ]
        query = (
            select(*columns, func.sum(table.quantity))
            .where(table.tenant_id == tenant_id, col(when) >= low, col(when) < high)
            .filter_by(**filters)
            .group_by(*(column for column in columns if not isinstance(column, BindParameter)))
            .execution_options(yield_per=10_000)
        )
        for row in session.connection().execute(query):
            yield cast(_Cell, row[:5]), int(row[5]), int(row[6])
