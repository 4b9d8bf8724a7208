"""The table of promotions."""

from sqlalchemy import Index
from sqlmodel import Field

from tunery.core.tables import Leased, Owned


class PromotionRow(Owned, Leased, table=True):
    """A request to move an alias to a candidate model if it beats the incumbent, and that request's progress."""

    __tablename__ = "promotions"
    __table_args__ = (Index(None, "tenant_id", "created_at"),)

    key_id: str  # the API key that asked for the promotion
    via: str | None = None  # "schedule" if a cycle asked for it in that key's name
    alias: str
    alias_version: int  # the alias is moved only if it is still at this version
    model: str  # the candidate
    incumbent: str  # the model that the alias pointed at when the promotion was created
    evaluation_id: str = Field(foreign_key="evaluations.id")
    candidate_place: int  # the candidate's index in the evaluation's list of models
    incumbent_place: int  # the incumbent's index in the same list
    guard_rail_tolerance: float
    rollback_seconds: int  # how long the incumbent's deployment keeps running after it is replaced
    canary_weight: float | None = None  # if set, a winner gets only this share of the alias's traffic

    status: str = "evaluating"
    reason: str | None = None
    deploying_since: float | None = None
    successor_id: str | None = None  # the deployment that this promotion created for the candidate, if any
    replaced_id: str | None = None  # the incumbent's deployment, which runs on until the rollback window ends
    rollback_until: float | None = None  # when the rollback window ends
