"""The base classes of all tables, and the tables that every feature uses. Times are Unix seconds."""

import time
from typing import Any

from sqlalchemy import JSON, BigInteger, Index, UniqueConstraint
from sqlmodel import Field, SQLModel

from tunery.schemas.pool_layouts import PoolGpus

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
    """A row that belongs to a tenant. Requests reach such rows only through `core.scope`."""

    tenant_id: str = Field(foreign_key="tenants.id")
    deleted_at: float | None = None


class Leased(Record):
    """A row that a reconciler (a background loop) advances when `next_run_at` comes. None means there is no work.

    The lease is a lock with an expiry, so that only one server works on the row at a time. See `core.leases`.
    """

    next_run_at: float | None = Field(default=None, index=True)
    lease_token: str | None = None
    lease_expires_at: float | None = None


class IdempotencyRow(SQLModel, table=True):
    """An `Idempotency-Key`, and the object that was created with it. See `core.idempotency`."""

    __tablename__ = "idempotency_keys"

    scope: str = Field(primary_key=True)
    key: str = Field(primary_key=True)
    request_hash: str
    object_id: str
    created_at: float = Field(default_factory=lambda: time.time(), index=True)


class BlobRow(SQLModel, table=True):
    """The size and hash of what was written to the blob store under a key. See `core.checked_blobs`.

    A key that was written twice with different content has two rows, since either write may have been the last.
    """

    __tablename__ = "blobs"

    key: str = Field(primary_key=True)
    sha256: str = Field(primary_key=True)
    size: int = Field(sa_type=BigInteger)  # in bytes
    tenant_id: str | None  # this and the next two are parts of the key
    kind: str
    owner_id: str
    created_at: float = Field(default_factory=lambda: time.time())
    stored_at: float | None = None  # None until a write has finished
    damaged_at: float | None = None  # when a large blob was last read and found damaged


class AttemptRow(Record, table=True):
    """An attempt: one run of a workload (a process or pod). Its owner is a job, deployment, evaluation or pool."""

    __tablename__ = "attempts"
    __table_args__ = (
        UniqueConstraint("owner_id", "number"),
        Index(None, "tenant_id", "kind", "created_at"),
        Index(None, "owner_id", "ended_at"),
        Index(None, "ended_at", "kind"),
        Index(None, "replica_id", "ended_at"),
    )

    kind: str
    owner_id: str
    number: int  # counts the owner's attempts, from 1
    tenant_id: str | None = Field(foreign_key="tenants.id")
    token_hash: str | None = None
    launched_at: float | None = None
    pending_at: float | None = None  # when the workload was last seen waiting to run
    waiting_for: str | None = None
    waiting_since: float | None = None  # when the wait for `waiting_for` began
    room_needed: int | None = Field(default=None, sa_type=BigInteger)  # the free bytes that an output waits for
    evicted_at: float | None = None  # when the cluster began to stop the workload
    heartbeat_at: float | None = None
    progress: int = Field(default=0, sa_type=BigInteger)  # a counter that changes unless the workload is stalled
    progress_at: float | None = None
    observed_seconds: float = 0.0  # running time, added up from heartbeats
    billed_seconds: int = 0  # how much of the running time is in the billing ledger
    host: str | None = None
    engine_port: int | None = None  # where a replica takes inference requests
    agent_port: int | None = None  # where the process that manages a replica's engine listens
    engine_key: str | None = None  # the API key with which the server calls a replica
    adapters: list[str] | None = Field(default=None, sa_type=JSON)  # the ids of those that a replica has loaded
    draining_at: float | None = None  # when the replica stopped taking new requests
    result: dict[str, Any] | None = Field(default=None, sa_type=JSON)
    ended_at: float | None = None
    end_reason: str | None = None

    # For a job's runner, and for a training pool's replica. A runner that the previous release started has none.
    compute: str | None = None  # "shared" or "dedicated". With "shared", a runner's time is its share of its replica's
    # For a job's runner.
    replica_id: str | None = None  # the attempt of the training pool's replica that it was placed on
    saved_seconds: float | None = None  # its share when its adapter was last saved
    billed_gpus: int = Field(default=1, sa_column_kwargs={"server_default": "1"})  # how many GPUs its replica has
    # For a training pool's replica.
    sole_job_id: str | None = None  # set if it belongs to one job
    sizes: dict[str, int] | None = Field(default=None, sa_type=JSON)  # the most adapters and the highest rank
    gpus: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # a `PoolGpus`. None means one GPU
    layout: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # a `PoolLayout`, once the replica has chosen it
    busy_seconds: float | None = None  # how long it has worked for any job
    credited_seconds: float | None = None  # how much of that its runners have been given as their shares
    ending: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # an `attempts.Ending`, for its jobs to read

    @property
    def started_at(self) -> float:
        """When the workload stopped waiting for a machine. The wait does not count against limits on running time."""
        return self.pending_at or self.created_at

    @property
    def pool_gpus(self) -> PoolGpus:
        """The GPUs that a training pool's replica was started with. Any other workload has one."""
        return PoolGpus(**self.gpus or {})

    @property
    def serving(self) -> bool:
        """Whether this attempt is a replica that new requests may be sent to."""
        return bool(self.host and self.engine_port and not self.draining_at)
