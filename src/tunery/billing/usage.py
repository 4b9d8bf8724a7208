"""Reports a tenant's usage. Money is rounded on the total of each model and meter, never on a request."""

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
_LineKey = tuple[str, str, int, str, str]  # model, meter, day, job and key


def usage(session: Session, tenant_id: str, filters: UsageFilter) -> Usage:
    """Return the usage that matches a filter, with a line for each model, meter and requested group.

    The lines add up to the same total however they are grouped, because the remainder from rounding one line is carried
    into the next line of the same model and meter.
    """
    quantities: Counter[_LineKey] = Counter()
    exact_amounts: Counter[_LineKey] = Counter()  # in millionths of a micro-dollar
    for line_key, rate, quantity in _sums(session, tenant_id, filters):
        quantities[line_key] += quantity
        exact_amounts[line_key] += quantity * rate
        if len(quantities) > MAX_LINES:
            raise ApiError(
                400,
                f"The report would have over {MAX_LINES:,} lines. Ask for a shorter period, or add a filter.",
                "group_by",
            )
    key_names = (
        {key.id: key.name for key in session.exec(owned(KeyRow, tenant_id))} if "key" in filters.group_by else {}
    )
    lines = []
    carries: dict[tuple[str, str], int] = {}
    for line_key, quantity in sorted(quantities.items()):
        model, meter, day, job_id, key_id = line_key
        # The carry starts at half a micro-dollar, so the total is rounded to the nearest.
        micros, carries[model, meter] = divmod(
            carries.get((model, meter), MILLION // 2) + exact_amounts[line_key], MILLION
        )
        lines.append(
            UsageLine(
                model=model,
                meter=meter,
                quantity=quantity,
                amount_micros=micros,
                day=time.strftime("%Y-%m-%d", time.gmtime(day * DAY)) if "day" in filters.group_by else None,
                job_id=job_id or None,
                key_id=key_id or None,
                key_name=key_names.get(key_id),
            )
        )
    lines.sort(key=lambda line: (line.day or "", line.key_id or "", line.job_id or ""))
    return Usage(data=lines, total_micros=sum(line.amount_micros for line in lines))


def as_csv(lines: list[UsageLine]) -> Iterator[bytes]:
    fields = ["day", "key_id", "key_name", "job_id", "model", "meter", "quantity", "amount_micros"]
    rows = ([*(getattr(line, name) for name in fields), decimal_dollars(line.amount_micros)] for line in lines)
    return csv_lines([[*fields, "amount_usd"], *rows])


def _sums(session: Session, tenant_id: str, filters: UsageFilter) -> Iterator[tuple[_LineKey, int, int]]:
    """Yield the quantity used for each line and rate.

    Whole days are read from the daily totals. Only the partial days at either end are read from the ledger.
    """
    start, end = filters.start_time, filters.end_time
    first_day = -(-start // DAY)  # rounded up
    end_day = end // DAY
    head_end = min(end, first_day * DAY)
    # Each span is a table, its time column, the start and end in that column's unit, and the day of its rows.
    spans: list[tuple[Any, Any, int, int, Any]] = [
        (LedgerRow, LedgerRow.created_at, start, head_end, literal(start // DAY)),
        (TotalRow, TotalRow.day, first_day, end_day, TotalRow.day),
        (LedgerRow, LedgerRow.created_at, max(head_end, end_day * DAY), end, literal(end_day)),
    ]
    conditions = {name: value for name, value in filters if name in ("job_id", "key_id", "model", "meter") and value}
    for table, time_column, low, high, day in spans:
        # A column that the report is not grouped by is replaced with a constant.
        columns = [
            table.model,
            table.meter,
            day if "day" in filters.group_by else literal(0),
            table.job_id if "job" in filters.group_by else literal(""),
            table.key_id if "key" in filters.group_by else literal(""),
            table.rate,
        ]
        query = (
            select(*columns, func.sum(table.quantity))
            .where(table.tenant_id == tenant_id, col(time_column) >= low, col(time_column) < high)
            .filter_by(**conditions)
            .group_by(*(column for column in columns if not isinstance(column, BindParameter)))
            .execution_options(yield_per=10_000)
        )
        for row in session.connection().execute(query):
            yield cast(_LineKey, row[:5]), int(row[5]), int(row[6])
