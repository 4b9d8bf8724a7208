"""The tables of evaluations, and of the answers that they collect."""

from typing import Any

from sqlalchemy import JSON, Index, UniqueConstraint
from sqlmodel import Field

from tunery.core.tables import Leased, Owned


class EvaluationRow(Owned, Leased, table=True):
    """A comparison of models, which all answer the rows of one file and are scored by the same graders."""

    __tablename__ = "evaluations"
    __table_args__ = (Index(None, "tenant_id", "created_at"),)

    key_id: str  # the API key that created the evaluation, and that it spends under
    file_id: str = Field(foreign_key="files.id")
    # An `EvaluationSettings`, with its graders pinned and each model's label and prices filled in.
    settings: dict[str, Any] = Field(sa_type=JSON)

    status: str = Field(default="queued", index=True)
    failures: int = 0  # how often its workload has failed since a row was last answered
    rows_done: int = 0
    total_rows: int | None = None
    # Why it ended without succeeding. On an unfinished evaluation, this is the tenant's request to stop it.
    error: dict[str, Any] | None = Field(default=None, sa_type=JSON)
    results: list[dict[str, Any]] | None = Field(default=None, sa_type=JSON)  # a `ModelResult` for each model


class AnswersRow(Owned, table=True):
    """Every model's answer to one of an evaluation's rows."""

    __tablename__ = "evaluation_answers"
    __table_args__ = (UniqueConstraint("evaluation_id", "number"),)

    evaluation_id: str = Field(foreign_key="evaluations.id")
    number: int  # the row's position among the file's rows, from 1
    line: int  # the row's line in the file
    prompt: str  # the user's last message
    outcomes: list[dict[str, Any]] = Field(sa_type=JSON)  # an `Outcome` for each model, in the settings' order
    # The two columns below are null in the rows of an earlier release.
    item: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # the row's fields
    brief_outcomes: list[dict[str, Any]] | None = Field(default=None, sa_type=JSON)  # to sort by without reading texts
