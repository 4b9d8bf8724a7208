"""Reports a tenant's usage. Money is rounded on the total of each model and meter, never on a request."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from sqlalchemy import BindParameter, func, literal, select
from sqlmodel import Session

from tunery.accounts.tables import KeyRow
from tunery.billing.archive import parts
from tunery.billing.archive.tables import PartRow
from tunery.billing.tables import MILLION, LedgerRow, TotalRow
from tunery.core.blobs import BlobStore
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.scope import owned
from tunery.core.settings import DAY
from tunery.datasets.export import csv_lines
from tunery.schemas.usage import KeyTotal, Usage, UsageExport, UsageFilter, UsageLine, decimal_dollars

MAX_LINES = 100_000
_LineKey = tuple[str, str, int, str, str]  # model, meter, day, job and key


@dataclass
class Tally:
    """A usage report in the making. It holds the database's share, and names the archive's parts with the rest."""

    filters: UsageFilter
    keys: dict[str, KeyRow]
    archived: list[tuple[PartRow, int, int]] = field(default_factory=list)  # each with the span of time wanted from it
    quantities: Counter[_LineKey] = field(default_factory=Counter)
    exact_amounts: Counter[_LineKey] = field(default_factory=Counter)  # in millionths of a micro-dollar

    def add(self, line_key: _LineKey, rate: int, quantity: int) -> None:
        self.quantities[line_key] += quantity
        self.exact_amounts[line_key] += quantity * rate
        if len(self.quantities) > MAX_LINES:
            message = f"The report would have over {MAX_LINES:,} lines. Ask for a shorter period, or add a filter."
            raise ApiError(400, message, "group_by")

    def finish(self, blobs: BlobStore) -> Usage:
        """Add the archived charges, and return the report. Call this outside any transaction."""
        conditions = _conditions(self.filters).items()
        by_day, by_job, by_key = (name in self.filters.group_by for name in ("day", "job", "key"))
        while self.archived:
            part, start, end = self.archived.pop()
            day = start // DAY if by_day else 0
            for row in parts.read(blobs, part):
                if start <= row["created_at"] < end and all(row[name] == value for name, value in conditions):
                    job_id = row["job_id"] if by_job else ""
                    key_id = row["key_id"] if by_key else ""
                    self.add((row["model"], row["meter"], day, job_id, key_id), row["rate"], row["quantity"])
        return _as_report(self)


def report(platform: Platform, tenant_id: str, filters: UsageFilter) -> Usage:
    """Return the usage that matches a filter, with a line for each model, meter and requested group."""
    with platform.db.read() as session:
        counted = tally(session, tenant_id, filters)
    return counted.finish(platform.blobs)


def usage(session: Session, tenant_id: str, filters: UsageFilter) -> Usage:
    """Do as `report` does, inside a transaction. The period must be whole days, or else must not be archived."""
    counted = tally(session, tenant_id, filters)
    if counted.archived:
        raise ValueError("A part of an archived day can be read only by `report`.")
    return _as_report(counted)


def tally(session: Session, tenant_id: str, filters: UsageFilter) -> Tally:
    """Read the database's share of a report.

    Whole days come from the daily totals. Only the partial days at either end come from the ledger and its archive.
    """
    keys = session.exec(owned(KeyRow, tenant_id)).all() if "key" in filters.group_by else ()
    counted = Tally(filters, {key.id: key for key in keys})
    start, end = filters.start_time, filters.end_time
    first_day = -(-start // DAY)  # rounded up
    end_day = end // DAY
    head_end = min(end, first_day * DAY)
    _add_sums(session, tenant_id, counted, TotalRow, first_day, end_day)
    for low, high in [(start, head_end), (max(head_end, end_day * DAY), end)]:
        if low < high:
            _add_sums(session, tenant_id, counted, LedgerRow, low, high)
            if filters.meter != "adjustments":  # these are never archived
                counted.archived += [(part, low, high) for part in parts.between(session, tenant_id, low, high)]
    return counted


def _as_report(counted: Tally) -> Usage:
    """Round a tally into lines.

    The lines add up to the same total however they are grouped, because the remainder from rounding one line is carried
    into the next line of the same model and meter.
    """
    lines = []
    carries: dict[tuple[str, str], int] = {}
    for line_key, quantity in sorted(counted.quantities.items()):
        model, meter, day, job_id, key_id = line_key
        # The carry starts at half a micro-dollar, so the total is rounded to the nearest.
        micros, carries[model, meter] = divmod(
            carries.get((model, meter), MILLION // 2) + counted.exact_amounts[line_key], MILLION
        )
        key = counted.keys.get(key_id)
        lines.append(
            UsageLine(
                model=model,
                meter=meter,
                quantity=quantity,
                amount_micros=micros,
                day=time.strftime("%Y-%m-%d", time.gmtime(day * DAY)) if "day" in counted.filters.group_by else None,
                job_id=job_id or None,
                key_id=key_id or None,
                key_name=key.name if key else None,
                key_ends_with=key.ends_with if key else None,
            )
        )
    lines.sort(key=lambda line: (line.day or "", line.key_id or "", line.job_id or ""))
    key_totals = _key_totals(lines) if "key" in counted.filters.group_by else []
    return Usage(data=lines, total_micros=sum(line.amount_micros for line in lines), key_totals=key_totals)


def _key_totals(lines: list[UsageLine]) -> list[KeyTotal]:
    amounts = Counter[tuple[str | None, str | None, str | None]]()
    for line in lines:
        amounts[line.key_id, line.key_name, line.key_ends_with] += line.amount_micros
    return [
        KeyTotal(key_id=key_id, key_name=name, key_ends_with=ends_with, amount_micros=micros)
        for (key_id, name, ends_with), micros in amounts.most_common()
    ]


def export(platform: Platform, tenant_id: str, request: UsageExport) -> Iterator[bytes]:
    """Return a report as CSV: its lines, or else its keys' totals. A file never has both, so its amounts add up."""
    if request.key_totals:
        totals = report(platform, tenant_id, request.model_copy(update={"group_by": ["key"]})).key_totals
        return _as_csv(totals, ["key_id", "key_name", "key_ends_with", "amount_micros"])
    fields = ["day", "key_id", "key_name", "job_id", "model", "meter", "quantity", "amount_micros"]
    return _as_csv(report(platform, tenant_id, request).data, fields)


