"""The table of promotions."""

from sqlalchemy import Index
from sqlmodel import Field

from tunery.core.tables import Leased, Owned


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
