"""Deployments and pools.

A deployment serves one model from dedicated replicas, with its adapter merged into the base model. A pool is the set of
replicas behind a deployment, or behind a base model that all tenants share.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tunery.schemas.base import Input, Name, Output
from tunery.schemas.jobs import JobError
from tunery.schemas.models import Precision

MAX_REPLICAS = 100
Replicas = Annotated[int, Field(ge=0, le=MAX_REPLICAS)]


class ReplicaRange(Input):
    """The minimum and maximum number of replicas. A bound that is left out keeps its value."""

    min_replicas: Replicas | None = None
    max_replicas: Replicas | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _require_min_not_above_max(self) -> Self:
        if self.max_replicas and (self.min_replicas or 0) > self.max_replicas:
            raise ValueError("min_replicas must not be above max_replicas")
        return self

    def applied_to(self, minimum: int, maximum: int) -> tuple[int, int]:
        """Return the range after this change. If one bound is set past the other, the other moves with it."""
        if self.max_replicas:
            maximum = self.max_replicas
            minimum = min(minimum, maximum)
        if self.min_replicas is not None:
            minimum = self.min_replicas
            maximum = max(minimum, maximum)
        return minimum, maximum


class DeploymentRequest(ReplicaRange):
    """A deployment to create. By default it has exactly one replica."""

    model: Name
    precision: Precision | Literal["auto"] = Field(
        "auto",
        description="The merged weights' precision. auto takes the fastest one that preserves the adapter's effect.",
    )


class MergeCheck(Output):
    """How well the merged weights reproduce the adapter.

    Each figure is a root-mean-square difference in log-probability, over the likeliest tokens on a few test prompts.
    """

    update: float = Field(description="The difference between the adapter and the base model.")
    error: float = Field(description="The difference between the merged weights and the adapter.")


class Deployment(Output):
    id: str
    object: Literal["deployment"] = "deployment"
    created_at: int
    model: str = Field(description="The model name by which to call the deployment.")
    source_model: str = Field(description="The model that was merged.")
    base_model: str
    status: str = Field(description="queued, merging, starting, ready or failed.")
    error: JobError | None
    precision: str | None = Field(description="The precision of the merged weights. Null until they are merged.")
    check: MergeCheck | None
    min_replicas: int
    max_replicas: int
    ready_replicas: int
    waiting_for: str | None = Field(None, description="The reason that the merge or a replica cannot start yet.")
    state: str | None = Field(
        None,
        description="What the deployment is doing now. This is its status, except that a merged deployment is stopped "
        "while it has a stop_reason, failing while its engines fail, idle while it is scaled to zero, and starting "
        "whenever it waits for a replica.",
    )
    stop_reason: JobError | None = Field(
        None, description="Why the deployment may run no replicas, such as a spending cap or a failed payment."
    )


class ReplicaStatus(Output):
    id: str
    status: str = Field(description="starting, ready or draining.")
    waiting_for: str | None = None
    requests: int
    adapters: list[str] = Field(description="The ids of the adapters that the replica has loaded.")


class Pool(Output):
    """The replicas that serve one base model and its adapters, or one deployment."""

    id: str
    object: Literal["pool"] = "pool"
    base_model: str
    deployment_id: str | None
    min_replicas: int
    max_replicas: int
    requests: int = Field(description="The number of requests that are in progress or waiting.")
    replicas: list[ReplicaStatus]
    pinned: list[str] = Field(description="The ids of the adapters that are kept loaded on every replica.")
    error: str | None = Field(
        description="Why the pool's latest engine failed. It is cleared when an engine is ready again."
    )


class Latency(Output):
    """A model's latency in milliseconds, as the client measured it."""

    model: str
    first_token_p50: float
    first_token_p99: float
    between_tokens_p50: float | None
    between_tokens_p99: float | None


class Comparison(Output):
    """The speed and cost of a deployment (`merged`), beside those of the same model on the shared pool (`shared`)."""

    requests: int = Field(description="The number of requests sent to each side, one at a time and alternating.")
    shared: Latency
    merged: Latency
    shared_micros_per_1000_requests: int = Field(description="The shared pool's price for 1,000 requests like these.")
    merged_micros_per_replica_hour: int
    break_even_requests_per_hour: int | None = Field(
        description="The traffic above which one dedicated replica is cheaper than the shared pool."
    )
