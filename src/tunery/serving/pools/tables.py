"""Adapters, trainers, aliases, stored traffic, deployments and pools."""

import time
from typing import Any

from sqlalchemy import JSON
from sqlmodel import Field, SQLModel

from tunery.core.tables import Leased

MAX_FAILURES = 3
FAILING_SECONDS = 600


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
