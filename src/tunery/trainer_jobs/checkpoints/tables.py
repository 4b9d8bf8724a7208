"""The table of checkpoints."""

from sqlalchemy import JSON, UniqueConstraint
from sqlmodel import Field

from tunery.core.tables import Owned


class CheckpointRow(Owned, table=True):
    __tablename__ = "checkpoints"
    __table_args__ = (UniqueConstraint("job_id", "step"),)

    job_id: str = Field(foreign_key="jobs.id")
    step: int
    adapter_id: str = Field(foreign_key="adapters.id")
    metrics: dict[str, float] = Field(sa_type=JSON)
    grader_version: int = 1
    paused: bool = False  # whether the job paused here
