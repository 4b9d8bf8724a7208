"""Writes charges to the ledger, each exactly once, and updates the running totals in the same transaction.

`append` works inside the caller's transaction. `ledger_writer.py` is for the gateway, which commits many requests'
charges together.
"""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from sqlalchemy import JSON, Connection, Executable, bindparam, false, func, select, text, update
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import SQLAlchemyError
from sqlmodel import Session, SQLModel, col

from tunery.billing.archive import parts
from tunery.billing.months import month_of
from tunery.billing.tables import MILLION, LedgerRow, SpendRow, TotalRow
from tunery.core.database import DISK_IS_FULL, UNREACHABLE, Database, storage_fault, upsert
from tunery.core.errors import ApiError
from tunery.core.settings import DAY
from tunery.schemas.usage import LedgerMeter

_TOTAL_KEY = ("tenant_id", "day", "meter", "model", "job_id", "key_id", "rate")
_SPEND_KEY = ("tenant_id", "owner_id", "month")


@dataclass(frozen=True)
class Charge:
    tenant_id: str
    meter: LedgerMeter
    source_key: str  # identifies the usage; a second charge with the same tenant, meter and source key is dropped
    quantity: int
    rate: int
    model: str
    key_id: str = ""
    job_id: str = ""
    created_at: float = field(default_factory=lambda: time.time())
    note: str | None = None
    step: int | None = None


@cache
def _build_sql(dialect: str) -> tuple[Executable, Executable, Executable]:
    """Build the SQL that inserts charges, adds to the spending and adds to the daily totals."""
    insert = upsert(dialect, LedgerRow).on_conflict_do_nothing().returning(*LedgerRow.metadata.tables["ledger"].c)
    spending = _upsert_many(dialect, SpendRow, [*_SPEND_KEY, "micros"])
    totals = _upsert_many(dialect, TotalRow, [*_TOTAL_KEY, "quantity"])
    spent = {"micros": col(SpendRow.micros) + spending.excluded.micros}
    used = {"quantity": col(TotalRow.quantity) + totals.excluded.quantity}
    return (
        insert,
        spending.on_conflict_do_update(index_elements=_SPEND_KEY, set_=spent),
        totals.on_conflict_do_update(index_elements=_TOTAL_KEY, set_=used),
    )


def _upsert_many(dialect: str, table: type[SQLModel], columns: list[str]) -> sqlite.Insert | postgresql.Insert:
    """Return an INSERT for `_execute_many`.

    PostgreSQL gets all the rows as one JSON parameter. Its driver would otherwise send a statement for each, which with
    many tenants takes a large part of a gateway's time.
    """
    insert = upsert(dialect, table)
    if dialect == "sqlite":
        return insert
    row_type = text(f"NULL::{table.__tablename__}")
    rows = func.json_populate_recordset(row_type, bindparam("rows", type_=JSON)).table_valued(*columns)
    return insert.from_select(columns, select(rows))


def _execute_many(connection: Connection, statement: Executable, rows: list[dict[str, Any]]) -> None:
    connection.execute(statement, rows if connection.dialect.name == "sqlite" else {"rows": rows})


def append(session: Session, charges: Sequence[Charge]) -> int:
    """Insert the charges that the ledger lacks, add them to the daily totals and the spending, and return how many.

    This does not look in the archive. Charges that may be old must first go through `outside_archive`.
    """
    rows = [vars(charge) for charge in charges if charge.quantity]
    if not rows:
        return 0
    connection = session.connection()
    insert_charges, add_to_spending, add_to_totals = _build_sql(connection.dialect.name)
    totals: Counter[tuple[Any, ...]] = Counter()
    inserted = connection.execute(insert_charges, rows).mappings().all()
    for row in inserted:
        values = {**row, "day": int(row["created_at"] // DAY)}
        totals[tuple(values[name] for name in _TOTAL_KEY)] += row["quantity"]
    spending: Counter[tuple[str, str, str]] = Counter()
    for (tenant_id, day, _, _, job_id, key_id, rate), quantity in totals.items():
        month = month_of(day * DAY)
        # The tenant's month, the key's month and the job's lifetime. With no key or no job, the set drops the repeat.
        for owner in {("", month), (key_id, month), (job_id, "") if job_id else ("", month)}:
            spending[tenant_id, *owner] += quantity * rate
    if totals:
        # Rows are updated in sorted order, the tenant's own row first, so that two servers never deadlock.
        spent = [dict(zip(_SPEND_KEY, key, strict=True), micros=n / MILLION) for key, n in sorted(spending.items())]
        _execute_many(connection, add_to_spending, spent)
        used = [dict(zip(_TOTAL_KEY, key, strict=True), quantity=n) for key, n in sorted(totals.items())]
        _execute_many(connection, add_to_totals, used)
    return len(inserted)


def outside_archive(session: Session, charges: Sequence[Charge]) -> Sequence[Charge]:
    """Return the charges that no part of an archive could hold. Recent charges, as nearly all are, cost no query.

    The others may be repeats. One that waited so long was logged, and `tunery bill-log` bills it if it is new.
    """
    horizon = time.time() - parts.MIN_AGE_SECONDS
    if all(charge.created_at > horizon for charge in charges):
        return charges
    covering = parts.covering(session, [(charge.tenant_id, charge.created_at) for charge in charges])
    return [charge for charge, found in zip(charges, covering, strict=True) if not found]


def find_fault(db: Database) -> str | None:
    """Return why charges could not be written at present, or None if they could. This changes no row."""
    try:
        if db.disk_is_full():
            return DISK_IS_FULL
        with db.write(exclusive=False) as session:
            session.exec(update(LedgerRow).where(false()).values(note=None))
    except (SQLAlchemyError, OSError) as error:
        return storage_fault(error) or UNREACHABLE
    return None


def refusal(fault: str) -> ApiError:
    message = (
        f"The server cannot record usage because {fault}, so it answers no requests to models. "
        "Nothing was charged. Try again shortly, or ask the operator."
    )
    return ApiError(503, message, code="billing_unavailable", retry_after=2)


def require_writable(db: Database) -> None:
    """Raise 503 while charges cannot be written. This asks nothing of the database."""
    if fault := db.write_fault:
        raise refusal(fault)
