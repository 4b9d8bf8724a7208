"""The tables of Stripe customers, the batches exported for them, and the webhooks received from Stripe."""

from sqlalchemy import JSON, BigInteger, Index
from sqlmodel import Field, SQLModel

from tunery.core.tables import Leased, Record


class CustomerRow(Leased, table=True):
    """A tenant's Stripe customer, under Stripe's id.

    The lease on this row keeps one tenant's calls from overlapping, as Stripe's meters require.
    """

    __tablename__ = "stripe_customers"

    tenant_id: str = Field(foreign_key="tenants.id", unique=True)
    notices: int = 0  # how many webhooks have been received about this customer
    restored_at: float | None = None  # ledger rows older than this may have been sent after the backup was made

    # Only the export's reconciler writes the fields below.
    notices_seen: int = 0  # `notices` when the subscription was last refreshed
    refreshed_at: float = 0.0
    status: str = "none"
    periods: list[list[int]] = Field(default=[], sa_type=JSON)  # each subscription's start and end
    frozen_at: float = 0.0  # when new ledger rows were last grouped into batches
    error: str | None = None


class BatchRow(Record, table=True):
    """A group of ledger rows of one meter and month, sent to Stripe as one amount that never changes.

    A batch is `pending` until it is `sent`, or is `empty` if its amount is zero. Three statuses need the operator:
    `in_doubt` (Stripe may or may not have the batch), `rejected` (Stripe refused it) and `uninvoiced` (the subscription
    ended before it was sent).
    """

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
    timestamp: int = Field(sa_type=BigInteger)  # decides which invoice the batch is on
    status: str
    round: int = 0  # how often the batch has been given a new identifier
    tries: int = 0
    # The first and the last try that Stripe may have recorded.
    first_try_at: float | None = None
    last_try_at: float | None = None
    invoiced_at: float | None = None  # when it was left to a one-off invoice, after which it is never resent
    error: str | None = None

    @property
    def identifier(self) -> str:
        """The identifier by which Stripe detects a duplicate of this batch."""
        return f"{self.id}.{self.round}"


class CarryRow(SQLModel, table=True):
    """The remainder that rounding has left for the next batch, so that a month's batches add up to its statement."""

    __tablename__ = "batch_carries"

    tenant_id: str = Field(foreign_key="tenants.id", primary_key=True)
    month: str = Field(primary_key=True)
    meter: str = Field(primary_key=True)
    model: str = Field(primary_key=True)
    carry: int = Field(sa_type=BigInteger)  # in millionths of a micro-dollar


class NoticeRow(Leased, table=True):
    """A webhook from Stripe, under its event's id. Only a report of meter errors is scheduled for the reconciler."""

    __tablename__ = "stripe_notices"
    __table_args__ = (Index(None, "created_at"),)

    type: str
