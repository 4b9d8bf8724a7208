"""The tables of pools, and of the load that each gateway puts on them."""

import time
from typing import Any

from sqlalchemy import JSON
from sqlmodel import Field, SQLModel

from tunery.core.tables import Leased

MAX_FAILURES = 3  # of replicas in a row before a pool counts as failing, and of merges before a deployment fails
FAILING_SECONDS = 600
GIVEN_UP = 1000  # a pool's `failures` after an error that another replica would only repeat


class PoolRow(Leased, table=True):
    """The replicas of one base model or of one deployment. Each replica is an `AttemptRow` that the pool owns."""

    __tablename__ = "pools"

    base_model_id: str = Field(foreign_key="base_models.id")
    deployment_id: str | None = None  # None for a shared pool
    demand_at: float  # when a gateway last reported requests for the pool
    # The operator's settings for a shared pool.
    min_replicas: int | None = None
    max_replicas: int | None = None
    pinned: list[str] | None = Field(default=None, sa_type=JSON)  # the ids of the adapters that stay loaded
    # Only the reconciler changes these.
    scale: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # the autoscaler's state, a `scaling.Scale`
    failures: int = 0  # how many replicas have failed in a row
    failed_at: float | None = None
    error: str | None = None  # why the last replica failed

    @property
    def failing(self) -> bool:
        """Whether the pool's replicas have failed repeatedly and recently.

        This becomes false again after `FAILING_SECONDS`. A pool with no minimum starts replicas only when it is sent
        requests, so it would otherwise never get another try.
        """
        return self.failures >= MAX_FAILURES and time.time() - (self.failed_at or 0) < FAILING_SECONDS

    @property
    def given_up(self) -> bool:
        """Whether no replica is to be started. This lapses as `failing` does, since the cause may have been mended."""
        return self.failing and self.failures == GIVEN_UP


class DemandRow(SQLModel, table=True):
    """The requests that one gateway has for one pool, as last reported. See `demand`."""

    __tablename__ = "pool_demand"

    pool_id: str = Field(foreign_key="pools.id", primary_key=True)
    gateway_id: str = Field(primary_key=True)
    reported_at: float
    requests: int  # the most at once since the gateway's previous report
    by_replica: dict[str, int] = Field(sa_type=JSON)  # the requests in progress, by the replica's id


def shared_pool_id(base_model_id: str) -> str:
    return f"shared:{base_model_id}"
