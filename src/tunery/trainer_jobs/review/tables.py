"""The tables of stored rollouts, and of the graders that jobs have replaced."""

from typing import Any

from sqlalchemy import JSON, BigInteger, Index
from sqlmodel import Field, SQLModel

from tunery.core.tables import Owned

# A rollout's `number` is step * PER_STEP + the group's `place` * PER_GROUP + the rollout's position in its group.
PER_GROUP = 64  # stored numbers depend on this value, so it cannot follow MAX_GROUP_SIZE without a migration
PER_STEP = 1024 * PER_GROUP


class FormerGraderRow(SQLModel, table=True):
    """An earlier version of a job's grader. The current version is in the job's own row."""

    __tablename__ = "former_graders"

    job_id: str = Field(foreign_key="jobs.id", primary_key=True)
    version: int = Field(primary_key=True)
    last_step: int  # the last step that was trained with this version
    grader: dict[str, Any] = Field(sa_type=JSON)


class GroupRow(SQLModel, table=True):
    """A group: the dataset row that several rollouts answer, stored once for all of them."""

    __tablename__ = "rollout_groups"
    __table_args__ = (Index(None, "job_id", "step"),)

    id: str = Field(primary_key=True)
    job_id: str = Field(foreign_key="jobs.id")
    step: int
    line: int  # the dataset row's line in its file
    item: str  # the dataset row, as JSON
    grader_version: int
    size: int  # the bytes that the group and its rollouts count against the job's storage limit
    task: str | None = None  # the task's name, if the job has named tasks


class RolloutRow(Owned, table=True):
    """A rollout: one answer that a job sampled, with its scores."""

    __tablename__ = "rollouts"
    __table_args__ = (Index(None, "job_id", "split", "number"), Index(None, "job_id", "split", "score"))

    job_id: str = Field(foreign_key="jobs.id")
    group_id: str = Field(foreign_key="rollout_groups.id", index=True)
    split: str  # training or validation
    number: int = Field(sa_type=BigInteger)  # sorts by step, then group, then sample
    score: float | None  # copied from `sample`, to sort by
    sample: dict[str, Any] = Field(sa_type=JSON)  # a `SampleReport`
