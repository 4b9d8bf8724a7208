"""The tables that every part of the control plane uses. Times are Unix seconds."""

import time
from typing import Any

from sqlalchemy import JSON, BigInteger, Index, UniqueConstraint
from sqlmodel import Field, SQLModel

# Named constraints can be altered by a later migration, on SQLite too.
SQLModel.metadata.naming_convention = {
    "ix": "ix_%(table_name)s_%(column_0_N_name)s",
    "uq": "uq_%(table_name)s_%(column_0_N_name)s",
    "fk": "fk_%(table_name)s_%(column_0_name)s",
    "pk": "pk_%(table_name)s",
}


class Record(SQLModel):
    id: str = Field(primary_key=True)
    created_at: float = Field(default_factory=lambda: time.time())


class Owned(Record):
    """A tenant's object. Callers reach these only through `scope`."""

    tenant_id: str = Field(foreign_key="tenants.id")
    deleted_at: float | None = None


class Leased(Record):
    """A row that a reconciler looks after. With no `next_run_at` it costs the reconciler nothing."""

    next_run_at: float | None = Field(default=None, index=True)
    lease_token: str | None = None
    lease_expires_at: float | None = None


class TenantRow(Record, table=True):
    __tablename__ = "tenants"

    name: str = Field(index=True)
    suspended_at: float | None = None
    deleted_at: float | None = Field(default=None, index=True)
    purged_at: float | None = None
    permitted_models: list[str] | None = Field(sa_type=JSON)
    requests_per_minute: int
    tokens_per_minute: int
    dedicated_replicas: int
    monthly_cap_micros: int | None = Field(default=None, sa_type=BigInteger)  # the operator's
    own_cap_micros: int | None = Field(default=None, sa_type=BigInteger)
    payment_stops_at: float | None = None
    payment_exempt: bool = False
    storage_metered_at: float | None = None  # the end of the last hour that was
    storage_carry: float = 0.0  # the part of a megabyte-hour that is not charged yet
    stores_traffic: bool = False
    traffic_days: float | None = None  # set once it has ever stored any


class AdminKeyRow(Record, table=True):
    """The generated admin key. Its id is the secret's hash."""

    __tablename__ = "admin_keys"


class KeyRow(Owned, table=True):
    __tablename__ = "api_keys"
    __table_args__ = (Index(None, "tenant_id", "created_at"),)

    secret_hash: str = Field(default="", unique=True)
    ends_with: str = ""
    name: str
    scope: str
    models: list[str] | None = Field(sa_type=JSON)
    expires_at: int | None = Field(sa_type=BigInteger)
    revoked_at: float | None = None
    requests_per_minute: int | None
    tokens_per_minute: int | None
    monthly_cap_micros: int | None = Field(default=None, sa_type=BigInteger)


class SignInRow(Record, table=True):
    """A sign-in to the console. Its id is the cookie's hash."""

    __tablename__ = "sign_ins"

    key_hash: str = Field(index=True)
    tenant_id: str | None = Field(foreign_key="tenants.id")


class ActionRow(Owned, table=True):
    """A request that an operator made for a tenant."""

    __tablename__ = "operator_actions"
    __table_args__ = (Index(None, "tenant_id", "created_at"),)

    method: str
    path: str


class AuditRow(Record, table=True):
    """A change that was asked for with the admin key. It outlives the tenant that it concerns."""

    __tablename__ = "audit_log"
    __table_args__ = (Index(None, "created_at"),)

    method: str
    path: str
    acting_for: str | None
    address: str | None
    body: str | None = None
    status: int | None = None


class EndpointRow(Owned, table=True):
    __tablename__ = "endpoints"
    __table_args__ = (Index(None, "tenant_id", "name"),)

    name: str
    url: str = ""
    sealed_key: str | None = None
    input_tokens: int = Field(default=0, sa_type=BigInteger)
    output_tokens: int = Field(default=0, sa_type=BigInteger)


class WebhookRow(Owned, Leased, table=True):
    __tablename__ = "webhooks"
    __table_args__ = (Index(None, "tenant_id", "created_at"),)

    url: str
    events: list[str] | None = Field(sa_type=JSON)
    sealed_secret: str


class DeliveryRow(Owned, table=True):
    """One event for one webhook. It is pending for as long as it has a `due_at`."""

    __tablename__ = "webhook_deliveries"
    __table_args__ = (Index(None, "webhook_id", "created_at"), Index(None, "webhook_id", "due_at"))

    webhook_id: str = Field(foreign_key="webhooks.id")
    type: str
    data: dict[str, Any] = Field(sa_type=JSON)
    due_at: float | None
    tries: int = 0
    error: str | None = None


class IdempotencyRow(SQLModel, table=True):
    __tablename__ = "idempotency_keys"

    scope: str = Field(primary_key=True)
    key: str = Field(primary_key=True)
    request_hash: str
    object_id: str
    created_at: float = Field(default_factory=lambda: time.time(), index=True)


class BaseModelRow(Record, table=True):
    """One revision of a base model. The first has the model's name as its id, and later ones `<name>@<number>`."""

    __tablename__ = "base_models"

    name: str = Field(index=True)
    tenant_id: str | None = None  # the only one that may see it
    retired_at: float | None = None
    entry: dict[str, Any] = Field(sa_type=JSON)


class AttemptRow(Record, table=True):
    """One run of one workload, for a job, a merge, an evaluation or a pool."""

    __tablename__ = "attempts"
    __table_args__ = (
        UniqueConstraint("owner_id", "number"),
        Index(None, "tenant_id", "kind", "created_at"),
        Index(None, "owner_id", "ended_at"),
        Index(None, "ended_at", "kind"),
    )

    kind: str
    owner_id: str
    number: int
    tenant_id: str | None = Field(foreign_key="tenants.id")
    token_hash: str | None = None
    launched_at: float | None = None
    pending_at: float | None = None  # when it was last seen waiting to run
    waiting_for: str | None = None
    waiting_since: float | None = None  # for that reason
    evicted_at: float | None = None
    heartbeat_at: float | None = None
    progress: int = Field(default=0, sa_type=BigInteger)
    progress_at: float | None = None
    observed_seconds: float = 0.0
    billed_seconds: int = 0
    host: str | None = None
    engine_port: int | None = None
    agent_port: int | None = None
    engine_key: str | None = None
    adapters: list[str] | None = Field(default=None, sa_type=JSON)
    draining_at: float | None = None
    result: dict[str, Any] | None = Field(default=None, sa_type=JSON)
    ended_at: float | None = None
    end_reason: str | None = None

    @property
    def started_at(self) -> float:
        """Time spent waiting for a machine counts against no limit on running."""
        return self.pending_at or self.created_at

    @property
    def serving(self) -> bool:
        """Whether it is a replica that new requests may be sent to."""
        return bool(self.host and self.engine_port and not self.draining_at)
