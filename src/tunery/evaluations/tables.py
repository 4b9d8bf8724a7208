"""Evaluations, promotions and schedules."""

from typing import Any

from sqlalchemy import JSON, Index, UniqueConstraint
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
