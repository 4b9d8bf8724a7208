"""The tables of jobs, their metadata and events, the slots that they run in, and the holds on their inputs."""

from typing import Any

from sqlalchemy import JSON, BigInteger, Index, UniqueConstraint, false
from sqlmodel import Field, SQLModel

from tunery.core.tables import Leased, Owned


class JobRow(Owned, Leased, table=True):
    """A job. A new field of its request needs no column: see `tunery.schemas.job_options`."""

    __tablename__ = "jobs"
    __table_args__ = (
        Index(None, "tenant_id", "created_at"),
        Index(None, "status", "tenant_id"),
        Index(None, "base_model_id", "paced_at"),
    )

    # What the tenant asked for. The API writes these columns.
    key_id: str  # the API key that the job spends under; `budgets.assign_payer` can change it
    created_by: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # an `Actor`
    request_hash: str
    model: str
    base_model_id: str = Field(foreign_key="base_models.id")
    start_adapter_id: str | None = Field(foreign_key="adapters.id")
    training_file_id: str | None = Field(foreign_key="files.id")
    validation_file_id: str | None = Field(foreign_key="files.id")
    suffix: str | None
    seed: int = Field(sa_type=BigInteger)
    method: str = "reinforcement"  # or "supervised", or "external" for a trainer's job
    # `stored_request.py` explains the next five columns.
    options: dict[str, Any] = Field(default_factory=dict, sa_type=JSON)
    tasks: list[dict[str, Any]] | None = Field(default=None, sa_type=JSON)
    grader: dict[str, Any] = Field(sa_type=JSON)
    evaluation_grader: dict[str, Any] | None = Field(default=None, sa_type=JSON)
    environment: dict[str, Any] | None = Field(default=None, sa_type=JSON)
    grader_version: int = 1
    hyperparameters: dict[str, Any] = Field(sa_type=JSON)
    # The hyperparameters that the request named, and "seed" if it gave one. A job of an earlier release has None.
    given: list[str] | None = Field(default=None, sa_type=JSON)
    forked_from: str | None = None
    tinker_model_id: str | None = None  # set if an external job is driven by Tinker's client, and not by a trainer
    closed_at: float | None = None  # when that client was done with it, which makes its cancellation a success
    budget_micros: int | None = Field(default=None, sa_type=BigInteger)
    paused_for: str | None = None  # the reason for a pause, set as soon as the pause is requested
    cancel_requested_at: float | None = None
    sweep_requested_at: float | None = None  # set until the reconciler has deleted the blobs that nothing needs

    # The job's progress. Only the reconciler changes `status`.
    status: str = "validating_files"
    waiting_since: float | None = None  # when the job joined the queue, or None if it is not in the queue
    waiting_for: str | None = None  # why the job cannot start, worded to follow "Waiting for"
    step: int = 0
    total_steps: int | None = None
    gpus: int | None = None  # those of the replica that it was last placed on
    trained_tokens: int | None = Field(default=None, sa_type=BigInteger)
    failures: int = 0  # how often its workload has crashed since the job last made progress
    # How many shared replicas have crashed under the job since its last checkpoint.
    lost_replicas: int = Field(default=0, sa_column_kwargs={"server_default": "0"})
    # Whether the job needs more memory or disk than it can have beside other jobs.
    too_large_to_share: bool = Field(default=False, sa_column_kwargs={"server_default": false()})
    finished_at: float | None = None
    error: dict[str, Any] | None = Field(default=None, sa_type=JSON)
    fine_tuned_model: str | None = None
    rollout_bytes: int = Field(default=0, sa_type=BigInteger)
    history: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # the alarms' record of earlier steps
    pace: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # measured speeds, which calibrate estimates
    paced_at: float | None = None  # when a step last added to `pace`
    estimate: dict[str, Any] | None = Field(default=None, sa_type=JSON)
    finishes_at: float | None = None  # the estimated time of the job's end

    @property
    def blob_prefix(self) -> str:
        return f"tenants/{self.tenant_id}/jobs/{self.id}/"

    @property
    def max_staleness(self) -> int:
        """How many steps the job's runner may sample and grade ahead of the step that it is learning from."""
        return int(self.hyperparameters.get("max_staleness", 0))

    def restore_retries(self) -> None:
        """Forget the job's earlier crashes and lost replicas. Call this once all that it has learned is saved."""
        self.failures = 0
        self.lost_replicas = 0


class HoldRow(SQLModel, table=True):
    """Keeps a file or an adapter for as long as unfinished work or a schedule needs it."""

    __tablename__ = "holds"

    holder_id: str = Field(primary_key=True)
    object_id: str = Field(primary_key=True, index=True)


class JobMetadataRow(SQLModel, table=True):
    __tablename__ = "job_metadata"

    job_id: str = Field(foreign_key="jobs.id", primary_key=True)
    key: str = Field(primary_key=True)
    value: str


class SlotRow(SQLModel, table=True):
    """A job's permission to run one workload.

    Slots are numbered across the installation and within each tenant. Both numbers are unique, so reconcilers on
    several servers cannot together exceed either limit.
    """

    __tablename__ = "slots"
    __table_args__ = (UniqueConstraint("kind", "number"), UniqueConstraint("kind", "tenant_id", "tenant_number"))

    job_id: str = Field(foreign_key="jobs.id", primary_key=True)
    kind: str
    number: int
    tenant_id: str
    tenant_number: int


class EventRow(Owned, table=True):
    """One event of a job. `number` orders the events, and `key` lets a repeated report replace an earlier one."""

    __tablename__ = "events"
    __table_args__ = (UniqueConstraint("job_id", "key"), UniqueConstraint("job_id", "number"))

    job_id: str = Field(foreign_key="jobs.id")
    key: str
    number: int
    level: str
    type: str
    message: str
    data: dict[str, Any] = Field(sa_type=JSON)
    share_seconds: float | None = None  # for a step of a job that works ahead: its runner's share of the pool until now
