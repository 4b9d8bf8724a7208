"""The tables of schedules and their cycles."""

from typing import Any

from sqlalchemy import JSON, BigInteger, Index
from sqlmodel import Field

from tunery.core.tables import Leased, Owned

CYCLE_ID_PREFIX = "cycle-"


class ScheduleRow(Owned, Leased, table=True):
    """An alias's schedule for retraining. Its lease also covers its cycles, which have no lease of their own."""

    __tablename__ = "schedules"
    __table_args__ = (Index(None, "tenant_id", "alias"),)

    alias: str
    key_id: str = ""  # the API key that last set the schedule, and that its cycles spend under
    settings: dict[str, Any] = Field(default_factory=dict, sa_type=JSON)  # a `ScheduleRequest`
    waiting_for: str | None = None  # why no cycle can start, worded to follow "Waiting for"


class CycleRow(Owned, table=True):
    """One round of training, evaluating and perhaps promoting."""

    __tablename__ = "cycles"
    __table_args__ = (Index(None, "tenant_id", "alias", "created_at"),)

    schedule_id: str = Field(foreign_key="schedules.id", index=True)
    alias: str
    settings: dict[str, Any] = Field(sa_type=JSON)  # a copy of the schedule's settings when the cycle started
    incumbent: str  # the model that the alias pointed at when the cycle started
    new_since: float  # a completion counts as new if it changed between this time and the cycle's start
    budget_micros: int = Field(sa_type=BigInteger)  # what was left of the month's budget when the cycle started

    # The cycle's progress. `cycles.advance` finds its next step from which of these are set.
    status: str = "training"
    reason: str | None = None  # why the cycle ended as it did
    new_rows: int = 0  # in the training file, as is `older_rows`
    older_rows: int = 0
    # How many completions were left out of the training file and of the held-out file, by reason.
    left_out: dict[str, int] | None = Field(default=None, sa_type=JSON)
    evaluation_left_out: dict[str, int] | None = Field(default=None, sa_type=JSON)
    training_file_id: str | None = None
    held_out_file_id: str | None = None  # the evaluation's file, unless the schedule names one
    job_id: str | None = None
    candidate: str | None = None  # the model that the job produced
    evaluation_id: str | None = None
    promotion_id: str | None = None
    ended_at: float | None = None
