"""The table of aliases."""

from typing import Any

from sqlalchemy import JSON, Index, UniqueConstraint
from sqlmodel import Field

from tunery.core.tables import Owned


class AliasRow(Owned, table=True):
    """One version of an alias.

    It stores models by name. Only a base model's name can later come to mean other weights.
    """

    __tablename__ = "aliases"
    __table_args__ = (UniqueConstraint("tenant_id", "name", "version"), Index(None, "tenant_id", "replaced_at", "name"))

    name: str
    version: int
    model: str
    canary_model: str | None
    canary_weight: float
    rollback_to: int | None  # the version that a rollback would restore
    replaced_at: float | None = None  # None for the current version
    changed_by: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # an `Actor`

    @property
    def targets(self) -> tuple[str, str | None, float]:
        return self.model, self.canary_model, self.canary_weight
