"""The ledger and its running totals. A rate is in micro-dollars per million units."""

import time

from sqlalchemy import BigInteger, Index
from sqlmodel import Field, SQLModel

import tunery.core.tables  # noqa: F401 - the naming convention, and the table of tenants


class LedgerRow(SQLModel, table=True):
    """Append-only. `job_id` and `key_id` are empty where they do not apply."""

    __tablename__ = "ledger"
    __table_args__ = (Index(None, "tenant_id", "created_at"),)

    tenant_id: str = Field(foreign_key="tenants.id", primary_key=True)
    meter: str = Field(primary_key=True)
    source_key: str = Field(primary_key=True)
    created_at: float = Field(default_factory=time.time)
    model: str
    job_id: str
    key_id: str
    rate: int = Field(sa_type=BigInteger)
    quantity: int = Field(sa_type=BigInteger)


class TotalRow(SQLModel, table=True):
    """The sum of one UTC day's ledger rows that agree in everything else."""

    __tablename__ = "ledger_totals"

    tenant_id: str = Field(foreign_key="tenants.id", primary_key=True)
    day: int = Field(primary_key=True)
    meter: str = Field(primary_key=True)
    model: str = Field(primary_key=True)
    job_id: str = Field(primary_key=True)
    key_id: str = Field(primary_key=True)
    rate: int = Field(sa_type=BigInteger, primary_key=True)
    quantity: int = Field(sa_type=BigInteger)