def _as_csv(lines: Sequence[UsageLine | KeyTotal], fields: list[str]) -> Iterator[bytes]:
    rows = ([*(getattr(line, name) for name in fields), decimal_dollars(line.amount_micros)] for line in lines)
    return csv_lines([[*fields, "amount_usd"], *rows])


def _conditions(filters: UsageFilter) -> dict[str, str]:
    return {name: value for name, value in filters if name in ("job_id", "key_id", "model", "meter") and value}


def _add_sums(session: Session, tenant_id: str, counted: Tally, table: Any, low: int, high: int) -> None:
    """Add the quantity of each line and rate: from the totals for a span of days, or from the ledger within one day."""
    group_by = counted.filters.group_by
    time_column: Any = table.day if table is TotalRow else table.created_at
    day = table.day if table is TotalRow else literal(low // DAY)
    # A column that the report is not grouped by is replaced with a constant.
    columns: list[Any] = [
        table.model,
        table.meter,
        day if "day" in group_by else literal(0),
        table.job_id if "job" in group_by else literal(""),
        table.key_id if "key" in group_by else literal(""),
        table.rate,
    ]
    query = (
        select(*columns, func.sum(table.quantity))
        .where(table.tenant_id == tenant_id, time_column >= low, time_column < high)
        .filter_by(**_conditions(counted.filters))
        .group_by(*(column for column in columns if not isinstance(column, BindParameter)))
        .execution_options(yield_per=10_000)
    )
    for row in session.connection().execute(query):
        counted.add(cast(_LineKey, row[:5]), int(row[5]), int(row[6]))
