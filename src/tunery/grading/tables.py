"""The tables of saved graders, the outside endpoints that they call, and the marks that audits check them against."""

from typing import Any

from sqlalchemy import JSON, BigInteger, Index, UniqueConstraint
from sqlmodel import Field

from tunery.core.tables import Owned


class GraderRow(Owned, table=True):
    """One version of a saved grader."""

    __tablename__ = "graders"
    __table_args__ = (UniqueConstraint("tenant_id", "name", "version"),)

    name: str
    version: int
    grader: dict[str, Any] = Field(sa_type=JSON)
    replaced_at: float | None = None


class EndpointRow(Owned, table=True):
    __tablename__ = "endpoints"
    __table_args__ = (Index(None, "tenant_id", "name"),)

    name: str
    url: str = ""
    sealed_key: str | None = None
    input_tokens: int = Field(default=0, sa_type=BigInteger)
    output_tokens: int = Field(default=0, sa_type=BigInteger)


class MarkRow(Owned, table=True):
    """Its id is its rollout's."""

    __tablename__ = "marks"
    __table_args__ = (Index(None, "tenant_id", "grader"),)

    job_id: str = Field(foreign_key="jobs.id", index=True)
    task: str | None
    grader: str | None  # the name of a saved one
    example: dict[str, Any] = Field(sa_type=JSON)
