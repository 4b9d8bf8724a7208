"""The tables of schedules and their cycles."""

from typing import Any

from sqlalchemy import JSON, BigInteger, Index
from sqlmodel import Field

from tunery.core.tables import Leased, Owned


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
