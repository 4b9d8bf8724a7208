"""The tables of trainers' steps."""

from sqlalchemy import JSON, Index
from sqlmodel import Field, SQLModel

from tunery.core.tables import Owned


class StepRow(Owned, table=True):
    """A step that a trainer was asked to take."""

    __tablename__ = "trainer_steps"
    __table_args__ = (Index(None, "job_id", "status"),)

    job_id: str = Field(foreign_key="jobs.id")
    status: str = "pending"  # then succeeded or failed
    # These three are set when the step succeeds.
    step: int | None = None  # the step's number
    model: str | None = None  # the model name of the step's checkpoint
    metrics: dict[str, float] | None = Field(default=None, sa_type=JSON)
    error: str | None = None  # why the step failed


class StepContentRow(SQLModel, table=True):
    """A pending step's request. It has a table of its own because it is large, and is deleted when the step ends."""

    __tablename__ = "trainer_step_contents"

    step_id: str = Field(foreign_key="trainer_steps.id", primary_key=True)
    job_id: str = Field(foreign_key="jobs.id")
    content: str  # a `StepRequest`, as JSON
