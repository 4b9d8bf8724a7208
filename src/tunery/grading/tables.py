"""The tables of saved graders, the outside endpoints that they call, and the answers marked good or bad."""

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
    grader: dict[str, Any] = Field(sa_type=JSON)  # the definition, which is emptied on deletion
    replaced_at: float | None = None  # when the next version was saved; None for the latest


class EndpointRow(Owned, table=True):
    """An outside service that a tenant has saved under a name, with the total tokens used there."""

    __tablename__ = "endpoints"
    __table_args__ = (Index(None, "tenant_id", "name"),)

    name: str
    url: str = ""
    sealed_key: str | None = None  # the service's API key, encrypted
    input_tokens: int = Field(default=0, sa_type=BigInteger)
    output_tokens: int = Field(default=0, sa_type=BigInteger)


class MarkRow(Owned, table=True):
    """A rollout (one answer sampled in a job) that a person marked good or bad. The row's id is the rollout's id."""

    __tablename__ = "marks"
    __table_args__ = (Index(None, "tenant_id", "grader"),)

    job_id: str = Field(foreign_key="jobs.id", index=True)
    task: str | None  # the rollout's task, if the job has named tasks
    grader: str | None  # the name of the saved grader that the job's grader was copied from, if any
    example: dict[str, Any] = Field(sa_type=JSON)  # the answer and its label, as a `schemas.audits.Example`
    # The example's fields from `AnswerDetails`. They are kept apart because the previous release refuses them there.
    details: dict[str, Any] | None = Field(default=None, sa_type=JSON)
