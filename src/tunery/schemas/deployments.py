"""Dedicated deployments, and the pools behind both them and shared serving."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tunery.schemas.base import Input, Name, Output
from tunery.schemas.jobs import JobError
from tunery.schemas.models import Precision

MAX_REPLICAS = 100
Replicas = Annotated[int, Field(ge=0, le=MAX_REPLICAS)]


class ReplicaRange(Input):
    """What is left out stays as it is."""

    min_replicas: Replicas | None = None
    max_replicas: Replicas | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.max_replicas and (self.min_replicas or 0) > self.max_replicas:
            raise ValueError("min_replicas must not be above max_replicas")
        return self

    def applied_to(self, least: int, most: int) -> tuple[int, int]:
        """A bound that is given pushes the other one along."""
        if self.max_replicas:
            least, most = min(least, self.max_replicas), self.max_replicas
        return (least, most) if self.min_replicas is None else (self.min_replicas, max(most, self.min_replicas))


class DeploymentRequest(ReplicaRange):
    """By default it has exactly one replica."""

    model: Name
    precision: Precision | Literal["auto"] = Field("auto", description="auto takes the fastest that keeps the update.")


class MergeCheck(Output):
    """Root-mean-square differences in log-probability, over the likeliest tokens on the probe prompts."""

    update: float = Field(description="Between the adapter and the base model.")
    error: float = Field(description="Between the merged weights and the adapter.")


class Deployment(Output):
    id: str
    object: Literal["deployment"] = "deployment"
    created_at: int
    model: str = Field(description="The name to call it by.")
    source_model: str = Field(description="The model that was merged.")
    base_model: str
    status: str = Field(description="queued, merging, starting, ready or failed.")
    error: JobError | None
    precision: str | None = Field(description="Known once it is merged.")
    check: MergeCheck | None
    min_replicas: int
    max_replicas: int
    ready_replicas: int
    waiting_for: str | None = Field(None, description="Why its merge or a replica cannot start yet.")


class ReplicaStatus(Output):
    id: str
    status: str = Field(description="starting, ready or draining.")
    waiting_for: str | None = None
    requests: int
    adapters: list[str] = Field(description="The ids of those that it has loaded.")


class Pool(Output):
    id: str
    object: Literal["pool"] = "pool"
    base_model: str
    deployment_id: str | None
    min_replicas: int
    max_replicas: int
    requests: int = Field(description="In progress or waiting.")
    replicas: list[ReplicaStatus]
    pinned: list[str] = Field(description="Adapters' ids.")
    error: str | None = Field(description="Why its latest engine failed, until one is ready again.")


class Latency(Output):
    """Milliseconds, as a client sees them."""

    model: str
    first_token_p50: float
    first_token_p99: float
    between_tokens_p50: float | None
    between_tokens_p99: float | None


class Comparison(Output):
    requests: int = Field(description="Sent to each side, one at a time and in turn.")
    shared: Latency
    merged: Latency
    shared_micros_per_1000_requests: int = Field(description="For requests like these.")
    merged_micros_per_replica_hour: int
    break_even_requests_per_hour: int | None = Field(description="Above this, one replica is the cheaper.")
