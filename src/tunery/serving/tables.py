"""Adapters, trainers, aliases, stored traffic, deployments and pools."""

import time
from typing import Any, cast

from sqlalchemy import JSON, BigInteger, Index, UniqueConstraint
from sqlmodel import Field, SQLModel

from tunery.core.tables import Leased, Owned
from tunery.schemas.models import Precision

MAX_FAILURES = 3
FAILING_SECONDS = 600


class AdapterRow(Owned, table=True):
    """Immutable. A job's model and its last checkpoint are two rows with one `blob_prefix`."""

    __tablename__ = "adapters"
    __table_args__ = (UniqueConstraint("tenant_id", "model"), Index(None, "tenant_id", "created_at"))

    model: str
    base_model_id: str = Field(foreign_key="base_models.id")
    job_id: str | None = Field(index=True)
    step: int | None
    rank: int
    alpha: int
    size: int = Field(sa_type=BigInteger)
    blob_prefix: str
    thinking: bool = False


class TrainerRow(Owned, table=True):
    """A name for the checkpoints of a job that learns from the tenant's own episodes."""

    __tablename__ = "trainers"
    __table_args__ = (Index(None, "tenant_id", "name"),)

    name: str
    job_id: str = Field(unique=True)
    base_model_id: str = Field(foreign_key="base_models.id")
    start_adapter_id: str | None = Field(foreign_key="adapters.id")
    idle_seconds: float
    max_staleness: int
    stepped_at: float = 0


class AliasRow(Owned, table=True):
    """One version of an alias. It holds models' names, of which only a base model's can pass to other weights."""

    __tablename__ = "aliases"
    __table_args__ = (UniqueConstraint("tenant_id", "name", "version"), Index(None, "tenant_id", "replaced_at", "name"))

    name: str
    version: int
    model: str
    canary_model: str | None
    canary_weight: float
    rollback_to: int | None
    replaced_at: float | None = None

    @property
    def targets(self) -> tuple[str, str | None, float]:
        return self.model, self.canary_model, self.canary_weight


class CompletionRow(Owned, table=True):
    """A stored chat completion. Its id is the one that the caller was given."""

    __tablename__ = "completions"
    __table_args__ = (Index(None, "tenant_id", "created_at"), Index(None, "tenant_id", "model", "changed_at"))

    model: str
    served_by: str
    content: dict[str, Any] = Field(sa_type=JSON)  # its messages, tools and answer
    finish_reason: str
    labels: dict[str, str] = Field(sa_type=JSON)  # the request's metadata
    prompt_tokens: int
    prompt_hash: int  # of the user's last message
    size: int
    changed_at: float  # when it came, or its feedback did
    feedback_at: float | None = None
    score: float | None = None
    correction: str | None = None
    fields: dict[str, Any] | None = Field(default=None, sa_type=JSON)


class DeploymentRow(Owned, Leased, table=True):
    __tablename__ = "deployments"
    __table_args__ = (UniqueConstraint("tenant_id", "model"), Index(None, "tenant_id", "created_at"))

    # What was asked for. The API writes these.
    key_id: str
    model: str
    source_model: str
    base_model_id: str = Field(foreign_key="base_models.id")
    adapter_id: str | None = Field(foreign_key="adapters.id", index=True)
    asked_precision: str
    min_replicas: int
    max_replicas: int

    # How it is going. Only the reconciler changes these.
    status: str = Field(default="queued", index=True)
    failures: int = 0
    error: dict[str, Any] | None = Field(default=None, sa_type=JSON)
    merge: dict[str, Any] | None = Field(default=None, sa_type=JSON)
    merge_attempt_id: str | None = None
    merged_at: float | None = None
    size: int = Field(default=0, sa_type=BigInteger)  # of the merged weights

    @property
    def precision(self) -> Precision | None:
        """What it is served in, where that is settled and is not left to the hardware profile."""
        if self.merge:
            return cast(Precision, self.merge["precision"])
        return None if self.adapter_id or self.asked_precision == "auto" else cast(Precision, self.asked_precision)

    @property
    def pool_id(self) -> str:
        return f"dedicated:{self.id}"

    @property
    def blob_prefix(self) -> str:
        return f"tenants/{self.tenant_id}/deployments/{self.id}/"

    @property
    def weights_prefix(self) -> str:
        return f"{self.blob_prefix}{self.merge_attempt_id}/"


class PoolRow(Leased, table=True):
    """The engines of one base model, or of one deployment. Each replica is an attempt that the pool owns."""

    __tablename__ = "pools"

    base_model_id: str = Field(foreign_key="base_models.id")
    deployment_id: str | None = None
    demand_at: float
    # The operator's settings for a shared pool.
    min_replicas: int | None = None
    max_replicas: int | None = None
    pinned: list[str] | None = Field(default=None, sa_type=JSON)
    # The reconciler's own.
    scale: dict[str, Any] | None = Field(default=None, sa_type=JSON)
    failures: int = 0
    failed_at: float | None = None
    error: str | None = None

    @property
    def failing(self) -> bool:
        """It lapses, so that a pool with no minimum gets requests again, and with them another try."""
        return self.failures >= MAX_FAILURES and time.time() - (self.failed_at or 0) < FAILING_SECONDS


class DemandRow(SQLModel, table=True):
    """What one gateway is asking of one pool."""

    __tablename__ = "pool_demand"

    pool_id: str = Field(foreign_key="pools.id", primary_key=True)
    gateway_id: str = Field(primary_key=True)
    reported_at: float
    requests: int
    by_replica: dict[str, int] = Field(sa_type=JSON)


def shared_pool_id(base_model_id: str) -> str:
    return f"shared:{base_model_id}"
