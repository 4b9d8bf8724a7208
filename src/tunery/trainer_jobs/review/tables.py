"""The tables of stored rollouts, and of the graders that jobs have replaced."""

from typing import Any

from sqlalchemy import JSON, BigInteger, Index
from sqlmodel import Field, SQLModel

from tunery.core.tables import Owned


class FormerGraderRow(SQLModel, table=True):
    """A grader that a job has replaced."""

    __tablename__ = "former_graders"

    job_id: str = Field(foreign_key="jobs.id", primary_key=True)
    version: int = Field(primary_key=True)
    last_step: int
    grader: dict[str, Any] = Field(sa_type=JSON)


class GroupRow(SQLModel, table=True):
    """The row that a group of rollouts answers."""

    __tablename__ = "rollout_groups"
    __table_args__ = (Index(None, "job_id", "step"),)

    id: str = Field(primary_key=True)
    job_id: str = Field(foreign_key="jobs.id")
    step: int
    line: int
    item: str
    grader_version: int
    size: int  # with its rollouts
    task: str | None = None


class RolloutRow(Owned, table=True):
    __tablename__ = "rollouts"
    __table_args__ = (Index(None, "job_id", "split", "number"), Index(None, "job_id", "split", "score"))

    job_id: str = Field(foreign_key="jobs.id")
    group_id: str = Field(foreign_key="rollout_groups.id", index=True)
    split: str
    number: int = Field(sa_type=BigInteger)  # orders by step, then group, then sample
    score: float | None
    sample: dict[str, Any] = Field(sa_type=JSON)
