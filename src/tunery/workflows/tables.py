"""Evaluations, promotions and schedules."""

from typing import Any

from sqlalchemy import JSON, BigInteger, Index, UniqueConstraint
from sqlmodel import Field

from tunery.core.tables import Leased, Owned


class EvaluationRow(Owned, Leased, table=True):
    __tablename__ = "evaluations"
    __table_args__ = (Index(None, "tenant_id", "created_at"),)

    key_id: str
    file_id: str = Field(foreign_key="files.id")
    settings: dict[str, Any] = Field(sa_type=JSON)  # with graders pinned, and each model's label and prices filled in

    status: str = Field(default="queued", index=True)
    failures: int = 0
    rows_done: int = 0
    total_rows: int | None = None
    error: dict[str, Any] | None = Field(default=None, sa_type=JSON)
    results: list[dict[str, Any]] | None = Field(default=None, sa_type=JSON)


class AnswersRow(Owned, table=True):
    """Every model's answer to one of an evaluation's rows."""

    __tablename__ = "evaluation_answers"
    __table_args__ = (UniqueConstraint("evaluation_id", "number"),)

    evaluation_id: str = Field(foreign_key="evaluations.id")
    number: int
    line: int
    prompt: str
    outcomes: list[dict[str, Any]] = Field(sa_type=JSON)


class PromotionRow(Owned, Leased, table=True):
    __tablename__ = "promotions"
    __table_args__ = (Index(None, "tenant_id", "created_at"),)

    key_id: str
    alias: str
    alias_version: int
    model: str
    incumbent: str
    evaluation_id: str = Field(foreign_key="evaluations.id")
    candidate_place: int  # among the evaluation's models
    incumbent_place: int
    guard_rail_tolerance: float
    rollback_seconds: int
    canary_weight: float | None = None

    status: str = "evaluating"
    reason: str | None = None
    deploying_since: float | None = None
    successor_id: str | None = None  # a deployment that it made
    replaced_id: str | None = None  # the incumbent's deployment, until the rollback window ends
    rollback_until: float | None = None


class ScheduleRow(Owned, Leased, table=True):
    __tablename__ = "schedules"
    __table_args__ = (Index(None, "tenant_id", "alias"),)

    alias: str
    key_id: str = ""
    settings: dict[str, Any] = Field(default_factory=dict, sa_type=JSON)
    waiting_for: str | None = None


class CycleRow(Owned, table=True):
    """One round of training and evaluating. Its new rows are those changed between `new_since` and its start."""

    __tablename__ = "cycles"
    __table_args__ = (Index(None, "tenant_id", "alias", "created_at"),)

    schedule_id: str = Field(foreign_key="schedules.id", index=True)
    alias: str
    settings: dict[str, Any] = Field(sa_type=JSON)  # the schedule's, at its start
    incumbent: str
    new_since: float
    budget_micros: int = Field(sa_type=BigInteger)

    status: str = "training"
    reason: str | None = None
    new_rows: int = 0
    older_rows: int = 0
    training_file_id: str | None = None
    held_out_file_id: str | None = None
    job_id: str | None = None
    candidate: str | None = None
    evaluation_id: str | None = None
    promotion_id: str | None = None
    ended_at: float | None = None
