"""Stripe's customers, what has been frozen for it, and what it has told us."""

from sqlalchemy import JSON, BigInteger, Index
from sqlmodel import Field, SQLModel

from tunery.core.tables import Leased, Record


class CustomerRow(Leased, table=True):
    """Its id is Stripe's. Its lease keeps one tenant's calls in single file, as Stripe's meters require."""

    __tablename__ = "stripe_customers"

    tenant_id: str = Field(foreign_key="tenants.id", unique=True)
    notices: int = 0  # webhooks received about it
    restored_at: float | None = None  # what is older may have been sent after the backup was made

    # The reconciler's own.
    notices_seen: int = 0
    refreshed_at: float = 0.0
    status: str = "none"
    periods: list[list[int]] = Field(default=[], sa_type=JSON)  # each subscription's start and end
    frozen_at: float = 0.0
    error: str | None = None


class BatchRow(Record, table=True):
    """Ledger rows of one meter and month, as one amount that never changes."""

    __tablename__ = "batches"
    __table_args__ = (
        Index(None, "status", "tenant_id"),
        Index(None, "tenant_id", "timestamp"),
        Index(None, "tenant_id", "month"),
    )

    tenant_id: str = Field(foreign_key="tenants.id")
    meter: str
    month: str
    micros: int = Field(sa_type=BigInteger)
    timestamp: int = Field(sa_type=BigInteger)  # decides which invoice it is on
    status: str  # pending, sent, empty, in_doubt, rejected or uninvoiced
    round: int = 0  # how often it has been given a new identifier
    tries: int = 0
    # The first and the last try that Stripe may have recorded.
    first_try_at: float | None = None
    last_try_at: float | None = None
    error: str | None = None

    @property
    def identifier(self) -> str:
        return f"{self.id}.{self.round}"


class CarryRow(SQLModel, table=True):
    """What rounding has left for the next batch, so that a month's batches add up to its statement."""

    __tablename__ = "batch_carries"

    tenant_id: str = Field(foreign_key="tenants.id", primary_key=True)
    month: str = Field(primary_key=True)
    meter: str = Field(primary_key=True)
    model: str = Field(primary_key=True)
    carry: int = Field(sa_type=BigInteger)


class NoticeRow(Leased, table=True):
    """A webhook from Stripe, under its event's id. Only one that has to be fetched comes due."""

    __tablename__ = "stripe_notices"
    __table_args__ = (Index(None, "created_at"),)

    type: str
