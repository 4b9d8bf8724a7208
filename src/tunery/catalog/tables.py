"""The table of base models."""

from typing import Any

from sqlalchemy import JSON
from sqlmodel import Field

from tunery.core.tables import Record


class BaseModelRow(Record, table=True):
    """One revision of a base model. The first has the model's name as its id, and later ones `<name>@<number>`."""

    __tablename__ = "base_models"

    name: str = Field(index=True)
    tenant_id: str | None = None  # the only tenant that may see the model, or None if it is public
    retired_at: float | None = None
    entry: dict[str, Any] = Field(sa_type=JSON)
