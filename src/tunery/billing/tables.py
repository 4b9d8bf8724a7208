"""The ledger, its running totals and the price book. A rate is in micro-dollars per million units."""

import time

from sqlalchemy import JSON, BigInteger, Index, text
from sqlmodel import Field, SQLModel

from tunery.core.tables import Record

MILLION = 1_000_000
_UNSENT = text("batch_id IS NULL")


class LedgerRow(SQLModel, table=True):
    """One charge. Rows are only ever appended, except that the Stripe export sets `batch_id` once.

    `archive` moves the rows of settled months to the blob store.
    `job_id` and `key_id` are empty where they do not apply.
    """

    __tablename__ = "ledger"
    __table_args__ = (
        Index(None, "tenant_id", "created_at"),
        Index("ix_ledger_unsent", "tenant_id", "meter", "created_at", sqlite_where=_UNSENT, postgresql_where=_UNSENT),
    )

    tenant_id: str = Field(foreign_key="tenants.id", primary_key=True)
    meter: str = Field(primary_key=True)
    source_key: str = Field(primary_key=True)
    created_at: float = Field(default_factory=time.time)
    model: str
    job_id: str
    key_id: str
    rate: int = Field(sa_type=BigInteger)
    quantity: int = Field(sa_type=BigInteger)
    note: str | None = None
    step: int | None = None  # for a judge's tokens in a job that works ahead: the step that they were for
    batch_id: str | None = None


class TotalRow(SQLModel, table=True):
    """The total quantity of one UTC day's ledger rows that have the same tenant, meter, model, job, key and rate."""

    __tablename__ = "ledger_totals"

    tenant_id: str = Field(foreign_key="tenants.id", primary_key=True)
    day: int = Field(primary_key=True)
    meter: str = Field(primary_key=True)
    model: str = Field(primary_key=True)
    job_id: str = Field(primary_key=True)
    key_id: str = Field(primary_key=True)
    rate: int = Field(sa_type=BigInteger, primary_key=True)
    quantity: int = Field(sa_type=BigInteger)


class SpendRow(SQLModel, table=True):
    """The spending that caps and budgets are checked against: a tenant's or a key's in a month, or a job's in all.

    A float is exact enough to compare with a limit. No bill is made from this table.
    """

    __tablename__ = "spending"

    tenant_id: str = Field(foreign_key="tenants.id", primary_key=True)
    owner_id: str = Field(primary_key=True)  # a key's or a job's id, or empty for the whole tenant
    month: str = Field(primary_key=True)  # empty for a job
    micros: float
    # The limit, and the percentage of it, that the last spending alert was sent for.
    announced_limit: int | None = Field(default=None, sa_type=BigInteger)
    announced_percent: int = Field(default=0, sa_column_kwargs={"server_default": "0"})


class PriceRow(Record, table=True):
    """An entry of the price book. An entry that has taken effect never changes."""

    __tablename__ = "prices"

    effective_at: float
    model: str | None
    hardware_profile: str | None
    rates: dict[str, int] = Field(sa_type=JSON)
