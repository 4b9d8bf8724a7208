"""Training pools, as their operator sees them.

A training pool is the set of replicas that train adapters on one base model. A shared replica works for many tenants'
jobs in turn. A job with dedicated compute has a replica to itself.
"""

from typing import Literal

from pydantic import Field

from tunery.schemas.base import Output
from tunery.schemas.deployments import ReplicaRange
from tunery.schemas.models import BaseBits


class TrainingPoolChanges(ReplicaRange):
    """A training pool's range of shared replicas. A bound that is left out keeps its value."""

    base_bits: BaseBits | None = Field(
        None,
        description="Which of a base model's pools is meant, since jobs with `base_bits` of 4 or 8 have their own. "
        "The default is 16.",
    )


class TrainingReplica(Output):
    id: str
    status: str = Field(description="starting, ready or draining.")
    waiting_for: str | None = Field(None, description="The reason that the replica cannot start yet.")
    shared: bool = Field(description="False if the replica was started for one job, and takes no other.")
    jobs: list[str] = Field(description="The ids of the jobs that are placed on the replica.")
    ready_seconds: float = Field(description="How long the replica has run since it loaded its model.")
    busy_seconds: float = Field(description="How much of that time it has worked for a job.")
    gpus: int = Field(1, description="How many GPUs it has, over all its nodes. A CPU's process counts as one.")
    layout: str | None = Field(None, description="How a replica with several GPUs uses them, once it has chosen.")


class TrainingPool(Output):
    """The replicas that train adapters on one base model. The range counts only those that are shared."""

    id: str
    object: Literal["training_pool"] = "training_pool"
    base_model: str
    base_bits: int = Field(description="How many bits each of the base model's weights is held in.")
    min_replicas: int
    max_replicas: int
    replicas: list[TrainingReplica]
    waiting_jobs: int = Field(description="The number of jobs that wait for a place on a replica.")
    error: str | None = Field(description="Why the pool's latest shared replica failed, until another is ready.")
