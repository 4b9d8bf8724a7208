"""The tables of saved graders, and of the outside endpoints that graders call."""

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
